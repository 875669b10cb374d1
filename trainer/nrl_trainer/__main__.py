"""`python -m nrl_trainer FILE` runs the attempt that FILE assigns. The operator and the plugin both start it so."""

import logging
import os
import sys
import threading
from functools import partial
from pathlib import Path
from typing import NoReturn

from nrl_api.protocol.channel import Channel
from nrl_api.protocol.events import AttemptEnded, CommitPinned, MemoryEstimated, StatusMessage
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.redaction.masking import Mask
from nrl_api.storage.run_directory import RunDirectory
from nrl_pod.launcher import exit_with_the_launcher
from nrl_trainer import failures
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.driver.watchdog import Watchdog
from nrl_trainer.hub.download_progress import DownloadReporter, pods_fetch_models
from nrl_trainer.preflight import image, start_deadline, termination_message
from nrl_trainer.preflight.checks import check_run

log = logging.getLogger("nrl_trainer")
_EXIT_SECONDS = 10


class _Masking(logging.Formatter):
    """A preflight pod has no reporter to do this."""

    _mask = Mask.of_this_container()

    def format(self, record: logging.LogRecord) -> str:
        return self._mask.text(super().format(record))


def _doing(channel: Channel, message: str) -> None:
    log.info(message)
    channel.send(StatusMessage(message=message))


def _carry_out(assignment: TrainingJobConfig, channel: Channel, watch: Watchdog) -> AttemptEnded:
    """Nothing heavy is imported before the checks, since a library may be what is wrong."""
    if assignment.purpose == "image":
        return AttemptEnded(outcome="Succeeded", message=image.check(assignment.spec, thorough=True))
    frozen = CodeSnapshot.prepare(assignment, partial(_doing, channel))
    if frozen.commit:
        channel.send(CommitPinned(commit=frozen.commit))
    if assignment.purpose == "rehearsal":
        from nrl_trainer.preflight.rehearsal import shrink

        assignment = assignment.model_copy(update={"spec": shrink(assignment.spec, Path(assignment.channel, "model"))})
    spec = assignment.spec
    only_checks = assignment.purpose == "preflight"
    inputs = check_run(
        spec,
        RunDirectory(assignment.run_directory),
        frozen,
        partial(_doing, channel),
        name=assignment.name,
        uid=assignment.uid,
        download_weights=not pods_fetch_models(assignment),
        thorough=(only_checks or assignment.local) and spec.cluster.gpus > 0,
        on_download=DownloadReporter(channel),
    )
    if inputs.memory_estimate:
        channel.send(MemoryEstimated(memory=inputs.memory_estimate, disk=inputs.disk_estimate))
    if only_checks:
        return AttemptEnded(outcome="Succeeded", message="The preflight found nothing wrong")
    from nrl_trainer.driver.attempt import attempt

    return attempt(assignment, channel, watch, inputs, frozen)


def _exit_soon(code: int) -> None:
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [code])
    timer.daemon = True
    timer.start()


def main() -> int:
    assignment = TrainingJobConfig.model_validate_json(Path(sys.argv[1]).read_bytes())
    channel = Channel(Path(assignment.channel), assignment.attempt)
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_Masking("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    first_word = threading.Lock()  # The watch may end the attempt too.

    def announce(ending: AttemptEnded) -> int:
        if first_word.acquire(blocking=False):
            channel.send(ending)  # First, since the log may block.
            log.info("Attempt %d ends: %s", assignment.attempt, ending.message)
        return int(ending.outcome == "Failed")

    def end_now(ending: AttemptEnded) -> NoReturn:
        _exit_soon(1)  # Also if the last words cannot be written, as when nothing reads the output.
        os._exit(announce(ending))

    def give_up(ending: AttemptEnded) -> NoReturn:
        _exit_soon(1)  # Storage that hangs may be the very cause, and the verdict writes a log there too.
        termination_message.write(assignment, channel, ending, None)
        end_now(ending)

    if assignment.local:
        exit_with_the_launcher(assignment.channel)
    channel.send(StatusMessage(message="Starting the trainer"))
    if assignment.purpose == "preflight" and not assignment.local:
        start_deadline.enforce(assignment.spec.deadlines.start_seconds, channel, give_up)
    watch = Watchdog(assignment, channel, end_now)
    traced = None
    try:
        ending = _carry_out(assignment, channel, watch)
    except Exception as error:
        ending = failures.describe(error)
        traced = failures.error_to_trace(error)
        if traced:
            log.error(ending.message, exc_info=traced)
        watch.post_mortem(error)
    if assignment.purpose in ("preflight", "image"):
        termination_message.write(assignment, channel, ending, traced)
    code = announce(ending)
    # Python waits for threads that a reward has left running, and the pods would be held as long.
    _exit_soon(code)
    return code


if __name__ == "__main__":
    sys.exit(main())
