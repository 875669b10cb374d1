"""Simulates the head pods of many runs, whose steps follow the clock. It runs in the network of the control plane."""

import asyncio
import sys
import time
import zlib
from dataclasses import dataclass

from aiohttp import web

from nrl_api.status import MAX_CURVE_POINTS, MAX_TAIL_LINES
from nrl_operator.manifests.containers import DASHBOARD_PORT, REPORTER_PORT

STEP_SECONDS = 30
_METRICS = ("reward", "loss", "kl", "entropy", "gradNorm", "responseLength", "stepSeconds", "learnSeconds")


@dataclass(frozen=True)
class StepClock:
    """Says when each job's steps finish. The jobs are spread evenly over the time of a step."""

    epoch: float

    def time_of(self, job: str, step: int) -> float:
        return self.epoch + STEP_SECONDS * (step - 1 + zlib.crc32(job.encode()) / 2**32)

    def step(self, job: str) -> int:
        return int((time.time() - self.time_of(job, 0)) // STEP_SECONDS)


def application(clock: StepClock) -> web.Application:
    """Returns an app with the endpoints of Ray's dashboard and of the reporter that the operator calls."""
    submitted = set()

    async def submit(request: web.Request) -> web.Response:
        submitted.add((await request.json())["submission_id"])
        return web.Response()

    async def demand_token(_: web.Request) -> web.Response:
        return web.Response(status=401)

    async def job(request: web.Request) -> web.Response:
        return web.json_response({"status": "RUNNING"}, status=200 if request.match_info["job"] in submitted else 404)

    async def register(_: web.Request) -> web.Response:
        return web.Response(status=202)

    async def summary(request: web.Request) -> web.Response:
        step = clock.step(request.match_info["job"])
        value = round(1 / (step + 2), 4)
        progress = {"step": step, "metrics": dict.fromkeys(_METRICS, value), "curve": [value] * MAX_CURVE_POINTS}
        tail = [f"Step {step}: {'.' * 80}"] * MAX_TAIL_LINES
        return web.json_response({"message": f"{step} steps done", "progress": progress, "tail": tail})

    async def long_poll(request: web.Request) -> web.Response:
        name = request.match_info["job"]
        step = clock.step(name)
        if request.query["since"] == str(step):
            await asyncio.sleep(clock.time_of(name, step + 1) - time.time() + 0.01)
        return web.json_response({"mark": str(clock.step(name)), "over": False})

    app = web.Application()
    app.add_routes([web.get("/api/jobs/", demand_token), web.post("/api/jobs/", submit)])
    app.add_routes([web.get("/api/jobs/{job}", job), web.put("/jobs/{job}", register)])
    app.add_routes([web.get("/jobs/{job}/summary", summary), web.get("/jobs/{job}/news", long_poll)])
    return app


async def _serve(clock: StepClock) -> None:
    server = web.AppRunner(application(clock), access_log=None)
    await server.setup()
    for port in (DASHBOARD_PORT, REPORTER_PORT):
        await web.TCPSite(server, port=port, backlog=4096).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_serve(StepClock(float(sys.argv[1]))))
