"""The attempts that have run on this head, each with its channel and its log. They may be of several runs."""

import hashlib
import logging
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptSummary
from nrl_api.protocol.job_config import JobConfig
from nrl_api.protocol.prestop import PreStopLock
from nrl_api.redaction.masking import Mask
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory, Superseded
from nrl_operator.logs import LogForwarder
from nrl_operator.manifests.jobs import JOB_CONFIG_FILE, attempt_of
from nrl_operator.reporter.log_copy import LogCopy
from nrl_operator.reporter.programs.program import ProgramMonitor

log = logging.getLogger(__name__)
_RETRY_SECONDS = 2


class _Job:
    def __init__(self, assignment: JobConfig) -> None:
        self.assignment = assignment
        self.program = ProgramMonitor(assignment) if assignment.spec.entrypoint else None
        self.output: Path | None = None
        self.log: LogCopy | None = None
        self.told = False  # Whether the operator has fetched its ending.
        self.recorded = False  # And has it in the status. Until then it may ask again.


class AttemptTracker:
    def __init__(self, channels: Path, ray: Path, echo: BinaryIO, *, as_json: bool = False) -> None:
        self._folder = channels
        self._ray = ray
        self._echo = echo
        self._as_json = as_json
        self._mask = Mask.of_this_container()
        self._channels: dict[str, Channel] = {}
        self._jobs: dict[str, _Job] = {}  # Oldest first.
        self._copying = threading.Lock()
        for file in sorted(channels.glob(f"*/{JOB_CONFIG_FILE}"), key=lambda file: file.stat().st_mtime):
            self._follow(file.parent.name, JobConfig.model_validate_json(file.read_bytes()))

    def channel(self, job: str) -> Channel:
        if job not in self._channels:
            (self._folder / job).mkdir(exist_ok=True)
            self._channels[job] = Channel(self._folder / job, attempt_of(job))
        return self._channels[job]

    def register(self, job: str, assignment: JobConfig) -> None:
        """Before the job is submitted, and again each time that is tried."""
        if job not in self._jobs:
            self.channel(job)
            fs.replace(self._folder / job / JOB_CONFIG_FILE, assignment.dumps().encode())
            self._follow(job, assignment)

    def newest(self) -> AttemptSummary:
        return self.summary(next(reversed(self._jobs))) if self._jobs else AttemptSummary()

    def catch_up(self, *, now: bool = False) -> None:
        with self._copying:
            for name, job in list(self._jobs.items()):
                # Ray starts a new session when its container restarts.
                if not job.log and (found := next(self._ray.glob(f"session_[0-9]*/logs/job-driver-{name}.log"), None)):
                    target = RunDirectory(job.assignment.run_directory).log(job.assignment.attempt)
                    fields = {"run": job.assignment.name, "attempt": job.assignment.attempt} if self._as_json else None
                    job.output = found
                    job.log = LogCopy(found, target, LogForwarder(self._echo, fields), self._mask)
                if job.program and (job.program.is_behind or not job.told) and name == next(reversed(self._jobs)):
                    job.program.catch_up(job.output)
                if job.log:
                    job.log.catch_up(now=now, scratch=self._folder / name)

    def finish(self) -> None:
        """Before the pod goes. A driver that was killed has not copied its metrics into one object."""
        self.catch_up(now=True)
        for name, job in list(self._jobs.items())[-1:]:
            directory = RunDirectory(job.assignment.run_directory)
            with suppress(OSError, Superseded):
                directory.require_not_superseded(job.assignment.attempt)
                directory.publish_rows(self._folder / name)

    def summary(self, name: str) -> AttemptSummary:
        job = self._jobs.get(name)
        channel = self.channel(name)
        tail = job.log.tail() if job and job.log else []
        summary = job.program.summary(tail) if job and job.program else channel.summary()
        return summary.masked(self._mask).model_copy(update={"tail": tail, "silent_seconds": channel.silent_seconds()})

    def mark(self, name: str) -> str:
        return hashlib.sha256(repr(self.summary(name).model_dump(exclude={"silent_seconds"})).encode()).hexdigest()[:16]

    def is_over(self, name: str) -> bool:
        """A driver that is killed says nothing, but lets go of the door."""
        job = self._jobs.get(name)
        summary = self.channel(name).summary()
        began = summary.running or summary.progress
        return bool(summary.ended or (job and began and not PreStopLock(Path(job.assignment.door)).held))

    def tell(self, name: str, *, with_ending: bool) -> AttemptSummary | None:
        """For the operator. It may hear of an ending only once the log is saved, and a program's reports are read."""
        summary = self.summary(name)
        if not with_ending:
            return summary.model_copy(update={"ended": None})
        if summary.ended and name in self._jobs:
            self._jobs[name].told = True
        return summary if summary.ended else None

    def mark_recorded(self, name: str) -> None:
        if job := self._jobs.get(name):
            job.recorded = job.told

    def has_unrecorded_ending(self) -> bool:
        newest = list(self._jobs.items())[-1:]
        return any(not job.recorded and self.channel(name).summary().ended for name, job in newest)

    def _follow(self, name: str, assignment: JobConfig) -> None:
        job = _Job(assignment)
        if job.program:
            job.program.install_runner()
            threading.Thread(target=_prepare, args=(job.program,), daemon=True).start()
        self._jobs = self._jobs | {name: job}


def _prepare(program: ProgramMonitor) -> None:
    while True:
        try:
            program.prepare()
        except OSError as error:  # The node's disk, where the plan goes, is full.
            log.warning("Cannot prepare the program, and will keep trying: %s", error)
            time.sleep(_RETRY_SECONDS)
        else:
            return
