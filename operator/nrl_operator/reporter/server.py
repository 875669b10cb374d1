"""The reporter's HTTP interface."""

import asyncio
import hmac
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from nrl_api.protocol.events import LongPollResult
from nrl_api.protocol.job_config import JobConfig
from nrl_operator import metrics
from nrl_operator.manifests.containers import LONG_POLL_SECONDS
from nrl_operator.reporter.attempts import AttemptTracker
from nrl_operator.reporter.metrics import figures_of

log = logging.getLogger(__name__)
_OPEN_PATHS = ("/healthz", "/metrics")
_COPY_SECONDS = 0.5
_LOOK_SECONDS = 0.1
_PATIENCE_SECONDS = 2  # Storage that hangs must not hide the summary, which may say just that.
_JOB = r"/jobs/{job:[-0-9a-z]{1,8}-attempt-\d{1,9}}"
_MAX_BYTES = 2**22  # An assignment holds a spec, and Kubernetes bounds that.


def application(attempts: AttemptTracker, token: str) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path not in _OPEN_PATHS and not hmac.compare_digest(offered, f"Bearer {token}".encode()):
            raise web.HTTPUnauthorized
        return await handler(request)

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def summary(request: web.Request) -> web.Response:
        job = request.match_info["job"]
        # The operator may delete the pod on this answer, so the log is saved first.
        if ended := attempts.channel(job).summary().ended:
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(attempts.catch_up, now=True), _PATIENCE_SECONDS)
        found = attempts.tell(job, with_ending=bool(ended))
        return web.json_response(found.document()) if found else web.Response(status=503)

    async def news(request: web.Request) -> web.Response:
        job = request.match_info["job"]
        since = request.query["since"]
        now = time.monotonic()
        due = now + float(request.query["pause"]) if since else now
        deadline = now + LONG_POLL_SECONDS
        while not (over := attempts.is_over(job)) and (now := time.monotonic()) < deadline:
            if now >= due:
                if attempts.mark(job) != since:
                    break
                due = now + _COPY_SECONDS
            await asyncio.sleep(_LOOK_SECONDS)
        return web.json_response(LongPollResult(mark=attempts.mark(job), over=over).document())

    async def assign(request: web.Request) -> web.Response:
        attempts.register(request.match_info["job"], JobConfig.model_validate_json(await request.read()))
        return web.Response(status=202)

    async def stop(request: web.Request) -> web.Response:
        attempts.channel(request.match_info["job"]).request_stop()
        return web.Response(status=202)

    async def save(request: web.Request) -> web.Response:
        attempts.channel(request.match_info["job"]).request_save((await request.json())["request"])
        return web.Response(status=202)

    async def recorded(request: web.Request) -> web.Response:
        attempts.mark_recorded(request.match_info["job"])
        return web.Response(status=202)

    async def figures(_: web.Request) -> web.Response:
        return metrics.page(figures_of(attempts.newest()))

    async def copying(_: web.Application) -> AsyncIterator[None]:
        async def keep_up() -> None:
            while True:
                try:
                    await asyncio.to_thread(attempts.catch_up)
                except Exception:  # Without this task, neither the log nor a program's ending would get out.
                    log.exception("Cannot follow the run, and will keep trying")
                await asyncio.sleep(_COPY_SECONDS)

        task = asyncio.create_task(keep_up())
        yield
        task.cancel()
        attempts.finish()

    app = web.Application(middlewares=[guard], client_max_size=_MAX_BYTES)
    app.cleanup_ctx.append(copying)
    app.add_routes(
        [
            web.get("/healthz", alive),
            web.get("/metrics", figures),
            web.put(_JOB, assign),
            web.get(f"{_JOB}/summary", summary),
            web.get(f"{_JOB}/news", news),
            web.post(f"{_JOB}/stop", stop),
            web.post(f"{_JOB}/save", save),
            web.post(f"{_JOB}/recorded", recorded),
        ]
    )
    return app
