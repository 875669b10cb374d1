"""What the runs that evaluate, serve or export another run's checkpoints take from that run."""

import copy

from kubectl_nrl.cluster.kubectl import Object, storage_of
from kubectl_nrl.manifest import editing
from kubectl_nrl.output import terminal
from kubectl_nrl.storage import checkpoints
from kubectl_nrl.storage.client import run_directory
from nrl_api.errors import UserError, either
from nrl_api.names import PRUNED_ANNOTATION
from nrl_api.redaction.secret_names import HIDDEN
from nrl_api.schema.openapi import dotted
from nrl_api.schema.string_types import RUN_NAME_LENGTH
from nrl_api.status import MAX_CHECKPOINTS


def checkpoints_directory(run: Object, checkpoint: str) -> str:
    """Returns the run's directory, unless its status shows that the checkpoint is not there."""
    name = run["metadata"]["name"]
    if "entrypoint" in run["spec"]:
        raise UserError(f"{name} runs a program of its own, and nrl reads only our trainer's checkpoints")
    checkpoints.require_weights(run)
    if PRUNED_ANNOTATION in run["metadata"].get("annotations", {}):
        raise UserError(f"the directory of {name} was pruned, with all of its checkpoints")
    directory = run_directory(run)
    listed = run["status"].get("checkpoints")
    if not listed:
        raise UserError(f"{name} has no checkpoint yet")
    steps = [entry["step"] for entry in listed]
    if checkpoint == "best" and not any(entry.get("best") for entry in listed):
        raise UserError(f"--checkpoint: {name} has no best checkpoint; choose latest, or step {either(steps)}")
    if checkpoint.isdecimal() and int(checkpoint) not in steps and len(steps) < MAX_CHECKPOINTS:
        raise UserError(f"--checkpoint: {name} has no checkpoint of step {checkpoint}; choose step {either(steps)}")
    return directory


def spec_of(run: Object) -> Object:
    """Returns a copy of the run's spec that names its storage, which its profile may have given it."""
    spec: Object = copy.deepcopy(run["spec"])
    return spec | ({"storage": storage} if (storage := storage_of(run)) else {})


def name_after(run: Object, suffix: str) -> str:
    prefix = run["metadata"]["name"][: RUN_NAME_LENGTH - len(suffix) - 1]
    return f"{prefix.rstrip('-')}-{suffix}"


def without_unrecorded_values(spec: Object) -> Object:
    """Drops the variables whose values a run directory does not keep. Any other such value is an error."""
    variables = spec.get("env", [])
    if dropped := [variable["name"] for variable in variables if variable.get("value") == HIDDEN]:
        terminal.note(f"note: a run directory keeps no values of variables, so this goes without {', '.join(dropped)}")
        spec = spec | {"env": [variable for variable in variables if variable["name"] not in dropped]}
    if fields := list(editing.unrecorded_fields(spec)):
        problem = "a run directory does not keep this value; give it with --set"
        raise UserError(*(f"spec.{dotted(field)}: {problem}" for field in fields))
    return spec
