"""Makes, of a run that has trained, the run that evaluates its checkpoints."""

import copy
import json
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.launch import derived_runs, run_changes
from kubectl_nrl.launch.local_paths import LocalPaths
from kubectl_nrl.launch.run_changes import RunChanges
from kubectl_nrl.launch.submit import submit
from kubectl_nrl.manifest import editing
from kubectl_nrl.manifest.loading import Manifest
from kubectl_nrl.manifest.overrides import Override
from nrl_api.errors import UserError
from nrl_api.names import RESOURCE
from nrl_api.spec.root import Spec

ALL = "all"  # In place of one checkpoint.
# What describes the training or the life of the other run. The spec's own rules name more.
_TRAINING_FIELDS = (
    *("suspend", "resume", "resumeFrom", "sweep", "keepClusterSeconds", "debug", "deadlines.runSeconds"),
    *("warmUp", "buffer", "checkpoints", "evaluation", "monitors"),
    *("data.train", "data.mixture", "data.warmUp", "data.expert", "algorithm.expert"),
    *("training.steps", "training.epochs", "training.learningRate", "training.traceSteps"),
    *("rollout.maxStaleness", "rollout.weightSync.everySteps", "rollout.weightSync.delta"),
    *(
        "model.name",
        "model.revision",
        "model.tokenizer",
        "model.chatTemplate",
        "model.configOverrides",
    ),  # `fromRun` brings these.
)


def evaluate(kubectl: Kubectl, run: Object, checkpoint: str, changes: RunChanges, name: str | None = None) -> Object:
    """Creates the run that evaluates `run`, which may stand for a directory, and returns it."""
    directory = derived_runs.checkpoints_directory(run, checkpoint if checkpoint != ALL else "latest")
    source_spec = derived_runs.spec_of(run)
    spec = evaluation_spec(source_spec, directory, checkpoint, changes.overrides)
    has_snapshot = "snapshot" in spec.get("code", {})
    if changes.new_code and has_snapshot:
        del spec["code"]["snapshot"]
    spec = derived_runs.without_unrecorded_values(spec)
    evaluation = editing.validated(name or _free_name(kubectl, run), spec)
    manifest = Manifest(evaluation, (changes.project or Path()).absolute())
    if changes.new_code:
        run_changes.require_project(manifest, is_named=bool(changes.project))
    elif has_snapshot and changes.overrides:
        _require_in_snapshot(manifest, source_spec)
    (created,) = submit(kubectl, [manifest])
    return created


def evaluation_spec(source_spec: Object, directory: str, checkpoint: str, overrides: Sequence[Override]) -> Object:
    """Returns the spec that measures one checkpoint in that directory, or `ALL`, as the run itself did."""
    spec = copy.deepcopy(source_spec)
    spec["mode"] = "evaluate"
    for path in _TRAINING_FIELDS:
        _remove(spec, path)
    spec["model"]["fromRun"] = {"name": directory, "checkpoint": "latest" if checkpoint == ALL else checkpoint}
    if checkpoint == ALL:
        spec["evaluation"] = {"run": directory}
    spec = editing.edited(spec, overrides)
    eval_sets = spec.get("data", {}).get("eval")
    if not eval_sets:
        raise UserError("spec.data.eval: the run has no evaluation set; give one, as in --set data.eval[0].path=PATH")

    chosen = {override.label.partition("[")[0] for override in overrides}  # These stay, to be refused if need be.
    for rule in Spec.rules:
        if rule.inapplicable and rule.inapplicable.holds(spec):
            for path in set(rule.inapplicable.fields) - chosen:
                _remove(spec, path)
    if "rewards" not in chosen and all(isinstance(entry, dict) and "rewards" in entry for entry in eval_sets):
        spec.pop("rewards", None)
    if "auxiliaryModels" not in chosen:
        _remove_unasked_models(spec)
    return spec


def _remove(spec: Object, path: str) -> None:
    *sections, key = path.split(".")
    parent = spec
    for section in sections:
        parent = parent.get(section) or {}
    parent.pop(key, None)


def _remove_unasked_models(spec: Object) -> None:
    """Removes the auxiliary models that only the training asked. A function of the user's may ask any."""
    rewards = [reward for owner in (spec, *spec["data"]["eval"]) for reward in owner.get("rewards") or ()]
    askers = [rewards, spec.get("algorithm")]
    if any(":" in reward.get("name", "") for reward in rewards):
        return
    has_default_judge = any(reward.get("name") == "judge" and "model" not in reward for reward in rewards)
    asked = [
        model
        for model in spec.get("auxiliaryModels", ())
        if has_default_judge or json.dumps(model["name"]) in json.dumps(askers)
    ]
    if asked:
        spec["auxiliaryModels"] = asked
    else:
        _remove(spec, "auxiliaryModels")
        _remove(spec, "cluster.auxiliary")


def _require_in_snapshot(manifest: Manifest, source_spec: Object) -> None:
    """Refuses a file of this machine that the other run did not name, and so has not got."""
    for path, data in LocalPaths.of(manifest).data.items():
        if json.dumps(path) not in json.dumps(source_spec):
            raise UserError(f"{data.field}: {path} is on this machine; add --new-code, to upload it with the project")


def _free_name(kubectl: Kubectl, run: Object) -> str:
    taken = kubectl.list_names(RESOURCE)
    suffixes = ("eval" if number == 1 else f"eval-{number}" for number in count(1))
    return next(name for suffix in suffixes if (name := derived_runs.name_after(run, suffix)) not in taken)
