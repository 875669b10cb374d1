"""What a training or engine worker checks before it loads the model. Each error names the pod and the check.

torch is imported only where it is used, since importing it is one of the things that are checked.
"""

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
from nrl_trainer.node_checks import subprocesses
from nrl_trainer.node_checks.protocol import PROGRESS_PREFIX, NodeCheck

_TIMEOUT_SECONDS = 300
# The cause of a failed check, unless its error matches a known fault.
_DEFAULT_CAUSES = {
    NodeCheck.IMPORTS: Cause.BAD_SETUP,
    NodeCheck.CPU_KERNEL: Cause.CRASHED,
    NodeCheck.CUDA_KERNEL: Cause.GPU_FAULT,
    NodeCheck.CUDNN: Cause.BAD_SETUP,
    NodeCheck.COLLECTIVE: Cause.CRASHED,
}


@contextmanager
def checking(check: NodeCheck) -> Iterator[None]:
    """Reports any error in the block as a failure of `check`."""
    try:
        yield
    except Exception as error:
        raise _failure(check, f"{type(error).__name__}: {error}") from error


@contextmanager
def importing() -> Iterator[None]:
    """Reports an error that an import raised as a failed check. Others pass, so the block may do other things too."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        raised_by_import = isinstance(error, ImportError) or any(frame.name == "<module>" for frame in frames)
        if isinstance(error, UserError) or not raised_by_import:
            raise
        raise _failure(NodeCheck.IMPORTS, f"{type(error).__name__}: {error}") from error


@cache
def check_devices(gpu: bool, count: int) -> None:
    """Runs a kernel and cuDNN on each of this worker's devices, and a collective among them.

    GPUs are checked in subprocesses: a CUDA context would stay in this process forever, and a broken cuDNN aborts.
    """
    with tempfile.TemporaryDirectory() as folder:
        rendezvous_file = Path(folder, "rendezvous")
        if gpu or count > 1:
            _check_in_subprocesses(gpu, count, rendezvous_file)
        else:
            _check_cpu_in_process(rendezvous_file)


def check_ranks(gpu: bool) -> None:
    """Runs a collective among all ranks. gloo goes first and waits for the slowest, so NCCL's timeout can be short."""
    from nrl_trainer import devices
    from nrl_trainer.node_checks import device_checks

    with checking(NodeCheck.COLLECTIVE):
        device_checks.check_collective(devices.device(gpu=False))
        if gpu:
            executor = ThreadPoolExecutor(1)  # NCCL's own timeout does not cover its connecting.
            future = executor.submit(device_checks.check_collective, devices.device(gpu))
            executor.shutdown(wait=False)
            if not wait([future], debugging.debug_timeout(_TIMEOUT_SECONDS)).done:
                raise TimeoutError(f"NCCL did not answer in {_TIMEOUT_SECONDS} s")
            future.result()


def _check_cpu_in_process(rendezvous_file: Path) -> None:
    from nrl_trainer.node_checks import device_checks

    begun: list[NodeCheck] = []
    try:
        device_checks.check_device(gpu=False, index=0, count=1, rendezvous_file=rendezvous_file, on_begin=begun.append)
    except Exception as error:
        raise _failure(begun[-1], f"{type(error).__name__}: {error}") from error


def _check_in_subprocesses(gpu: bool, count: int, rendezvous_file: Path) -> None:
    program = [*subprocesses.PYTHON, "-m", f"{__package__}.device_checks", "cuda" if gpu else "cpu"]
    commands = [[*program, str(index), str(count), str(rendezvous_file)] for index in range(count)]
    failure = subprocesses.run(commands, _TIMEOUT_SECONDS)
    if not failure:
        return
    print(failure.output, file=sys.stderr)
    begun = [check for check in NodeCheck if f"{PROGRESS_PREFIX}{check}\n" in failure.output]
    failed_check = begun[-1] if begun else NodeCheck.IMPORTS
    if failure.exit_code is None and failed_check is NodeCheck.COLLECTIVE and gpu:
        raise _failure(failed_check, f"NCCL did not answer in {_TIMEOUT_SECONDS} s")
    # A slow disk or the kernel's OOM killer says nothing about the image.
    timed_out_or_killed = failure.exit_code is None or failure.exit_code < 0
    raise _failure(failed_check, failure.reason, Cause.CRASHED if timed_out_or_killed else None)


def _failure(check: NodeCheck, reason: str, default_cause: Cause | None = None) -> UserError:
    message = one_line(f"The pod {os.uname().nodename} failed its check of {check}: {reason}", 700)
    fault = known_faults.find(reason)
    cause = fault.cause if fault else default_cause or _DEFAULT_CAUSES[check]
    return SetupError(message) if cause is Cause.BAD_SETUP else RetryableError(message, cause)
