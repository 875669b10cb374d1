"""Runs a manifest on this machine, doing what the operator would: one attempt after another in a run directory."""

import fcntl
import os
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from kubectl_nrl.launch.preparation import patch_spec
from kubectl_nrl.local import code_snapshot
from kubectl_nrl.local.attempts import LocalAttempt
from kubectl_nrl.local.job import LocalJob
from kubectl_nrl.manifest.loading import NAME_THE_MODEL, Manifest
from kubectl_nrl.output import terminal
from kubectl_nrl.storage.results import is_local_directory
from nrl_api.causes import Cause
from nrl_api.errors import UserError
from nrl_api.protocol import known_faults
from nrl_api.protocol.events import AttemptEnded
from nrl_api.protocol.job_config import JobConfig, Purpose
from nrl_api.schema.cel import given
from nrl_api.schema.markers import Needs, paths_marked
from nrl_api.spec.root import Spec
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory


class _StoppedError(UserError):
    """The user has stopped the run."""


def launch(
    manifests: Sequence[Manifest],
    output: Path,
    purpose: Purpose = "training",
    *,
    new_code: bool = False,
    keep_code: bool = False,
) -> None:
    """Runs one manifest in `output`, or each run of a sweep in a folder under it.

    A sweep takes all its code snapshots first, and then runs one after another. Only a stop ends it early.
    """
    specs = [manifest.run.spec for manifest in manifests]
    is_sweep = len(manifests) > 1
    if errors := [error for spec in specs for error in _local_errors(spec, purpose)]:
        raise UserError(*dict.fromkeys(errors))
    if purpose == "training" and (unused := _cluster_only_fields(specs[0])):
        terminal.note(f"note: --local makes no pods, so it does not use {', '.join(unused)}")

    manifests = [_with_source_directory(manifest, output) for manifest in manifests]
    names = [manifest.run.metadata.name for manifest in manifests]
    directories = [RunDirectory(output.absolute() / (name if is_sweep else "")) for name in names]
    failures = []
    with ExitStack() as locks:
        for name, manifest, directory in zip(names, manifests, directories, strict=True):
            locks.enter_context(_lock_folder(directory.path))
            directory.require_owner(name, None)
            directory.forget_stale_copies()
            code_snapshot.update(manifest, directory, new_code=new_code, keep_code=keep_code)
        for name, manifest, directory in zip(names, manifests, directories, strict=True):
            if is_sweep:
                terminal.say(f"==> {name}")
            try:
                while _run_attempt(manifest, directory, purpose):
                    terminal.note("Starting it again from its checkpoint")
            except UserError as error:
                if not is_sweep or isinstance(error, _StoppedError):
                    raise
                failures.append(f"{name}: {error}")
    if failures:
        raise UserError(*failures)


def _with_source_directory(manifest: Manifest, output: Path) -> Manifest:
    """Makes `model.fromRun.name` an absolute path. A run's name stands for its directory beside `output`."""
    model = manifest.run.spec.model
    if not (model and model.from_run) or "://" in model.from_run.name:
        return manifest
    name = model.from_run.name
    folders = [manifest.folder / name]
    if model.from_run.names_a_run and not is_local_directory(str(folders[0])):
        parent = output.absolute().parent
        folders = [parent / sibling for sibling in sorted(fs.names(parent)) if _name_of_run(parent / sibling) == name]
        if len(folders) != 1:
            found = f"{len(folders)} runs" if folders else "no run"
            raise UserError(f"spec.model.fromRun.name: {parent} holds {found} named {name}; give its directory's path")
    return patch_spec(manifest, {"model": {"fromRun": {"name": str(folders[0].resolve())}}})


def _name_of_run(folder: Path) -> str | None:
    with suppress(UserError, OSError):
        record = RunDirectory(folder).record()
        return record.name if record else None
    return None


def _run_attempt(manifest: Manifest, directory: RunDirectory, purpose: Purpose) -> bool:
    """Returns whether another attempt must follow. A failure that would repeat, or a stop by the user, is an error."""
    # It is in /tmp, since Ray's sockets go below it and their paths may not be long.
    with tempfile.TemporaryDirectory(prefix="nrl-", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        job_config = JobConfig(
            name=manifest.run.metadata.name,
            attempt=directory.next_attempt(),
            spec=manifest.run.spec,
            run_directory=str(directory.path),
            channel=scratch,
            door=scratch,
            local=True,
            purpose=purpose,
        )
        job = LocalJob(job_config, directory.log(job_config.attempt))
        attempt = LocalAttempt(
            number=job_config.attempt,
            channel=scratch,
            manifest_folder=str(manifest.folder),
            manifest_file=str(manifest.file) if manifest.file else None,
        )
        attempt.save(directory)
        how_it_exited = _describe_exit(job.run(manifest.folder))
        summary = job.summary()
        result = summary.ended
        inferred_result = AttemptEnded(
            outcome="Stopped" if job.interrupted else "Failed", message=f"The trainer {how_it_exited}"
        )
        final_summary = summary.model_copy(update={"ended": result or inferred_result, "tail": []})
        attempt.end(final_summary).save(directory)

    resume_hint = "; the same command resumes the run" if purpose == "training" else ""
    if not result:
        message = f"the trainer {how_it_exited}"
        if purpose == "training":
            message += f"; its log is {job.log_path}{resume_hint}"
        raise _StoppedError(message) if job.interrupted else UserError(message)
    if result.is_adjusted and not job.interrupted:
        return True
    if result.outcome == "Failed":
        problems = list(result.problems or [result.message])
        if known_fault := known_faults.by_name(result.signature):
            problems.append(known_fault.remedy)
        raise UserError(*problems)
    if result.outcome == "Stopped" and result.cause is not Cause.YIELDED:
        raise _StoppedError(f"{result.message}{resume_hint}")
    return result.cause is Cause.YIELDED


def _describe_exit(code: int) -> str:
    return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"


def _local_errors(spec: Spec, purpose: Purpose) -> list[str]:
    """Returns why the run cannot start on this machine."""
    errors = []
    packages = ("ray",) if spec.entrypoint else ("torch", "ray", "transformers")
    if not all(map(find_spec, packages)):
        command = "--local" if purpose == "training" else "rehearse"
        errors.append(f"{command} needs the trainer; install nrl again with its extra, as nrl[trainer]")
    if spec.suspend and purpose == "training":
        errors.append("spec.suspend: a local run cannot wait; remove it, and stop the run with Ctrl-C")
    variable_names = {*os.environ, *(variable.name for variable in spec.env or ())}
    for service in spec.services or ():
        if service.variable not in variable_names:
            errors.append(f"spec.services: no pod starts here; run {service.name} yourself, and set {service.variable}")
    if spec.model and spec.model.from_run and purpose == "rehearsal":
        errors.append(f"spec.model.fromRun: rehearse needs the model's own config; {NAME_THE_MODEL}")
    if spec.entrypoint and purpose == "rehearsal":
        errors.append("spec.entrypoint: only a run of our trainer can be rehearsed; try it with launch --local")
    return errors


def _cluster_only_fields(spec: Spec) -> list[str]:
    """Returns the fields that the user has set and that a local run does not use."""
    written = spec.model_dump(by_alias=True, exclude_unset=True)
    fields = [f"spec.{path}" for path in paths_marked(Spec, Needs.CLUSTER) if given(path).holds(written)]
    sources = [f"the source of {variable.name}" for variable in spec.env or () if variable.value_from]
    return fields + sources


@contextmanager
def _lock_folder(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other launches out of it."""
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
