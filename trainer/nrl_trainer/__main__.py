"""`python -m nrl_trainer FILE` runs the attempt that FILE assigns. The operator and the plugin both start it so."""

import logging
import os
import shutil
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from nrl_api.assignment import Assignment
from nrl_api.channel import Channel
from nrl_api.errors import UserError, one_line
from nrl_api.events import Doing, Ended
from nrl_api.run_directory import RunDirectory

log = logging.getLogger("nrl_trainer")
_EXIT_SECONDS = 10


def _exit_with_the_launcher(scratch: str) -> None:
    """The plugin holds our standard input open for as long as it lives. Our process group is us and our Ray."""
    os.read(0, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


def _leave_verdict(assignment: Assignment, message: str, error: BaseException | None) -> None:
    """A preflight has no reporter beside it, and its pod is about to go."""
    Channel(Path(assignment.channel)).verdict.write_text(message, encoding="utf-8")
    file = RunDirectory(Path(assignment.run_directory)).log(assignment.attempt)
    with suppress(OSError):  # The storage may be the very thing that is wrong.
        file.parent.mkdir(parents=True, exist_ok=True)
        details = traceback.format_exception(error) if error else []
        file.write_text("".join([f"The preflight failed: {message}\n", *details]), encoding="utf-8")


def main() -> int:
    assignment = Assignment.model_validate_json(Path(sys.argv[1]).read_bytes())
    channel = Channel(Path(assignment.channel))
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False

    if assignment.local:
        threading.Thread(target=_exit_with_the_launcher, args=(assignment.channel,), daemon=True).start()
    channel.send(Doing(message="Starting the trainer"))
    try:
        from nrl_trainer.attempt import attempt  # Here, so that a broken image is reported like any other failure.

        ending = attempt(assignment, channel)
        log.info(ending.message)
    except Exception as error:
        cause = getattr(error, "cause", None) or error  # Ray wraps what an actor raised.
        expected = isinstance(cause, UserError)
        ending = Ended(
            outcome="Failed", message=one_line(str(cause) if expected else f"{type(cause).__name__}: {cause}")
        )
        traced = error.__cause__ if expected else error
        log.error(ending.message, exc_info=traced)
        if assignment.purpose == "preflight":
            _leave_verdict(assignment, ending.message, traced)
    channel.send(ending)
    code = int(ending.outcome == "Failed")
    # Python waits for threads that a reward has left running, and the pods would be held as long.
    deadline = threading.Timer(_EXIT_SECONDS, os._exit, [code])
    deadline.daemon = True
    deadline.start()
    return code


if __name__ == "__main__":
    sys.exit(main())
