"""The reporter's HTTP interface."""

import asyncio
import hmac
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Gauge

from nrl_api.channel import Channel
from nrl_operator import metrics
from nrl_operator.reporter.log_copy import LogCopy

_OPEN_PATHS = ("/healthz", "/metrics")
_COPY_SECONDS = 0.5


def application(channel: Channel, log: LogCopy, token: str) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path not in _OPEN_PATHS and not hmac.compare_digest(offered, f"Bearer {token}".encode()):
            raise web.HTTPUnauthorized
        return await handler(request)

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def summary(_: web.Request) -> web.Response:
        # The operator may delete the pod on this answer, so the log is saved first.
        await asyncio.to_thread(log.catch_up)
        return web.json_response(channel.summary().model_copy(update={"tail": log.tail()}).document())

    async def stop(_: web.Request) -> web.Response:
        channel.request_stop()
        return web.Response(status=202)

    async def figures(_: web.Request) -> web.Response:
        registry = CollectorRegistry()
        if progress := channel.summary().progress:
            Gauge("nrl_run_step", "The last finished step.", registry=registry).set(progress.step)
            Gauge("nrl_run_total_steps", "The step at which the run ends.", registry=registry).set(progress.total_steps)
            by_name = Gauge("nrl_run_metric", "The last step's metrics.", ["name"], registry=registry)
            for name, value in progress.metrics.items():
                by_name.labels(name).set(value)
        return metrics.page(registry)

    async def copying(_: web.Application) -> AsyncIterator[None]:
        async def keep_up() -> None:
            while True:
                await asyncio.to_thread(log.catch_up)
                await asyncio.sleep(_COPY_SECONDS)

        task = asyncio.create_task(keep_up())
        yield
        task.cancel()
        log.catch_up()

    app = web.Application(middlewares=[guard])
    app.cleanup_ctx.append(copying)
    app.add_routes(
        [
            web.get("/healthz", alive),
            web.get("/metrics", figures),
            web.get("/summary", summary),
            web.post("/stop", stop),
        ]
    )
    return app
