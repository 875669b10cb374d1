"""A head pod: Ray's Jobs API and the reporter. No answer, or a strange one, means "unknown" and never "failed"."""

import json
import logging
import shlex
from datetime import UTC, datetime

import aiohttp
from pydantic import ValidationError

from nrl_api.errors import one_line
from nrl_api.protocol.events import AttemptSummary, LongPollResult
from nrl_api.protocol.job_config import TRAINER_COMMAND, JobConfig
from nrl_api.schema.base import Json
from nrl_operator.manifests.containers import DASHBOARD_PORT, LONG_POLL_SECONDS, REPORTER_PORT
from nrl_operator.manifests.jobs import JOB_CONFIG_FILE, runner_arguments
from nrl_operator.policy.observed import ActionError, Job, JobPhase

log = logging.getLogger(__name__)
_POLL_SECONDS = 3
_SUBMIT_SECONDS = 30
_MAX_BYTES = 2**20  # The pod runs users' code, so what it sends is bounded.
_MAX_TEXT = 2000
_MAX_NUMBER = 2**53


def _trouble(code: int, port: int = DASHBOARD_PORT) -> str:
    return f"it answers {code}" if code else f"no answer on port {port}; does a network policy block it?"


def _clipped(value: object) -> object:
    """To what a status can hold. The API server would refuse more, and the run could then not even end."""
    match value:
        case dict():
            return {_clipped(key): _clipped(each) for key, each in value.items()}
        case list():
            return list(map(_clipped, value))
        case str():
            return value[:_MAX_TEXT].encode(errors="replace").decode()
        case int() if abs(value) > _MAX_NUMBER:
            return _MAX_NUMBER if value > 0 else -_MAX_NUMBER
    return value


class HeadClient:
    """For one job."""

    def __init__(self, session: aiohttp.ClientSession, ip: str, token: str, job: str) -> None:
        self._session = session
        self._token = token
        self._job = job
        self._host = f"[{ip}]" if ":" in ip else ip

    @property
    def name(self) -> str:
        return f"{self._job} at {self._host}"

    async def job(self) -> Job:
        code, body = await self._call("GET", DASHBOARD_PORT, f"/api/jobs/{self._job}")
        if code == 404:
            return Job(JobPhase.MISSING)
        if code != 200:
            return Job(message=_trouble(code))
        try:
            job = json.loads(body)
            if job["status"] in ("PENDING", "RUNNING"):
                return Job(JobPhase.ACTIVE)
            # Ray appends the end of the log to its message, and the status has that already.
            message = str(_clipped(job["message"])).partition(", last available logs")[0]
            ended_at = datetime.fromtimestamp(job["end_time"] / 1000, UTC) if job.get("end_time") else None
            return Job(JobPhase.ENDED, one_line(message, 500), ended_at)
        except (ValueError, KeyError, TypeError, OverflowError, OSError, RecursionError):
            return Job(message="its answer is not a job")

    async def submit(self, assignment: JobConfig) -> ActionError | None:
        """Ray refuses an id that it knows, so a repeat starts no second job. No text of the user's meets its shell."""
        if refusal := await self._unless_it_demands_the_token():
            return refusal
        code, _ = await self._call("PUT", REPORTER_PORT, f"/jobs/{self._job}", assignment.document(), _SUBMIT_SECONDS)
        if code != 202:
            return ActionError(
                f"The reporter has not taken the job yet: {_trouble(code, REPORTER_PORT)}", permanent=False
            )
        ours = [*TRAINER_COMMAND, f"{assignment.channel}/{JOB_CONFIG_FILE}"]
        arguments = runner_arguments(assignment) if assignment.spec.entrypoint else ours
        job = {"submission_id": self._job, "entrypoint": shlex.join(["python", *arguments])}
        code, body = await self._call("POST", DASHBOARD_PORT, "/api/jobs/", job, _SUBMIT_SECONDS)
        if code == 200:
            return None
        last_words = body.decode(errors="replace").strip().rpartition("\n")[2]
        return ActionError(
            f"Ray has not taken the job yet: {one_line(last_words, 300) or _trouble(code)}", permanent=False
        )

    async def _unless_it_demands_the_token(self) -> ActionError | None:
        code, _ = await self._call("GET", DASHBOARD_PORT, "/api/jobs/", with_token=False)
        if code == 200:
            message = "Ray answers without the run's token, so any pod that reaches it could run code there"
            return ActionError(
                f"{message}; use an image with Ray 2.52 or later, and leave RAY_AUTH_MODE", permanent=True
            )
        if code != 401:
            return ActionError(f"Ray has not taken the job yet: {_trouble(code)}", permanent=False)
        return None

    async def stop_job(self) -> None:
        await self._call("POST", DASHBOARD_PORT, f"/api/jobs/{self._job}/stop")

    async def summary(self) -> AttemptSummary | None:
        code, body = await self._call("GET", REPORTER_PORT, f"/jobs/{self._job}/summary")
        try:
            return AttemptSummary.model_validate(_clipped(json.loads(body))) if code == 200 else None
        except (ValueError, RecursionError):
            return None

    async def news(self, since: str, pause: float) -> LongPollResult | None:
        """Waits for it. Only an ending comes sooner than `pause`."""
        path = f"/jobs/{self._job}/news?since={since}&pause={pause:.1f}"
        code, body = await self._call("GET", REPORTER_PORT, path, seconds=LONG_POLL_SECONDS + _POLL_SECONDS)
        try:
            return LongPollResult.model_validate_json(body) if code == 200 else None
        except ValidationError:
            return None

    async def request_stop(self) -> None:
        await self._call("POST", REPORTER_PORT, f"/jobs/{self._job}/stop")

    async def request_save(self, request: str) -> None:
        await self._call("POST", REPORTER_PORT, f"/jobs/{self._job}/save", {"request": request})

    async def confirm_ending(self) -> None:
        await self._call("POST", REPORTER_PORT, f"/jobs/{self._job}/recorded")

    async def _call(
        self,
        method: str,
        port: int,
        path: str,
        body: Json | None = None,
        seconds: float = _POLL_SECONDS,
        *,
        with_token: bool = True,
    ) -> tuple[int, bytes]:
        try:
            async with self._session.request(
                method,
                f"http://{self._host}:{port}{path}",
                json=body,
                headers={"Authorization": f"Bearer {self._token}"} if with_token else {},
                timeout=aiohttp.ClientTimeout(total=seconds),
                allow_redirects=False,
            ) as response:
                data = b""
                while len(data) < _MAX_BYTES and (chunk := await response.content.read(_MAX_BYTES)):
                    data += chunk
                return response.status, data
        except (aiohttp.ClientError, TimeoutError) as error:
            log.debug("%s:%d did not answer: %r", self._host, port, error)
            return 0, b""
