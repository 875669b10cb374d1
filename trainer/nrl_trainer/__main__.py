"""`python -m nrl_trainer FILE` runs the job that FILE configures. The operator and the plugin both start it so."""

import logging
import os
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptEnded, CommitPinned, MemoryEstimated, StatusMessage
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.redaction.masking import Mask
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory
from nrl_pod.launcher import exit_with_the_launcher
from nrl_trainer import failures
from nrl_trainer.checkpointing import from_run
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.driver.watchdog import Watchdog
from nrl_trainer.hub.download_progress import DownloadReporter, pods_fetch_models
from nrl_trainer.preflight import image, start_deadline, termination_message
from nrl_trainer.preflight.checks import check_run

log = logging.getLogger("nrl_trainer")
_EXIT_SECONDS = 10


class _MaskingFormatter(logging.Formatter):
    """Masks the values of Secrets in the log, since a preflight pod has no reporter to do that."""

    _mask = Mask.of_this_container()

    def format(self, record: logging.LogRecord) -> str:
        return self._mask.text(super().format(record))


def _configure_logging() -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_MaskingFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def _set_message(channel: Channel, message: str) -> None:
    log.info(message)
    channel.send(StatusMessage(message=message))


def _run_job(job_config: TrainingJobConfig, channel: Channel, watchdog: Watchdog) -> AttemptEnded:
    """Checks the run, and then trains it, unless the job is only a check.

    Nothing heavy is imported before the checks, since a library may be what is wrong.
    """
    if job_config.purpose == "image":
        return AttemptEnded(outcome="Succeeded", message=image.check(job_config.spec, thorough=True))
    set_message = partial(_set_message, channel)
    code_snapshot = CodeSnapshot.prepare(job_config, set_message)
    if code_snapshot.commit:
        channel.send(CommitPinned(commit=code_snapshot.commit))
    if job_config.purpose == "rehearsal":
        from nrl_trainer.preflight.rehearsal import shrink

        small_spec = shrink(job_config.spec, Path(job_config.channel, "model"))
        job_config = job_config.model_copy(update={"spec": small_spec})
    has_source = bool(job_config.spec.model.from_run)
    job_config, code_snapshot = from_run.resolve(job_config, code_snapshot, set_message)
    spec = job_config.spec
    is_preflight = job_config.purpose == "preflight"
    inputs = check_run(
        spec,
        RunDirectory(job_config.run_directory),
        code_snapshot,
        set_message,
        name=job_config.name,
        uid=job_config.uid,
        download_weights=not pods_fetch_models(job_config),
        thorough=(is_preflight or job_config.local) and spec.cluster.gpus > 0,
        on_download=DownloadReporter(channel),
    )
    if inputs.memory_estimate:
        channel.send(MemoryEstimated(memory=inputs.memory_estimate, disk=inputs.disk_estimate))
    if is_preflight:
        return AttemptEnded(outcome="Succeeded", message="The preflight found nothing wrong")

    from nrl_trainer.attempt import run_attempt
    from nrl_trainer.metrics.reporter import Reporter

    reporter = Reporter(job_config, channel, inputs.total_steps)
    result = run_attempt(job_config, channel, watchdog, reporter, inputs, code_snapshot)
    reporter.end(result.outcome)
    if has_source:
        with suppress(OSError):  # The hold also ends by itself.
            from_run.release_source(RunDirectory(job_config.run_directory), has_finished=result.outcome == "Succeeded")
    return result


def _exit_soon(exit_code: int) -> None:
    """Ends the process after a while, whatever its threads do."""
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [exit_code])
    timer.daemon = True
    timer.start()


def main() -> int:
    job_config = TrainingJobConfig.model_validate_json(Path(sys.argv[1]).read_bytes())
    channel = Channel(Path(job_config.channel), job_config.attempt)
    _configure_logging()
    announced = threading.Lock()  # The watchdog may end the attempt too, and only the first result counts.

    def announce(result: AttemptEnded) -> int:
        if announced.acquire(blocking=False):
            channel.send(result)  # First, since the log may block.
            log.info("Attempt %d ends: %s", job_config.attempt, result.message)
        return int(result.outcome == "Failed")

    def end_now(result: AttemptEnded) -> NoReturn:
        _exit_soon(1)  # Also if the result cannot be written, as when nothing reads the output.
        os._exit(announce(result))

    def end_preflight_now(result: AttemptEnded) -> NoReturn:
        _exit_soon(1)  # Storage that hangs may be the very cause, and the message comes with a log there.
        termination_message.write(job_config, channel, result, None)
        end_now(result)

    if job_config.local:
        exit_with_the_launcher(job_config.channel)
    else:
        fs.share_new_files_with_group()
    channel.send(StatusMessage(message="Starting the trainer"))
    if job_config.purpose == "preflight" and not job_config.local:
        start_deadline.enforce(job_config.spec.deadlines.start_seconds, channel, end_preflight_now)
    watchdog = Watchdog(job_config, channel, end_now)
    traced_error = None
    try:
        result = _run_job(job_config, channel, watchdog)
    except Exception as error:
        result = failures.describe(error)
        traced_error = failures.error_to_trace(error)
        if traced_error:
            log.error(result.message, exc_info=traced_error)
        watchdog.post_mortem(error)
    if job_config.purpose in ("preflight", "image"):
        termination_message.write(job_config, channel, result, traced_error)
    exit_code = announce(result)
    # Python waits for threads that a reward has left running, and the pods would be held as long.
    _exit_soon(exit_code)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
