"""Turns `launch --from RUN[@STEP]` into `spec.resumeFrom.path`, and says how the two runs differ."""

import re
from collections.abc import Collection
from pathlib import Path

from kubectl_nrl.cluster.kubectl import Kubectl, Object, storage_of
from kubectl_nrl.manifest import differences
from kubectl_nrl.storage.results import find_run, is_on_this_machine
from nrl_api.errors import UserError, one_line
from nrl_api.names import RESOURCE
from nrl_api.spec.recovery import Best, Checkpoints, Storage
from nrl_api.status import MAX_CHECKPOINTS, Phase, Status
from nrl_api.storage import checkpoints
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.transfer.queries import RUN_DIRECTORY_NAME


def on_this_machine(source: str) -> str:
    """Returns the path for a source whose RUN is a run directory. The trainer says what is wrong with it, if any."""
    folder, step = _parse_source(source)
    path = Path(folder).absolute()
    if step == "best":
        directory = RunDirectory(path)
        record = directory.record()
        best = checkpoints.best(directory.checkpoints.complete(), Best.of_spec(record.spec)) if record else None
        if not best:
            raise UserError(f"--from: {folder} has no best checkpoint")
        return str(best.folder)
    return f"{path}/checkpoints/step-{step}" if step else str(path)


def find_source(kubectl: Kubectl, source: str, storage: Storage | None) -> Object:
    """Returns the RLRun that `--from` names, or what stands for a run directory in the new run's storage."""
    name = run_name(source)
    is_directory_name = storage and "/" not in name and RUN_DIRECTORY_NAME.fullmatch(name)
    if storage and is_directory_name and not kubectl.json("get", "--ignore-not-found", RESOURCE, name):
        name = f"{storage.root}/runs/{name}"
    if "/" not in name:
        return kubectl.get_run(name)
    claim = storage.claim_name if storage and "://" not in name else None
    secret = storage.secret_name if storage and "://" in name else None
    run = find_run(kubectl, name, claim=claim, secret=secret)
    if is_on_this_machine(run):
        raise UserError(f"--from: {name} is on this machine, and launch uploads no weights; use --local")
    return run


def on_cluster(run: Object, source: str, storage: Storage | None, replaced: Collection[str] = ()) -> str:
    """Returns the path for a source on the cluster, whose `run` is given.

    The runs that are to be `replaced` will be stopped first. Without a step the path is the run directory, so that a
    checkpoint which is saved meanwhile counts.
    """
    name, step = _parse_source(source)
    status = Status.model_validate(run.get("status", {}))
    if "entrypoint" in run["spec"]:
        raise UserError(f"--from: {name} runs an entrypoint, and only our trainer's checkpoints can be resumed")
    resumed_from = run["spec"].get("resumeFrom", {})
    if resumed_from.get("state") == "full" and not status.checkpoints and not step:
        return str(resumed_from["path"])  # It failed before it had saved what it began with.
    may_still_save = status.phase == "Running" and not step
    if not status.run_directory or not (status.checkpoints or may_still_save):
        raise UserError(f"--from: {name} has no checkpoint")
    source_claim = storage_of(run).get("claimName")
    if storage and source_claim not in (None, storage.claim_name):
        raise UserError(f"--from: the checkpoints of {name} are on the claim {source_claim}; use the same storage")
    if not step:
        return status.run_directory
    will_save = name in replaced and status.phase not in (Phase.SUCCEEDED, Phase.FAILED, Phase.SUSPENDED)
    retention = Checkpoints.model_validate(run["spec"].get("checkpoints", {}))
    for position, checkpoint in enumerate(status.checkpoints, 1):  # The newest is first.
        if step == str(checkpoint.step) or (step == "best" and checkpoint.best):
            outlasts_a_save = position < retention.keep or (checkpoint.best and retention.keep_best)
            if will_save and not outlasts_a_save:
                raise UserError(
                    f"--from: {name} saves as it is replaced, and would then remove step {checkpoint.step}, since it "
                    f"keeps {retention.keep}; launch under another --name, and stop {name} once that has begun"
                )
            return checkpoint.path
    if step == "best":
        raise UserError(f"--from: {name} reports no best checkpoint; choose a step from kubectl nrl checkpoints {name}")
    if len(status.checkpoints) == MAX_CHECKPOINTS:  # The status lists only the newest.
        return f"{status.run_directory}/checkpoints/step-{step}"
    steps = ", ".join(str(checkpoint.step) for checkpoint in status.checkpoints)
    raise UserError(f"--from: {name} has no checkpoint of step {step}; it has {steps}")


def run_name(source: str) -> str:
    """Returns the RUN of `RUN[@STEP]`."""
    name, _ = _parse_source(source)
    return name


def describe_changes(source_run: Object, run: Object) -> str:
    """Returns a line for each field that differs. The snapshot of the code and data counts as one."""
    changes = differences.describe(source_run["spec"], run["spec"], ignored=("resumeFrom", "resume"))
    lines = [f"  {change}" for change in changes]
    name = source_run["metadata"]["name"]
    if not lines:
        return f"The spec is the same as that of {name}"
    return "\n".join([f"Changed from {name}:", *lines])


def _parse_source(source: str) -> tuple[str, str | None]:
    """Splits `RUN[@STEP]`. The step is a number, `best` or None."""
    if match := re.fullmatch(r"(.+)@(?:0*(\d{1,9})|(best))", source):
        return match[1], match[2] or match[3]
    if "@" in source.rpartition("/")[2] and not Path(source).is_dir():
        raise UserError(one_line(f"--from {source}: write it as RUN, RUN@200 or RUN@best"))
    return source, None
