"""Runs a manifest on this machine: does what the operator would."""

import fcntl
import os
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from kubectl_nrl.local import code_snapshot
from kubectl_nrl.local.attempts import LocalAttempt
from kubectl_nrl.local.job import LocalJob
from kubectl_nrl.manifest.loading import Manifest
from kubectl_nrl.output import terminal
from nrl_api.causes import Cause
from nrl_api.errors import UserError
from nrl_api.protocol import known_faults
from nrl_api.protocol.events import AttemptEnded
from nrl_api.protocol.job_config import JobConfig, Purpose
from nrl_api.schema.cel import given
from nrl_api.schema.markers import Needs, paths_marked
from nrl_api.spec.root import Spec
from nrl_api.storage.run_directory import RunDirectory


class _Stopped(UserError):
    """By the user."""


def launch(
    manifests: Sequence[Manifest], output: Path, purpose: Purpose = "training", *, new_code: bool = False
) -> None:
    """The runs of a sweep are all frozen first, and then take turns. Only a stop ends the sweep early."""
    specs = [manifest.run.spec for manifest in manifests]
    sweep = len(manifests) > 1
    if obstacles := [each for spec in specs for each in _local_obstacles(spec, purpose)]:
        raise UserError(*dict.fromkeys(obstacles))
    if purpose == "training" and (unused := _cluster_only(specs[0])):
        terminal.note(f"note: --local makes no pods, so it does not use {', '.join(unused)}")

    names = [manifest.run.metadata.name for manifest in manifests]
    failures = []
    directories = [RunDirectory(output.absolute() / (name if sweep else "")) for name in names]
    with ExitStack() as locks:
        for name, manifest, directory in zip(names, manifests, directories, strict=True):
            locks.enter_context(_exclusive(directory.path))
            directory.require_owner(name, None)
            directory.forget_stale_copies()
            code_snapshot.update(manifest, directory, anew=new_code)
        for name, manifest, directory in zip(names, manifests, directories, strict=True):
            if sweep:
                terminal.say(f"==> {name}")
            try:
                while _attempt(manifest, directory, purpose) is Cause.YIELDED:
                    terminal.note("Starting it again from its checkpoint")
            except UserError as error:
                if not sweep or isinstance(error, _Stopped):
                    raise
                failures.append(f"{name}: {error}")
    if failures:
        raise UserError(*failures)


def _attempt(manifest: Manifest, directory: RunDirectory, purpose: Purpose) -> Cause | None:
    # In /tmp, since Ray's sockets go below it and their paths may not be long.
    with tempfile.TemporaryDirectory(prefix="nrl-", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        assignment = JobConfig(
            name=manifest.run.metadata.name,
            attempt=directory.next_attempt(),
            spec=manifest.run.spec,
            run_directory=str(directory.path),
            channel=scratch,
            door=scratch,
            local=True,
            purpose=purpose,
        )
        job = LocalJob(assignment, directory.log(assignment.attempt))
        (note := LocalAttempt(number=assignment.attempt, channel=scratch)).save(directory)
        code = job.run(manifest.folder)
        summary = job.summary()
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        silent = AttemptEnded(outcome="Stopped" if job.interrupted else "Failed", message=f"The trainer {how}")
        ended = summary.ended
        note.end(summary.model_copy(update={"ended": ended or silent, "tail": []})).save(directory)
    again = "; the same command resumes the run" if purpose == "training" else ""
    if not ended:
        kind = _Stopped if job.interrupted else UserError
        raise kind(f"the trainer {how}" + (f"; its log is {job.log}{again}" if again else ""))
    if ended.outcome == "Failed":
        signature = known_faults.by_name(ended.signature)
        raise UserError(*(ended.problems or [ended.message]), *([signature.remedy] if signature else []))
    if ended.outcome == "Stopped" and ended.cause is not Cause.YIELDED:
        raise _Stopped(f"{ended.message}{again}")
    return ended.cause


def _local_obstacles(spec: Spec, purpose: Purpose) -> list[str]:
    found = []
    if not all(map(find_spec, ("ray",) if spec.entrypoint else ("torch", "ray", "transformers"))):
        asked = "--local" if purpose == "training" else "rehearse"
        found.append(f"{asked} needs the trainer; install nrl again with its extra, as nrl[trainer]")
    if spec.suspend and purpose == "training":
        found.append("spec.suspend: a local run cannot wait; remove it, and stop the run with Ctrl-C")
    for service in spec.services or ():
        if service.variable not in {*os.environ, *(variable.name for variable in spec.env or ())}:
            found.append(f"spec.services: no pod starts here; run {service.name} yourself, and set {service.variable}")
    if spec.entrypoint and purpose == "rehearsal":
        found.append("spec.entrypoint: only a run of our trainer can be rehearsed; try it with launch --local")
    return found


def _cluster_only(spec: Spec) -> list[str]:
    """Returns what the manifest sets that only pods would use."""
    written = spec.model_dump(by_alias=True, exclude_unset=True)
    fields = [f"spec.{path}" for path in paths_marked(Spec, Needs.CLUSTER) if given(path).holds(written)]
    sources = [f"the source of {variable.name}" for variable in spec.env or () if variable.value_from]
    return fields + sources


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
