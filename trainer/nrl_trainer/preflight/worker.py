"""What a rank or an engine checks before it loads the model. Each error names the pod and the check."""

import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from nrl_api.causes import Cause, RetryableError
from nrl_api.errors import SetupError, UserError, one_line
from nrl_api.protocol import known_faults
from nrl_trainer import debugging
from nrl_trainer.preflight import subprocesses

IMPORTS = "its imports"
CPU_KERNEL = "a CPU kernel"
CUDA_KERNEL = "a CUDA kernel"
CUDNN = "cuDNN"
COLLECTIVE = "a collective"
BEGINS = "Checking "  # In the output of `trials`.
_SECONDS = 300
# Unless the error has a known signature.
_CAUSES = {
    IMPORTS: Cause.BAD_SETUP,
    CPU_KERNEL: Cause.CRASHED,
    CUDA_KERNEL: Cause.GPU_FAULT,
    CUDNN: Cause.BAD_SETUP,
    COLLECTIVE: Cause.CRASHED,
}


@contextmanager
def checking(check: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _failure(check, f"{type(error).__name__}: {error}") from error


@contextmanager
def importing() -> Iterator[None]:
    """Takes only what an import raised for a failure of that check, so the block may do other things too."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        imported = isinstance(error, ImportError) or any(frame.name == "<module>" for frame in frames)
        if isinstance(error, UserError) or not imported:
            raise
        raise _failure(IMPORTS, f"{type(error).__name__}: {error}") from error


@cache
def check_devices(gpu: bool, count: int) -> None:
    """A kernel and cuDNN on each of this worker's devices, and a collective among them.

    GPUs are tried from other processes: a CUDA context would stay here for good, and a broken cuDNN aborts.
    """
    with tempfile.TemporaryDirectory() as folder:
        meeting = Path(folder, "meeting")
        if gpu or count > 1:
            _try_apart(gpu, count, meeting)
        else:
            _try_here(meeting)


def check_ranks(gpu: bool) -> None:
    """A collective among all ranks. gloo goes first and waits for the slowest, so that NCCL can have a short limit."""
    from nrl_trainer import devices
    from nrl_trainer.preflight import device_checks

    with checking(COLLECTIVE):
        device_checks.collective(devices.device(gpu=False))
        if gpu:
            thread = ThreadPoolExecutor(1)  # NCCL's own time-out does not cover its connecting.
            result = thread.submit(device_checks.collective, devices.device(gpu))
            thread.shutdown(wait=False)
            if not wait([result], debugging.patience(_SECONDS)).done:
                raise TimeoutError(f"NCCL did not answer in {_SECONDS} s")
            result.result()


def _try_here(meeting: Path) -> None:
    from nrl_trainer.preflight import device_checks

    begun: list[str] = []
    try:
        device_checks.run(False, 0, 1, meeting, begun.append)
    except Exception as error:
        raise _failure(begun[-1], f"{type(error).__name__}: {error}") from error


def _try_apart(gpu: bool, count: int, meeting: Path) -> None:
    program = [*subprocesses.PYTHON, "-m", f"{__package__}.trials", "cuda" if gpu else "cpu"]
    if not (
        failure := subprocesses.run([[*program, str(at), str(count), str(meeting)] for at in range(count)], _SECONDS)
    ):
        return
    print(failure.output, file=sys.stderr)
    begun = [check for check in _CAUSES if f"{BEGINS}{check}\n" in failure.output]
    check = begun[-1] if begun else IMPORTS
    if failure.code is None and check == COLLECTIVE and gpu:
        raise _failure(check, f"NCCL did not answer in {_SECONDS} s")
    # A slow disk or the kernel's killer says nothing about the image.
    cut_short = failure.code is None or failure.code < 0
    raise _failure(check, failure.reason, Cause.CRASHED if cut_short else None)


def _failure(check: str, reason: str, otherwise: Cause | None = None) -> UserError:
    message = one_line(f"The pod {os.uname().nodename} failed its check of {check}: {reason}", 700)
    known = known_faults.find(reason)
    cause = known.cause if known else otherwise or _CAUSES[check]
    return SetupError(message) if cause is Cause.BAD_SETUP else RetryableError(message, cause)
