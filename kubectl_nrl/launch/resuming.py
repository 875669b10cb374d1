"""Changes a run on the cluster and lets it go on, by the edit of its spec that a user could also make by hand.

check the changes -> ask before going back -> upload new code -> [stop, if it runs] -> replace the spec
"""

import json
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError, Object, storage_of
from kubectl_nrl.launch import run_changes
from kubectl_nrl.launch.run_changes import RunChanges
from kubectl_nrl.launch.snapshot import create_archive
from kubectl_nrl.manifest import differences, editing
from kubectl_nrl.manifest.loading import Manifest
from kubectl_nrl.output import terminal
from kubectl_nrl.storage import checkpoints
from kubectl_nrl.storage.client import StorageClient
from nrl_api.errors import UserError
from nrl_api.names import ENDED_PHASES, HAND_OVER_ANNOTATION, INACTIVE_PHASES, PRUNED_ANNOTATION, RESOURCE
from nrl_api.spec.code import archive_path
from nrl_api.spec.root import Spec
from nrl_api.status import MAX_CHECKPOINTS, Phase, Status
from nrl_operator.policy import gitops

_NO_CHANGES = RunChanges()


@dataclass(frozen=True)
class Resumed:
    """A run as `resume` has left it."""

    run: Object
    changes: list[str]  # A line for each field that differs now.
    was_active: bool  # Whether it was neither stopped nor ended.


def resume(kubectl: Kubectl, name: str, changes: RunChanges = _NO_CHANGES) -> Resumed:
    """Resumes a stopped, failed or finished run. One that is active and is changed saves, and starts anew."""
    run = kubectl.get_run(name)
    status = Status.model_validate(run.get("status", {}))
    is_suspended = bool(run["spec"].get("suspend"))
    is_active = not is_suspended and status.phase not in INACTIVE_PHASES
    if is_active and not changes:
        return Resumed(run, [], was_active=True)
    if PRUNED_ANNOTATION in run["metadata"].get("annotations", {}):
        raise UserError(f"the directory of {name} was pruned, so there is nothing to go on from; launch a new run")

    spec = editing.edited(run["spec"], changes.overrides)
    spec["suspend"] = False
    if changes or status.phase in ENDED_PHASES:
        manifest = _checked_manifest(run, status, spec, changes)
        if changes.step is not None:
            _confirm_rewind(kubectl, run, status, manifest.run.spec, changes)
        if changes.new_code:
            spec["code"] = spec.get("code", {}) | {"snapshot": _upload_code(kubectl, run, manifest)}
    spec = _with_request(spec, status, changes, is_suspended=is_suspended)
    if tool := gitops.applied_by(run["metadata"]):
        terminal.note(f"warning: {tool} applies {name}, and may undo this; make the change in its manifest too")

    lines = differences.describe(run["spec"], spec, ignored=("resume",)) if changes else []
    if changes.new_code and spec["code"] == run["spec"].get("code"):
        terminal.note("note: the code is the same as before")
    resumed = _restart_with(kubectl, run, spec) if is_active else _replace_spec(kubectl, run, spec)
    return Resumed(resumed, lines, was_active=is_active)


def _checked_manifest(run: Object, status: Status, spec: Object, changes: RunChanges) -> Manifest:
    """Returns the changed run, with the storage that it has in effect, unless it could not go on."""
    name = run["metadata"]["name"]
    storage = {"storage": storage_of(run) or None}
    manifest = Manifest(editing.validated(name, storage | spec), (changes.project or Path()).absolute())
    new = manifest.run.spec
    try:
        old = editing.validated(name, storage | run["spec"]).spec
    except UserError:  # The API server has taken it, and the changes have mended it.
        old = new
    run_changes.require_changeable(old, new)

    has_finished = status.phase is Phase.SUCCEEDED and changes.step is None
    newest_step = status.checkpoints[0].step if status.checkpoints else 0
    if has_finished and status.progress:
        newest_step = status.progress.step
    step = newest_step if changes.step is None else changes.step
    run_changes.require_steps_left(name, old, new, step, has_finished=has_finished)
    limit = new.deadlines.run_seconds
    if limit and status.usage and status.usage.active_seconds >= limit:
        used = status.usage.active_seconds
        raise UserError(f"spec.deadlines.runSeconds: {name} has used {used} s of its {limit}; raise it with --set")
    if errors := [error for error in new.cluster_errors() if error not in old.cluster_errors()]:
        raise UserError(*errors)
    if changes.new_code:
        run_changes.require_project(manifest, is_named=bool(changes.project))
    elif new.functions != old.functions:
        run_changes.note_new_modules(old, manifest)
    return manifest


def _confirm_rewind(kubectl: Kubectl, run: Object, status: Status, spec: Spec, changes: RunChanges) -> None:
    name = run["metadata"]["name"]
    if status.phase not in INACTIVE_PHASES:
        raise UserError(f"--step: {name} is {status.phase or 'Pending'}, and may still save; stop it first")
    saved_steps = [checkpoint.step for checkpoint in status.checkpoints]
    if len(saved_steps) == MAX_CHECKPOINTS:  # The status lists only the newest.
        with StorageClient(kubectl) as storage:
            saved_steps = [entry.step for entry in checkpoints.list_entries(storage, run) if not entry.damage]
    run_changes.confirm_rewind(name, spec, changes, saved_steps, status.progress.step if status.progress else 0)


def _upload_code(kubectl: Kubectl, run: Object, manifest: Manifest) -> str:
    """Uploads a new snapshot, and returns its digest."""
    storage = manifest.run.spec.storage
    if not storage:
        raise UserError(*manifest.run.spec.cluster_errors())
    with tempfile.TemporaryDirectory(prefix="nrl-") as scratch, StorageClient(kubectl) as client:
        archive = create_archive(manifest, Path(scratch, "code.tar.gz"))
        assert archive, "the folder holds the run's code"
        client.upload(run, archive.file, archive.digest, archive_path(storage.root, archive.digest))
    return archive.digest


def _with_request(spec: Object, status: Status, changes: RunChanges, *, is_suspended: bool) -> Object:
    """Returns the spec with a new `resume`, if clearing `suspend` would not be enough. An old rewind is withdrawn."""
    old_request = spec.get("resume", {})
    request = {key: value for key, value in old_request.items() if key != "rewind"}
    last_attempt = status.attempts[-1] if status.attempts else None
    if request != old_request and changes.step is None and last_attempt and not last_attempt.training_at:
        step = old_request["rewind"]["step"]
        terminal.note(f"note: this goes on from the newest checkpoint; to go back to step {step}, give --step again")

    is_held = status.phase is Phase.SUSPENDED and not is_suspended  # Its last resume failed.
    is_stopped_by_sweep = bool(status.sweep and status.sweep.stopped)
    if status.phase in ENDED_PHASES or is_held or is_stopped_by_sweep or changes.step is not None:
        request["count"] = old_request.get("count", 0) + 1
    if changes.step is not None:
        # An attempt's number never comes again, whereas a manifest that is applied may reset the count.
        request["rewind"] = {"step": changes.step, "count": last_attempt.number + 1 if last_attempt else 1}
    return {key: value for key, value in spec.items() if key != "resume"} | ({"resume": request} if request else {})


def _restart_with(kubectl: Kubectl, run: Object, spec: Object) -> Object:
    """Changes an active run. The API server takes that only of a suspended one, so it is that for a moment."""
    suspended = _replace_spec(kubectl, run, run["spec"] | {"suspend": True})
    try:
        return _replace_spec(kubectl, suspended, spec)
    except BaseException:
        with suppress(UserError):
            _replace_spec(kubectl, suspended, run["spec"])
        raise


def _replace_spec(kubectl: Kubectl, run: Object, spec: Object) -> Object:
    """Writes the spec, on condition that nobody has edited or replaced the run since it was read."""
    metadata = run["metadata"]
    operations: list[Object] = [
        {"op": "test", "path": "/metadata/uid", "value": metadata["uid"]},
        {"op": "test", "path": "/metadata/generation", "value": metadata["generation"]},
        {"op": "replace", "path": "/spec", "value": spec},
    ]
    if HAND_OVER_ANNOTATION in metadata.get("annotations", {}):  # A `launch --replace` was cut short.
        operations.append({"op": "remove", "path": f"/metadata/annotations/{HAND_OVER_ANNOTATION.replace('/', '~1')}"})
    with tempfile.NamedTemporaryFile("w", prefix="nrl-", suffix=".json") as patch:  # A spec may hold secrets.
        json.dump(operations, patch)
        patch.flush()
        try:
            return kubectl.json("patch", RESOURCE, metadata["name"], "--type=json", f"--patch-file={patch.name}")
        except KubectlError:
            current = kubectl.get_run(metadata["name"])["metadata"]
            if (current["uid"], current["generation"]) != (metadata["uid"], metadata["generation"]):
                raise UserError(f"{metadata['name']} was edited meanwhile, so nothing was changed; try again") from None
            raise
