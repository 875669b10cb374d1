"""The reporter's HTTP interface."""

import asyncio
import hmac
from collections.abc import AsyncIterator
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Gauge

from nrl_operator import metrics
from nrl_operator.reporter.attempts import Attempts

_OPEN_PATHS = ("/healthz", "/metrics")
_COPY_SECONDS = 0.5
_PATIENCE_SECONDS = 2  # Storage that hangs must not hide the summary, which may say just that.
_ATTEMPT = r"/attempts/{number:\d{1,9}}"


def application(attempts: Attempts, token: str) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path not in _OPEN_PATHS and not hmac.compare_digest(offered, f"Bearer {token}".encode()):
            raise web.HTTPUnauthorized
        return await handler(request)

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def summary(request: web.Request) -> web.Response:
        number = int(request.match_info["number"])
        found = attempts.channel(number).summary()
        if found.ended:  # The operator may delete the pod on this answer, so the log is saved first.
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(attempts.copy_logs, now=True), _PATIENCE_SECONDS)
        return web.json_response(attempts.tell(number, found).document())

    async def stop(request: web.Request) -> web.Response:
        attempts.channel(int(request.match_info["number"])).request_stop()
        return web.Response(status=202)

    async def save(request: web.Request) -> web.Response:
        attempts.channel(int(request.match_info["number"])).request_save((await request.json())["request"])
        return web.Response(status=202)

    async def figures(_: web.Request) -> web.Response:
        registry = CollectorRegistry()
        if progress := attempts.newest().progress:
            Gauge("nrl_run_step", "The last finished step.", registry=registry).set(progress.step)
            Gauge("nrl_run_total_steps", "The step at which the run ends.", registry=registry).set(progress.total_steps)
            by_name = Gauge("nrl_run_metric", "The last step's metrics.", ["name"], registry=registry)
            for name, value in progress.metrics.items():
                by_name.labels(name).set(value)
        return metrics.page(registry)

    async def copying(_: web.Application) -> AsyncIterator[None]:
        async def keep_up() -> None:
            while True:
                await asyncio.to_thread(attempts.copy_logs)
                await asyncio.sleep(_COPY_SECONDS)

        task = asyncio.create_task(keep_up())
        yield
        task.cancel()
        attempts.copy_logs(now=True)

    app = web.Application(middlewares=[guard])
    app.cleanup_ctx.append(copying)
    app.add_routes(
        [
            web.get("/healthz", alive),
            web.get("/metrics", figures),
            web.get(f"{_ATTEMPT}/summary", summary),
            web.post(f"{_ATTEMPT}/stop", stop),
            web.post(f"{_ATTEMPT}/save", save),
        ]
    )
    return app
