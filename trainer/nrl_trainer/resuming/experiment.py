"""What makes two attempts the same experiment. An attempt refuses to go on from another experiment's results."""

import copy

from nrl_api.errors import UserError
from nrl_api.redaction.secret_names import without_secrets
from nrl_api.schema.base import Json
from nrl_api.schema.cel import leaves
from nrl_api.spec.data import Source
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.resuming.resume_points import ResumePoint, has_results

# The keys of an identity are stored in checkpoints, and errors quote them.
MODEL_KEY = "spec.model"
_MODEL_FILES_KEY = "the files of spec.model"
_ALGORITHM_KEY = "spec.algorithm.name"
_LORA_KEY = "spec.model.lora"
_OVERRIDES_KEY = "spec.model.configOverrides"
_CHAT_TEMPLATE_KEY = "the file of spec.model.chatTemplate"
_ROWS_KEY = "the rows of spec.data"
FINGERPRINT_DESCRIPTIONS = {
    "fingerprints.chatTemplate": _CHAT_TEMPLATE_KEY,
    "fingerprints.model": _MODEL_FILES_KEY,
    "fingerprints.data": _ROWS_KEY,
    "fingerprints.evalData": "the rows of spec.data.eval",
    "fingerprints.code": "the code of a reward or a workflow",
}
_SOURCES = (MODEL_KEY, "spec.resumeFrom", "spec.data", "fingerprints.model", "fingerprints.chatTemplate")
_FIXED_BY_MODE = {
    "generate": (*_SOURCES, "fingerprints.data"),
    "evaluate": (
        *_SOURCES,
        "fingerprints.evalData",
        "fingerprints.code",
        "spec.evaluation.run",
        "spec.algorithm",
        "spec.rewards",
        "spec.auxiliaryModels",
        "spec.workflow",
        "spec.environment",
        "spec.training.seed",
        "spec.rollout.temperature",
        "spec.rollout.topP",
        "spec.rollout.topK",
        "spec.rollout.maxNewTokens",
        "spec.rollout.stop",
        "spec.rollout.quantization",
    ),
}
_ADVICE = "change it back to resume, or use a new run directory"
_ADVICE_FOR_ROWS = (
    "change it back to resume (for a hub data set, set its revision to the old commit), or use a new run directory"
)


def identity(
    spec: TrainingSpec, model_files: str, rows: str, buffer: str | None, chat_template: str | None = None
) -> Json:
    """Returns what a checkpoint stores of its experiment, given the digests of what the spec refers to.

    The data counts by its rows, and not by its path or revision. What is only measured does not count.
    """
    data = {key: value for key, value in leaves(spec.data.document()).items() if key != "eval"}
    data["mixture"] = [_source_identity(source) for source in spec.data.mixture or ()]
    lora = spec.model.lora
    adapter = lora and {key: value for key, value in lora.document().items() if key != "dropout"}
    optional = {"the buffer that it learns from": buffer, _CHAT_TEMPLATE_KEY: chat_template}
    return {
        MODEL_KEY: spec.model.model_dump(by_alias=True, exclude_none=True, exclude={"lora", "config_overrides"}),
        _MODEL_FILES_KEY: model_files,
        _LORA_KEY: adapter,
        _OVERRIDES_KEY: leaves(spec.model.config_overrides or {}),
        _ALGORITHM_KEY: spec.algorithm.name,
        "spec.algorithm.critic.model": spec.algorithm.critic.model,
        "spec.warmUp.steps": spec.warm_up and spec.warm_up.steps,
        "spec.data": {key: value for key, value in data.items() if not key.endswith((".path", ".revision"))},
        _ROWS_KEY: rows,
    } | {key: digest for key, digest in optional.items() if digest}


def require_same_experiment(resume_point: ResumePoint, current: Json, total_steps: int | None) -> None:
    """Refuses a checkpoint whose identity differs from the `current` one, or which is past the run's last step."""
    stored: Json = {_OVERRIDES_KEY: {}} | resume_point.stored.manifest.identity  # An older checkpoint had none.
    weight_keys = (_MODEL_FILES_KEY, _LORA_KEY, _OVERRIDES_KEY)
    was_reward_model = stored.get(_ALGORITHM_KEY) == "reward-model"
    if resume_point.foreign and was_reward_model != (current.get(_ALGORITHM_KEY) == "reward-model"):
        raise UserError(
            f"spec.resumeFrom: {resume_point.stored.folder} has another head than this run's model, since just one of "
            "them is a reward model; use spec.model.fromRun, or name that run's export as spec.model.name"
        )
    if resume_point.weights_only:
        keys = list(weight_keys)
    else:  # Another run may have named the same model otherwise.
        keys = [key for key in current if not (resume_point.foreign and key == MODEL_KEY)]
    if changed := [key for key in keys if key in stored and stored[key] != current[key]]:
        if not resume_point.foreign:
            advice = _ADVICE_FOR_ROWS if changed == [_ROWS_KEY] else _ADVICE
        elif set(weight_keys) & set(changed):
            advice = "name the same model"
        else:
            advice = "set spec.resumeFrom.state: weights"
        raise UserError(f"{' and '.join(changed)} changed since {resume_point.stored.folder} was trained; {advice}")
    if total_steps is not None:
        require_steps(total_steps, resume_point.step)


def require_same_work(directory: RunDirectory, spec: TrainingSpec, fingerprints: dict[str, str]) -> None:
    """Refuses to add to results that came from other settings, in the modes that have no checkpoint to say so."""
    record = directory.record()
    if not record or (spec.learns and record.spec.get("mode") == spec.mode):
        return
    recorded = leaves({"spec": _without_revisions(record.spec), "fingerprints": record.fingerprints})
    current = leaves({"spec": _without_revisions(without_secrets(spec.document())), "fingerprints": fingerprints})
    differing = [key for key in recorded | current if recorded.get(key) != current.get(key)]
    changed = [
        FINGERPRINT_DESCRIPTIONS.get(fixed, fixed)
        for fixed in ("spec.mode", *_FIXED_BY_MODE.get(spec.mode, ()))
        if any(f"{key}.".startswith(f"{fixed}.") for key in differing)
    ]
    if changed and has_results(directory):
        raise UserError(f"{' and '.join(changed)} changed since the results in {directory.path} were made; {_ADVICE}")


def require_steps(total_steps: int, finished_steps: int) -> None:
    if total_steps < finished_steps:
        raise UserError(f"spec.training.steps: the run is at step {finished_steps} already; ask for at least that many")


def _source_identity(source: Source) -> Json:
    # Stored checkpoints have no key for a prompt template unless the source has one.
    unset = set() if source.prompt_template else {"prompt_template"}
    in_fingerprint = {"path", "revision", "rows", "first_row"}
    return source.model_dump(exclude={*in_fingerprint, "rewards", "workflow", "environment", "teacher", *unset})


def _without_revisions(spec: Json) -> Json:
    """Returns a spec's document without its data sets' revisions. The rows' fingerprints say whether those matter."""
    spec = copy.deepcopy(spec)
    data = spec.get("data", {})
    single_sources = [data[field] for field in ("train", "warmUp", "expert") if field in data]
    for source in [*single_sources, *data.get("mixture", ()), *data.get("eval", ())]:
        source.pop("revision", None)
    return spec
