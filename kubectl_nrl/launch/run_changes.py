"""What a user may change as a run resumes, and the checks of that which a cluster run and a local one share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from kubectl_nrl.launch.local_paths import LocalPaths
from kubectl_nrl.manifest.loading import Manifest
from kubectl_nrl.manifest.overrides import Override
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError, either
from nrl_api.schema.markers import Changes, fields_marked
from nrl_api.spec.root import Spec

_MAX_STEPS_SHOWN = 20


@dataclass(frozen=True)
class RunChanges:
    """The flags of `resume`."""

    overrides: Sequence[Override] = ()
    new_code: bool = False
    project: Path | None = None  # The manifest's folder, if the user has named it.
    step: int | None = None  # The step to go back to.
    confirm: Callable[[str], bool] = lambda _: False  # Asks whether what lies after that step may be deleted.

    def __post_init__(self) -> None:
        if any(override.field[1] == "resume" for override in self.overrides):
            raise UserError("--set: spec.resume is for manifests; to go back, give --step, which asks first")

    def __bool__(self) -> bool:
        return bool(self.overrides) or self.new_code or self.step is not None


def require_changeable(old: Spec, new: Spec) -> None:
    """Refuses a change of the fields that make a run the experiment that it is."""
    fixed = fields_marked(Spec, Changes.NEVER)
    getters = {field.path: attrgetter(".".join(field.names)) for field in fixed}
    if changed := [path for path, value_in in getters.items() if value_in(old) != value_in(new)]:
        way_out = "launch a new run, with this one as its model.fromRun"
        raise UserError(*(f"spec.{path}: cannot change; {way_out}" for path in changed))


def require_steps_left(name: str, old: Spec, new: Spec, step: int, *, has_finished: bool) -> None:
    """Refuses to resume, at `step`, a run of our trainer that would have no step to take."""
    if new.entrypoint or new.mode == "evaluate":
        return
    training = new.training
    if step and new.warm_up_steps != old.warm_up_steps:
        raise UserError("spec.warmUp.steps: cannot change once the run has saved; launch a new run")
    if not training.epochs and training.steps + new.warm_up_steps < step:
        raise UserError(f"spec.training.steps: {name} is at step {step} already; ask for more, or go back with --step")
    if training.epochs:
        has_steps_left = training.epochs > (old.training.epochs or 0)
        more = f"training.epochs={2 * (old.training.epochs or training.epochs):g}"
    else:
        has_steps_left = training.steps + new.warm_up_steps > step
        more = f"training.steps={2 * training.steps}"
    if has_finished and not has_steps_left:
        raise UserError(
            f"{name} has finished all of its {step} steps; ask for more, as with --set {more}, or go back with --step"
        )


def confirm_rewind(name: str, spec: Spec, changes: RunChanges, saved_steps: list[int], last_step: int) -> None:
    """Raises unless the run can go back to `changes.step`, and the user agrees to what that deletes."""
    step = changes.step
    assert step is not None
    if spec.entrypoint or spec.mode not in ("train", "learn"):
        raise UserError(f"--step: only a run of our trainer that changes weights can go back, and {name} is none")
    if step not in saved_steps:
        hint = f"choose step {either(saved_steps[:_MAX_STEPS_SHOWN])}" if saved_steps else "it has none at all"
        raise UserError(f"--step: {name} has no complete checkpoint of step {step}; {hint}")
    later_steps = sorted(saved for saved in saved_steps if saved > step)
    last_step = max(last_step, *saved_steps)
    if last_step == step:
        return
    sets_buffer = any(override.field[1] == "buffer" for override in changes.overrides)
    if spec.mode == "train" and spec.buffer.kind != "memory" and not sets_buffer:
        raise UserError(f"--step: the buffer of {name} keeps the later steps; name a new one in spec.buffer")
    losses = f"the metrics, samples and any model/ of steps {step + 1} to {last_step}"
    if later_steps:
        losses += f", and the checkpoint{'s' * (len(later_steps) > 1)} of step {', '.join(map(str, later_steps))}"
    if not changes.confirm(f"Going back to step {step} deletes, for good, {losses}. Go back?"):
        raise UserError(
            f"{name} stays as it is, since going back would delete {losses}; agree with --yes, or keep them and "
            f"begin another run with launch --from {name}@{step}"
        )


def require_project(manifest: Manifest, *, is_named: bool) -> None:
    """Refuses `--new-code` where it would take nothing, or a folder that is not the run's project."""
    spec = manifest.run.spec
    local_paths = LocalPaths.of(manifest)
    if local_paths.modules or local_paths.libraries or (local_paths.uses_project and is_named):
        return
    if spec.code and spec.code.git:
        raise UserError("--new-code: the run keeps to one commit; name another with --set code.git.revision=COMMIT")
    if spec.code and spec.code.path:
        raise UserError(f"--new-code: each attempt reads the code in {spec.code.path} anew; leave the flag out")
    if spec.functions or spec.entrypoint or not local_paths.data:
        raise UserError(f"--new-code: {manifest.folder} holds none of the run's code; name its folder with --project")


def note_new_modules(old: Spec, manifest: Manifest) -> None:
    """Says so if the changed spec names a module of this machine that the run's snapshot may lack."""
    known = set(LocalPaths.of(Manifest(manifest.run.model_copy(update={"spec": old}), manifest.folder)).modules)
    for module in LocalPaths.of(manifest).modules:
        if module not in known:
            terminal.note(
                f"note: the run keeps the code that it has; if {module.name} is new or edited, add --new-code"
            )
