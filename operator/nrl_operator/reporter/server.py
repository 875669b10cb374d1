"""The reporter's HTTP interface. `controller/head_client.py` is its client, and may be of another release."""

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
from nrl_api.protocol.sandbox_pods import SandboxRoster
from nrl_operator.manifests.containers import LONG_POLL_SECONDS
from nrl_operator.metrics import scrape_response
from nrl_operator.reporter.attempts import AttemptTracker
from nrl_operator.reporter.metrics import run_metrics

log = logging.getLogger(__name__)
_PATHS_WITHOUT_TOKEN = ("/healthz", "/metrics")
_CATCH_UP_SECONDS = 0.5
_END_CHECK_SECONDS = 0.1
_SAVE_LOG_TIMEOUT_SECONDS = 2  # Storage that hangs must not hide the summary, which may say just that.
_JOB_PATH = r"/jobs/{job:[-0-9a-z]{1,8}-attempt-\d{1,9}}"
_MAX_REQUEST_BYTES = 2**22  # A job config holds a spec, and Kubernetes bounds that.


def application(attempts: AttemptTracker, token: str) -> web.Application:
    """Returns the server, which also keeps the tracker up to date for as long as it runs."""

    @web.middleware
    async def require_token(request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path not in _PATHS_WITHOUT_TOKEN and not hmac.compare_digest(offered, f"Bearer {token}".encode()):
            raise web.HTTPUnauthorized
        return await handler(request)

    async def liveness(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def scrape(_: web.Request) -> web.Response:
        return scrape_response(run_metrics(attempts.newest_summary()))

    async def register(request: web.Request) -> web.Response:
        attempts.register(request.match_info["job"], JobConfig.model_validate_json(await request.read()))
        return web.Response(status=202)

    async def get_summary(request: web.Request) -> web.Response:
        job_id = request.match_info["job"]
        has_ended = attempts.channel(job_id).summary().ended is not None
        if has_ended:  # The operator may delete the pod on this response, so the log is saved first.
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(attempts.catch_up, final=True), _SAVE_LOG_TIMEOUT_SECONDS)
        summary = attempts.summary_for_operator(job_id, with_result=has_ended)
        return web.json_response(summary.document()) if summary else web.Response(status=503)

    async def long_poll(request: web.Request) -> web.Response:
        last_mark = request.query["since"]
        min_seconds = float(request.query["pause"]) if last_mark else 0
        result = await _wait_for_change(attempts, request.match_info["job"], last_mark, min_seconds)
        return web.json_response(result.document())

    async def request_stop(request: web.Request) -> web.Response:
        attempts.channel(request.match_info["job"]).request_stop()
        return web.Response(status=202)

    async def request_save(request: web.Request) -> web.Response:
        attempts.channel(request.match_info["job"]).request_save((await request.json())["request"])
        return web.Response(status=202)

    async def store_roster(request: web.Request) -> web.Response:
        roster = SandboxRoster.model_validate_json(await request.read())
        attempts.channel(request.match_info["job"]).sandbox_roster.write(roster)
        return web.Response(status=202)

    async def mark_result_recorded(request: web.Request) -> web.Response:
        attempts.mark_result_recorded(request.match_info["job"])
        return web.Response(status=202)

    async def catch_up_in_background(_: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(_keep_catching_up(attempts))
        yield
        task.cancel()
        attempts.finish()

    app = web.Application(middlewares=[require_token], client_max_size=_MAX_REQUEST_BYTES)
    app.cleanup_ctx.append(catch_up_in_background)
    app.add_routes(
        [
            web.get("/healthz", liveness),
            web.get("/metrics", scrape),
            web.put(_JOB_PATH, register),
            web.get(f"{_JOB_PATH}/summary", get_summary),
            web.get(f"{_JOB_PATH}/news", long_poll),
            web.post(f"{_JOB_PATH}/stop", request_stop),
            web.post(f"{_JOB_PATH}/save", request_save),
            web.put(f"{_JOB_PATH}/sandboxes", store_roster),
            web.post(f"{_JOB_PATH}/recorded", mark_result_recorded),
        ]
    )
    return app


async def _wait_for_change(attempts: AttemptTracker, job_id: str, last_mark: str, min_seconds: float) -> LongPollResult:
    """Returns as soon as the job is over, or after `min_seconds` once its summary has changed, or at the time limit."""
    started_at = time.monotonic()
    next_comparison = started_at + min_seconds
    while True:
        is_over = attempts.is_over(job_id)
        now = time.monotonic()
        if is_over or now >= started_at + LONG_POLL_SECONDS:
            break
        if now >= next_comparison:
            if attempts.summary_mark(job_id) != last_mark:
                break
            next_comparison = now + _CATCH_UP_SECONDS
        await asyncio.sleep(_END_CHECK_SECONDS)
    return LongPollResult(mark=attempts.summary_mark(job_id), over=is_over)


async def _keep_catching_up(attempts: AttemptTracker) -> None:
    while True:
        try:
            await asyncio.to_thread(attempts.catch_up)
        except Exception:  # Without this task, neither the log nor a program's result would get out.
            log.exception("Cannot follow the run, and will keep trying")
        await asyncio.sleep(_CATCH_UP_SECONDS)
