"""Runs a manifest on this machine: starts the trainer, and does for it what the operator and the reporter would."""

import fcntl
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from kubectl_nrl import terminal
from kubectl_nrl.manifest import Manifest
from kubectl_nrl.progress import ProgressView
from nrl_api.assignment import TRAINER_COMMAND, TRAINER_ENVIRONMENT, Assignment, Purpose
from nrl_api.channel import Channel
from nrl_api.errors import UserError
from nrl_api.run_directory import RunDirectory
from nrl_api.spec import Spec

_CLUSTER_FIELDS = ("storage", "image", "mounts", "envFrom", "code", "retries", "ttlSecondsAfterFinished")
_CLUSTER_PARTS = {"deadlines": ("startSeconds", "runSeconds"), "checkpoints": ("gracePeriodSeconds",)}
_POD_FIELDS = ("cpu", "memory", "gpuType", "nodeSelector", "tolerations", "podTemplate")


def launch(manifest: Manifest, output: Path, purpose: Purpose = "training") -> None:
    name, spec = manifest.run.metadata.name, manifest.run.spec
    if obstacles := _local_obstacles(spec, purpose):
        raise UserError(*obstacles)
    if purpose == "training" and (unused := _cluster_only(spec)):
        terminal.note(f"note: --local makes no pods, so it does not use {', '.join(unused)}")

    directory = RunDirectory(output.absolute())
    # In /tmp, since Ray's sockets go below it and their paths may not be long.
    temporary = tempfile.TemporaryDirectory(prefix="nrl-", dir="/tmp", ignore_cleanup_errors=True)
    with temporary as scratch, _exclusive(directory.path):
        directory.require_owner(name, None)
        assignment = Assignment(
            name=name,
            attempt=directory.next_attempt(),
            spec=spec,
            run_directory=str(directory.path),
            channel=scratch,
            door=scratch,
            local=True,
            purpose=purpose,
        )
        channel = Channel(Path(scratch), assignment.attempt)
        log = directory.log(assignment.attempt)
        code = _supervise(assignment, channel, manifest.folder, log)
        ended = channel.summary().ended
    again = "; the same command resumes the run" if purpose == "training" else ""
    if ended and ended.outcome != "Succeeded":
        raise UserError(f"{ended.message}{again if ended.outcome == 'Stopped' else ''}")
    if not ended:
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        raise UserError(f"the trainer {how}" + (f"; its log is {log}{again}" if again else ""))


def _local_obstacles(spec: Spec, purpose: Purpose) -> list[str]:
    found = []
    if not all(map(find_spec, ("torch", "ray", "transformers"))):
        asked = "--local" if purpose == "training" else "rehearse"
        found.append(f"{asked} needs the trainer; install nrl again with its extra, as nrl[trainer]")
    if spec.suspend and purpose == "training":
        found.append("spec.suspend: a local run cannot wait; remove it, and stop the run with Ctrl-C")
    return found


def _cluster_only(spec: Spec) -> list[str]:
    written = spec.model_dump(by_alias=True, exclude_unset=True)
    return [
        *(f"spec.{field}" for field in _CLUSTER_FIELDS if field in written),
        *(
            f"spec.{parent}.{field}"
            for parent, fields in _CLUSTER_PARTS.items()
            for field in fields
            if field in written.get(parent, {})
        ),
        *(f"the source of {variable.name}" for variable in spec.env or () if variable.value_from),
        *(
            f"spec.cluster.{role}.{field}"
            for role, pods in written.get("cluster", {}).items()
            for field in _POD_FIELDS
            if field in pods
        ),
    ]


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UserError(f"--output: cannot use {folder} as a folder: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"--output: another launch is training in {folder}") from None
        yield
    finally:
        os.close(descriptor)


def private_ray() -> dict[str, str]:
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on loopback, on Linux too.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def _environment(spec: Spec) -> dict[str, str]:
    own = {variable.name: variable.value or "" for variable in spec.env or () if not variable.value_from}
    return TRAINER_ENVIRONMENT | dict(os.environ) | own | private_ray()


def _supervise(assignment: Assignment, channel: Channel, folder: Path, log: Path) -> int:
    file = Path(assignment.channel, "assignment.json")
    file.write_text(assignment.model_dump_json(by_alias=True, exclude_none=True), encoding="utf-8")
    log.parent.mkdir(exist_ok=True)
    # The trainer ends when its standard input closes, so it cannot outlive us. In its own session, Ctrl-C misses it.
    with (
        subprocess.Popen(
            [sys.executable, *TRAINER_COMMAND, str(file)],
            cwd=folder,
            env=_environment(assignment.spec),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as trainer,
        ProgressView() as view,
        _stopping_on_signal(trainer, channel),
    ):
        copier = threading.Thread(target=_copy, args=(trainer.stdout, log, view), daemon=True)
        copier.start()
        while trainer.poll() is None:
            time.sleep(0.2)
            view.advance(channel.summary().progress, quietly=True)
        _kill_group(trainer)
        copier.join(timeout=10)
    return trainer.returncode


def _copy(stream: IO[bytes], log: Path, view: ProgressView) -> None:
    with log.open("ab", buffering=0) as file:
        for line in stream:
            file.write(line)
            with suppress(OSError, SystemExit):  # Our reader has gone, as after `| head`. The run need not.
                view.print(line.decode(errors="replace").rstrip("\r\n"))


def _kill_group(trainer: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(trainer.pid, signal.SIGKILL)


@contextmanager
def _stopping_on_signal(trainer: subprocess.Popen[bytes], channel: Channel) -> Iterator[None]:
    def handle(*_: object) -> None:
        if channel.stop_requested or channel.summary().progress is None:
            _kill_group(trainer)
        else:
            channel.request_stop()
            terminal.note("Stopping, with a checkpoint of the last finished step. Press Ctrl-C again to stop at once.")

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
