"""`python -m nrl_trainer FILE [N]` runs the attempt that FILE assigns, or attempt N of the same run.

The operator and the plugin both start it so.
"""

import logging
import os
import shutil
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from nrl_api import places
from nrl_api.assignment import TrainingAssignment
from nrl_api.channel import Channel
from nrl_api.events import Doing, Ended
from nrl_api.run_directory import RunDirectory
from nrl_trainer import diagnosis
from nrl_trainer.watch import Watch

log = logging.getLogger("nrl_trainer")
_EXIT_SECONDS = 10


def _exit_with_the_launcher(scratch: str) -> None:
    """The plugin holds our standard input open for as long as it lives. Our process group is us and our Ray."""
    os.read(0, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


def _leave_verdict(assignment: TrainingAssignment, channel: Channel, message: str, error: BaseException | None) -> None:
    """A preflight has no reporter beside it, and its pod is about to go."""
    channel.verdict.write_text(message, encoding="utf-8")
    details = traceback.format_exception(error) if error else []
    with suppress(OSError):  # The storage may be the very thing that is wrong.
        file = RunDirectory(assignment.run_directory).log(assignment.attempt)
        places.replace(file, "".join([f"The preflight failed: {message}\n", *details]).encode())


def main() -> int:
    assignment = TrainingAssignment.model_validate_json(Path(sys.argv[1]).read_bytes())
    if len(sys.argv) > 2:
        assignment = assignment.model_copy(update={"attempt": int(sys.argv[2])})
    channel = Channel(Path(assignment.channel), assignment.attempt)
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    first_word = threading.Lock()  # The watch may end the attempt too.

    def announce(ending: Ended) -> int:
        if first_word.acquire(blocking=False):
            log.info("Attempt %d ends: %s", assignment.attempt, ending.message)
            channel.send(ending)
        return int(ending.outcome == "Failed")

    def end_now(ending: Ended) -> NoReturn:
        os._exit(announce(ending))

    if assignment.local:
        threading.Thread(target=_exit_with_the_launcher, args=(assignment.channel,), daemon=True).start()
    channel.send(Doing(message="Starting the trainer"))
    try:
        watch = Watch(assignment, channel, end_now)
        from nrl_trainer.attempt import attempt  # Here, so that a broken image is reported like any other failure.

        ending = attempt(assignment, channel, watch)
    except Exception as error:
        ending, traced = diagnosis.describe(error), diagnosis.traced(error)
        if traced:
            log.error(ending.message, exc_info=traced)
        if assignment.purpose == "preflight":
            _leave_verdict(assignment, channel, ending.message, traced)
    code = announce(ending)
    # Python waits for threads that a reward has left running, and the pods would be held as long.
    deadline = threading.Timer(_EXIT_SECONDS, os._exit, [code])
    deadline.daemon = True
    deadline.start()
    return code


if __name__ == "__main__":
    sys.exit(main())
