"""Turns `launch --from RUN[@STEP]` into `spec.resumeFrom.path`, and says how the two runs differ."""

import re
from collections.abc import Collection
from pathlib import Path

from kubectl_nrl.cluster.kubectl import Kubectl, Object, storage_of
from kubectl_nrl.manifest import differences
from kubectl_nrl.storage import checkpoints as shelf
from nrl_api.errors import UserError, one_line
from nrl_api.spec.recovery import Checkpoints, Storage
from nrl_api.status import MAX_CHECKPOINTS, Phase, Status
from nrl_api.storage import checkpoints
from nrl_api.storage.run_directory import RunDirectory


def on_this_machine(source: str) -> str:
    """RUN is a run directory. The trainer says what is wrong with it."""
    folder, step = _split(source)
    if step == "best":
        directory = RunDirectory(Path(folder).absolute())
        record = directory.record()
        if not record or not (best := checkpoints.best(directory.checkpoints.complete(), shelf.best_rule(record.spec))):
            raise UserError(f"--from: {folder} has no best checkpoint")
        return str(best.folder)
    return str(Path(folder).absolute()) + (f"/checkpoints/step-{step}" if step else "")


def on_cluster(kubectl: Kubectl, source: str, storage: Storage | None, replaced: Collection[str] = ()) -> str:
    """Without a step it is the run directory, so that a checkpoint which is saved meanwhile counts.

    The runs that are to be `replaced` will be stopped first.
    """
    name, step = _split(source)
    run = kubectl.get_run(name)
    status = Status.model_validate(run.get("status", {}))
    theirs = storage_of(run)
    if "entrypoint" in run["spec"]:
        raise UserError(f"--from: {name} runs an entrypoint, and only our trainer's checkpoints can be resumed")
    origin = run["spec"].get("resumeFrom", {})
    if origin.get("state") == "full" and not status.checkpoints and not step:
        return str(origin["path"])  # It failed before it had saved what it began with.
    if not status.run_directory or not (status.checkpoints or (status.phase == "Running" and not step)):
        raise UserError(f"--from: {name} has no checkpoint")
    if storage and (claim := theirs.get("claimName")) not in (None, storage.claim_name):
        raise UserError(f"--from: the checkpoints of {name} are on the claim {claim}; use the same storage")
    if not step:
        return status.run_directory
    will_save = name in replaced and status.phase not in (Phase.SUCCEEDED, Phase.FAILED, Phase.SUSPENDED)
    rules = Checkpoints.model_validate(run["spec"].get("checkpoints", {}))
    for place, each in enumerate(status.checkpoints, 1):
        if step == str(each.step) or (step == "best" and each.best):
            if will_save and place >= rules.keep and not (each.best and rules.keep_best):
                raise UserError(
                    f"--from: {name} saves as it is replaced, and would then remove step {each.step}, since it keeps "
                    f"{rules.keep}; launch under another --name, and stop {name} once that has begun"
                )
            return each.path
    if step == "best":
        raise UserError(f"--from: {name} reports no best checkpoint; choose a step from kubectl nrl checkpoints {name}")
    if len(status.checkpoints) == MAX_CHECKPOINTS:  # The status lists only the newest.
        return f"{status.run_directory}/checkpoints/step-{step}"
    steps = ", ".join(str(each.step) for each in status.checkpoints)
    raise UserError(f"--from: {name} has no checkpoint of step {step}; it has {steps}")


def name_in(source: str) -> str:
    return _split(source)[0]


def describe_changes(source_run: Object, run: Object) -> str:
    """A line for each field that differs. The frozen code and data count as one."""
    lines = []
    for path, values in differences.between([source_run["spec"], run["spec"]]).items():
        before, after = ("unset" if value is None else one_line(value, 80) for value in values)
        if path == "code.snapshot":
            lines.append("  the project's code or local data")
        elif not path.startswith("resumeFrom"):
            lines.append(f"  {path}: {before} -> {after}")
    name = source_run["metadata"]["name"]
    return "\n".join([f"Changed from {name}:", *lines]) if lines else f"The spec is the same as that of {name}"


def _split(source: str) -> tuple[str, str | None]:
    if found := re.fullmatch(r"(.+)@(?:0*(\d{1,9})|(best))", source):
        return found[1], found[2] or found[3]
    if "@" in source.rpartition("/")[2] and not Path(source).is_dir():
        raise UserError(one_line(f"--from {source}: write it as RUN, RUN@200 or RUN@best"))
    return source, None
