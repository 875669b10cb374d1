"""Talks to a run's head pod: to Ray's Jobs API, and to the reporter beside it.

No response, or a strange one, means "unknown" and never "failed".
"""

import json
import logging
import shlex
from dataclasses import dataclass
from datetime import UTC, datetime

import aiohttp
from pydantic import ValidationError

from nrl_api.errors import one_line
from nrl_api.protocol.events import AttemptSummary, LongPollResult
from nrl_api.protocol.job_config import JobConfig
from nrl_api.protocol.sandbox_pods import SandboxRoster
from nrl_api.schema.base import Json
from nrl_operator.controller.tokens import Tokens
from nrl_operator.manifests import jobs
from nrl_operator.manifests.containers import DASHBOARD_PORT, LONG_POLL_SECONDS, REPORTER_PORT
from nrl_operator.manifests.inputs import Owner
from nrl_operator.policy.actions import ActionError, JobAddress
from nrl_operator.policy.observed import JobPhase, Observed, RayJob

log = logging.getLogger(__name__)
_NO_RESPONSE = 0  # In place of an HTTP status code.
_TIMEOUT_SECONDS = 3
_SUBMIT_TIMEOUT_SECONDS = 30
_MAX_BYTES = 2**20  # The pod runs users' code, so what it sends is bounded.
_MAX_TEXT = 2000
_MAX_NUMBER = 2**53


class HeadClient:
    """The client for one job on one head pod."""

    def __init__(self, session: aiohttp.ClientSession, ip: str, token: str, job_id: str) -> None:
        self._session = session
        self._token = token
        self._job_id = job_id
        self._host = f"[{ip}]" if ":" in ip else ip

    @property
    def name(self) -> str:
        """A name that two clients share only if they are for the same job at the same address."""
        return f"{self._job_id} at {self._host}"

    async def job(self) -> RayJob:
        """Returns what Ray says of the job."""
        code, body = await self._request("GET", DASHBOARD_PORT, f"/api/jobs/{self._job_id}")
        if code == 404:
            return RayJob(JobPhase.MISSING)
        if code != 200:
            return RayJob(message=_describe_failure(code), is_strange_answer=code != _NO_RESPONSE)
        try:
            job = json.loads(body)
            if job["status"] in ("PENDING", "RUNNING"):
                return RayJob(JobPhase.ACTIVE)
            # Ray appends the end of the log to its message, and the status has that already.
            message = str(_clipped(job["message"])).partition(", last available logs")[0]
            ended_at = datetime.fromtimestamp(job["end_time"] / 1000, UTC) if job.get("end_time") else None
            return RayJob(JobPhase.ENDED, one_line(message, 500), ended_at)
        except (ValueError, KeyError, TypeError, OverflowError, OSError, RecursionError):
            return RayJob(message="its answer is not a job", is_strange_answer=True)

    async def submit(self, config: JobConfig) -> ActionError | None:
        """Gives the config to the reporter, and then the job to Ray.

        Ray refuses an id that it knows, so a repeat starts no second job. No text of the user's meets its shell.
        """
        if action_error := await self._check_that_ray_demands_the_token():
            return action_error

        path = f"/jobs/{self._job_id}"
        code, _ = await self._request("PUT", REPORTER_PORT, path, config.document(), _SUBMIT_TIMEOUT_SECONDS)
        if code != 202:
            reason = _describe_failure(code, REPORTER_PORT)
            return ActionError(f"The reporter has not taken the job yet: {reason}", permanent=False)

        job = {"submission_id": self._job_id, "entrypoint": shlex.join(jobs.command(config))}
        code, body = await self._request("POST", DASHBOARD_PORT, "/api/jobs/", job, _SUBMIT_TIMEOUT_SECONDS)
        if code == 200:
            return None
        last_line = body.decode(errors="replace").strip().rpartition("\n")[2]
        reason = one_line(last_line, 300) or _describe_failure(code)
        return ActionError(f"Ray has not taken the job yet: {reason}", permanent=False)

    async def _check_that_ray_demands_the_token(self) -> ActionError | None:
        code, _ = await self._request("GET", DASHBOARD_PORT, "/api/jobs/", with_token=False)
        if code == 200:
            message = (
                "Ray answers without the run's token, so any pod that reaches it could run code there; "
                "use an image with Ray 2.52 or later, and leave RAY_AUTH_MODE"
            )
            return ActionError(message, permanent=True)
        if code != 401:
            return ActionError(f"Ray has not taken the job yet: {_describe_failure(code)}", permanent=False)
        return None

    async def stop_job(self) -> None:
        """Has Ray kill the job, with no chance to save."""
        await self._request("POST", DASHBOARD_PORT, f"/api/jobs/{self._job_id}/stop")

    async def summary(self) -> AttemptSummary | None:
        """Returns what the reporter knows of the job."""
        code, body = await self._request("GET", REPORTER_PORT, f"/jobs/{self._job_id}/summary")
        if code != 200:
            return None
        try:
            return AttemptSummary.model_validate(_clipped(json.loads(body)))
        except (ValueError, RecursionError):
            return None

    async def long_poll(self, last_mark: str, min_seconds: float) -> LongPollResult | None:
        """Waits until the summary's mark has changed. Only the job's end is reported sooner than `min_seconds`."""
        path = f"/jobs/{self._job_id}/news?since={last_mark}&pause={min_seconds:.1f}"
        code, body = await self._request("GET", REPORTER_PORT, path, seconds=LONG_POLL_SECONDS + _TIMEOUT_SECONDS)
        if code != 200:
            return None
        try:
            return LongPollResult.model_validate_json(body)
        except ValidationError:
            return None

    async def request_stop(self) -> None:
        """Asks the job to save a checkpoint and stop."""
        await self._request("POST", REPORTER_PORT, f"/jobs/{self._job_id}/stop")

    async def request_save(self, request: str) -> None:
        await self._request("POST", REPORTER_PORT, f"/jobs/{self._job_id}/save", {"request": request})

    async def send_roster(self, roster: SandboxRoster) -> None:
        await self._request("PUT", REPORTER_PORT, f"/jobs/{self._job_id}/sandboxes", roster.document())

    async def confirm_result_recorded(self) -> None:
        """Tells the reporter that the job's result is in the status, so that a terminating head pod may go."""
        await self._request("POST", REPORTER_PORT, f"/jobs/{self._job_id}/recorded")

    async def _request(
        self,
        method: str,
        port: int,
        path: str,
        body: Json | None = None,
        seconds: float = _TIMEOUT_SECONDS,
        *,
        with_token: bool = True,
    ) -> tuple[int, bytes]:
        """Returns the status code and the body."""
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
            return _NO_RESPONSE, b""


@dataclass
class HeadClients:
    """Makes a `HeadClient` for a job, with its run's token."""

    session: aiohttp.ClientSession
    tokens: Tokens

    def of_job(self, owner: Owner, job: JobAddress) -> HeadClient | None:
        """Returns None if the job's head pod cannot be reached."""
        if not job.head_ip:
            return None
        return HeadClient(self.session, job.head_ip, self.tokens.of(owner), job.job_id)

    def of_watched_attempt(self, observed: Observed) -> HeadClient | None:
        attempt = observed.watched_attempt
        return self.of_job(observed.owner, observed.job_address(attempt)) if attempt else None


def _describe_failure(code: int, port: int = DASHBOARD_PORT) -> str:
    if code == _NO_RESPONSE:
        return f"no answer on port {port}; does a network policy block it?"
    return f"it answers {code}"


def _clipped(value: object) -> object:
    """Cuts JSON down to what a status can hold. The API server would refuse more, and the run could not even end."""
    match value:
        case dict():
            return {_clipped(key): _clipped(item) for key, item in value.items()}
        case list():
            return [_clipped(item) for item in value]
        case str():
            return value[:_MAX_TEXT].encode(errors="replace").decode()
        case int() if abs(value) > _MAX_NUMBER:
            return _MAX_NUMBER if value > 0 else -_MAX_NUMBER
    return value
