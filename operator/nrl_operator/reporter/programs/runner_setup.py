"""Prepares the runner of a user's program (`nrl_pod.entrypoint`): its code, its config and the run directory."""

import shutil
from dataclasses import replace
from pathlib import Path

import nrl_api
import nrl_pod
from nrl_api.causes import Cause, RetryableError
from nrl_api.code_delivery import code_fetch
from nrl_api.errors import UserError, one_line
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptEnded, CommitPinned, StatusMessage
from nrl_api.protocol.job_config import JobConfig
from nrl_api.spec.code import Code
from nrl_api.spec.pods import STORAGE_PATH, UNWRITABLE_VOLUME_HINT
from nrl_api.spec.root import Spec
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.manifests.jobs import runner_arguments
from nrl_operator.reporter.programs import nemo_rl
from nrl_operator.reporter.programs.reported_checkpoints import ReportedCheckpoints
from nrl_pod.entrypoint.config import INTERIM_CONFIG, RunnerConfig
from nrl_pod.node_agent.roles import roles_of


class RunnerSetup:
    """The files, in the job's channel, from which the runner of one attempt starts."""

    def __init__(self, job_config: JobConfig, channel: Channel) -> None:
        self._job_config = job_config
        self._channel = channel
        self._directory = RunDirectory(job_config.run_directory)
        _, code_folder, config_file = runner_arguments(job_config)
        self._code_folder = Path(code_folder)
        self.config_file = Path(config_file)
        self.progress_file = Path(job_config.channel, "progress.jsonl")

    def install(self) -> None:
        """Copies the runner's code, and writes the part of its config that needs no storage."""
        main_file = self._code_folder / "__main__.py"
        if main_file.exists():
            return
        fs.replace(self.config_file.with_name(INTERIM_CONFIG), self._interim_config().dumps())
        for package in (nrl_api, nrl_pod):
            shutil.copytree(package.__path__[0], self._code_folder / package.__name__, dirs_exist_ok=True)
        fs.replace(main_file, b"from nrl_pod.entrypoint.runner import main\n\nraise SystemExit(main())\n")

    def write_config(self) -> RunnerConfig:
        """Writes the config that the runner waits for, and returns it. That is done once, even if we restart."""
        if not self.config_file.exists():
            fs.replace(self.config_file, self._full_config().dumps())
        return RunnerConfig.load(self.config_file)

    def _interim_config(self) -> RunnerConfig:
        job_config = self._job_config
        spec = job_config.spec
        code = spec.code or Code()
        return RunnerConfig(
            command=nemo_rl.command(spec, job_config.run_directory) if spec.framework else list(spec.entrypoint or ()),
            environment={
                "NRL_RUN_DIRECTORY": job_config.run_directory,
                "NRL_ATTEMPT": str(job_config.attempt),
                "NRL_PROGRESS": str(self.progress_file),
                "PYTHONUNBUFFERED": "1",
            },
            roles=roles_of(spec.workers),
            pod_folder=str(job_config.pod_folder),
            events=str(self._channel.events_file),
            stop=str(self._channel.stop_file),
            pulse=str(self._channel.heartbeat_file),
            progress=str(self.progress_file),
            project=code.path,
            libraries=code.libraries or [],
            packages=code.packages or [],
            grace_seconds=spec.checkpoints.grace_period_seconds,
            stall_seconds=spec.deadlines.stall_seconds,
            start_seconds=spec.deadlines.start_seconds,
            local=job_config.local,
            shared_volumes=_shared_volumes(spec),
        )

    def _full_config(self) -> RunnerConfig:
        """Returns the config with the checkpoints to resume from, or with the reason why the program cannot start."""
        config = self._interim_config()
        try:
            self._prepare_run_directory()
            if self._job_config.spec.framework:
                config = replace(config, checkpoint_folder=str(nemo_rl.checkpoint_folder(config.command)))
            checkpoints = self._existing_checkpoints(config.command)
        except Exception as error:  # noqa: BLE001 - or the runner would wait for its config in vain
            failure = _as_failure(error, self._directory.path)
            return replace(config, refusal=failure.model_dump_json(by_alias=True))
        newest_first = [checkpoints[step] for step in sorted(checkpoints, reverse=True)]
        return replace(config, first_step=max(checkpoints, default=0), checkpoints=newest_first)

    def _prepare_run_directory(self) -> None:
        job_config = self._job_config
        self._channel.send(StatusMessage(message="Preparing the program"))
        self._directory.require_owner(job_config.name, job_config.uid)
        self._directory.take_over(job_config.attempt)
        self._directory.write_record(job_config.record({}, {}))
        if commit := code_fetch.stage(job_config).commit:
            self._channel.send(CommitPinned(commit=commit))

    def _existing_checkpoints(self, command: list[str]) -> dict[int, str]:
        if self._job_config.spec.framework:
            return nemo_rl.checkpoints(command)
        checkpoints = ReportedCheckpoints(self._directory)
        checkpoints.forget_removed()
        return checkpoints.paths


def _shared_volumes(spec: Spec) -> list[str]:
    """Returns the paths at which every pod of the run mounts the same claim."""
    paths = [mount.mount_path for mount in spec.mounts or () if mount.persistent_volume_claim]
    return [*paths, STORAGE_PATH] if spec.storage and spec.storage.claim_name else paths


def _as_failure(error: Exception, run_directory: Path) -> AttemptEnded:
    cause = Cause.BAD_INPUT
    message = str(error)
    if isinstance(error, RetryableError):
        cause = error.kind
    elif isinstance(error, PermissionError):
        hint = f"; {UNWRITABLE_VOLUME_HINT}" if fs.on_disk(run_directory) else ""
        message = f"cannot use the storage: {error}{hint}"
    elif isinstance(error, OSError):
        cause = Cause.STORAGE
        message = f"cannot use the storage: {error}"
    elif not isinstance(error, UserError):
        cause = Cause.EXCEPTION
        message = f"cannot prepare the program: {error!r}"
    return AttemptEnded(outcome="Failed", cause=cause, message=one_line(message))
