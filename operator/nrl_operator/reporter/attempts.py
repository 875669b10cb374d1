"""The attempts that have run on this head, each with its channel and its log. They may be of several runs.

`catch_up` runs in a worker thread, under a lock, since storage may hang. All else runs in the server's event loop, and
`_jobs` is replaced and never changed, so that the thread can go through it meanwhile.
"""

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
    def __init__(self, job_id: str, config: JobConfig) -> None:
        self.id = job_id
        self.config = config
        self.program = ProgramMonitor(config) if config.spec.entrypoint else None
        self.output_file: Path | None = None  # Ray's log of the driver, once it exists.
        self.log_copy: LogCopy | None = None
        self.result_fetched = False  # Whether the operator has fetched its result.
        self.result_recorded = False  # Whether the operator has it in the status. Until then it may ask again.


class AttemptTracker:
    """Follows each job on this head. After a restart, it finds them again by the job configs in their channels."""

    def __init__(self, channels: Path, ray_folder: Path, output: BinaryIO, *, as_json: bool = False) -> None:
        """`output` gets a copy of each driver's log, as JSON lines if `as_json` is set."""
        self._channels_folder = channels
        self._ray_folder = ray_folder
        self._output = output
        self._as_json = as_json
        self._mask = Mask.of_this_container()
        self._channels: dict[str, Channel] = {}
        self._jobs: dict[str, _Job] = {}  # Oldest first.
        self._catch_up_lock = threading.Lock()
        for file in sorted(channels.glob(f"*/{JOB_CONFIG_FILE}"), key=lambda file: file.stat().st_mtime):
            self._follow(file.parent.name, JobConfig.model_validate_json(file.read_bytes()))

    def channel(self, job_id: str) -> Channel:
        """Returns the job's channel, which it creates if need be: a request may come before the job does."""
        if job_id not in self._channels:
            folder = self._channels_folder / job_id
            folder.mkdir(exist_ok=True)
            self._channels[job_id] = Channel(folder, attempt_of(job_id))
        return self._channels[job_id]

    def register(self, job_id: str, config: JobConfig) -> None:
        """Stores the job's config. The operator calls this each time that it tries to submit the job."""
        if job_id not in self._jobs:
            self.channel(job_id)
            fs.replace(self._channels_folder / job_id / JOB_CONFIG_FILE, config.dumps().encode())
            self._follow(job_id, config)

    def catch_up(self, *, final: bool = False) -> None:
        """Copies what is new in each log, and reads a program's new reports. `final` is for the end of an attempt."""
        with self._catch_up_lock:
            for job in self._jobs.values():
                if not job.log_copy:
                    self._start_log_copy(job)
                if job.program and job is self._newest_job() and (job.program.is_behind or not job.result_fetched):
                    job.program.catch_up(job.output_file)
                if job.log_copy:
                    job.log_copy.catch_up(final=final, scratch=self._channels_folder / job.id)

    def finish(self) -> None:
        """Saves all that is left before the pod goes."""
        self.catch_up(final=True)
        if job := self._newest_job():
            # A driver that was killed has not copied its metrics into one object.
            directory = RunDirectory(job.config.run_directory)
            with suppress(OSError, Superseded):
                directory.require_not_superseded(job.config.attempt)
                directory.publish_rows(self._channels_folder / job.id)

    def summary(self, job_id: str) -> AttemptSummary:
        """Returns what the job has reported so far, with secrets masked."""
        job = self._jobs.get(job_id)
        channel = self.channel(job_id)
        tail = job.log_copy.tail() if job and job.log_copy else []
        summary = job.program.summary(tail) if job and job.program else channel.summary()
        roster = channel.sandbox_roster.read()
        additions = {
            "tail": tail,
            "silent_seconds": channel.silent_seconds(),
            "sandbox_demand": channel.sandbox_demand.read(),
            "roster_mark": roster.mark if roster else None,
        }
        return summary.masked(self._mask).model_copy(update=additions)

    def newest_summary(self) -> AttemptSummary:
        job = self._newest_job()
        return self.summary(job.id) if job else AttemptSummary()

    def summary_mark(self, job_id: str) -> str:
        """Returns a hash that changes when the job's summary does, other than by the passing of time."""
        fields = self.summary(job_id).model_dump(exclude={"silent_seconds"})
        return hashlib.sha256(repr(fields).encode()).hexdigest()[:16]

    def is_over(self, job_id: str) -> bool:
        """Whether the driver has ended. One that is killed reports nothing, but lets go of the preStop lock."""
        summary = self.channel(job_id).summary()
        if summary.ended:
            return True
        job = self._jobs.get(job_id)
        has_begun = summary.running or summary.progress
        return bool(job and has_begun and not PreStopLock(job.config.pod_folder).held)

    def summary_for_operator(self, job_id: str, *, with_result: bool) -> AttemptSummary | None:
        """Returns the summary, or None if it should have a result but a program's last reports are not read yet.

        The operator may learn of a result only once the log is saved, which the caller confirms by `with_result`.
        """
        summary = self.summary(job_id)
        if not with_result:
            return summary.model_copy(update={"ended": None})
        if not summary.ended:
            return None
        if job := self._jobs.get(job_id):
            job.result_fetched = True
        return summary

    def mark_result_recorded(self, job_id: str) -> None:
        if job := self._jobs.get(job_id):
            job.result_recorded = job.result_fetched

    def has_unrecorded_result(self) -> bool:
        """Whether the newest job has ended, and the operator has yet to put that into the status."""
        job = self._newest_job()
        return bool(job and not job.result_recorded and self.channel(job.id).summary().ended)

    def _newest_job(self) -> _Job | None:
        return next(reversed(self._jobs.values()), None)

    def _follow(self, job_id: str, config: JobConfig) -> None:
        job = _Job(job_id, config)
        if job.program:
            job.program.install_runner()
            threading.Thread(target=_keep_preparing, args=(job.program,), daemon=True).start()
        self._jobs = self._jobs | {job_id: job}

    def _start_log_copy(self, job: _Job) -> None:
        """Begins to copy the driver's log, if Ray has created it."""
        # Ray starts a new session when its container restarts.
        output_file = next(self._ray_folder.glob(f"session_[0-9]*/logs/job-driver-{job.id}.log"), None)
        if not output_file:
            return
        target = RunDirectory(job.config.run_directory).log(job.config.attempt)
        fields = {"run": job.config.name, "attempt": job.config.attempt} if self._as_json else None
        job.output_file = output_file
        job.log_copy = LogCopy(output_file, target, LogForwarder(self._output, fields), self._mask)


def _keep_preparing(program: ProgramMonitor) -> None:
    while True:
        try:
            program.prepare()
        except OSError as error:  # The node's disk, where the runner's config goes, is full.
            log.warning("Cannot prepare the program, and will keep trying: %s", error)
            time.sleep(_RETRY_SECONDS)
        else:
            return
