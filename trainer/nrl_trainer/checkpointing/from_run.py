"""Turns `spec.model.fromRun` into a model that the rest of the trainer knows how to load.

| The new run has | It becomes |
|---|---|
| The other run's `lora`, config and tokenizer | That run's model, with `resumeFrom` for the checkpoint's weights |
| Anything else | The folder `base-model`, into which the checkpoint is converted with any adapter merged |

`source.json` records the choice. So once this run has saved, the other may go on, go back or be deleted.
"""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nrl_api.errors import UserError
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.schema.validation import validate
from nrl_api.spec.training import NO_TEMPLATE
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage import checkpoints, fs
from nrl_api.storage.records import SourceRecord
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.preflight import storage
from nrl_trainer.resuming.resume_points import has_results
from nrl_trainer.resuming.trained_run import TrainedRun

log = logging.getLogger(__name__)
_FIELD = "spec.model.fromRun"
_TEMPLATE_FILE = "chat_template.jinja"


def resolve(
    job_config: TrainingJobConfig, code_snapshot: CodeSnapshot, set_message: Callable[[str], None]
) -> tuple[TrainingJobConfig, CodeSnapshot]:
    """Returns the job config with a named model, and the snapshot with the other run's chat template."""
    spec = job_config.spec
    if not spec.model.from_run:
        return job_config, code_snapshot
    directory = storage.require_usable(RunDirectory(job_config.run_directory), job_config.name, job_config.uid)
    source = _standing_choice(directory, spec) or _choose(directory, spec, set_message)

    document = spec.without_defaults() | {"model": source.model}
    if not (source.is_converted or spec.resume_from or spec.evaluation.run):
        document["resumeFrom"] = {"path": source.checkpoint} | ({"state": "weights"} if spec.learns else {})
    resolved = validate(TrainingSpec, document, lambda _: "spec.")
    if source.chat_template is not None:
        file = job_config.pod_folder / _TEMPLATE_FILE
        fs.replace(file, source.chat_template.encode())
        code_snapshot = replace(code_snapshot, copies={**code_snapshot.copies, source.model["chatTemplate"]: file})
    return job_config.model_copy(update={"spec": resolved}), code_snapshot


def release_source(directory: RunDirectory, *, has_finished: bool) -> None:
    """Lets the other run prune its checkpoint, if this run needs it no longer."""
    source = directory.source()
    if source and (has_finished or source.is_converted or directory.checkpoints.complete()):
        RunDirectory(fs.to_path(source.checkpoint).parent.parent).checkpoints.release(_holder(directory))


def _standing_choice(directory: RunDirectory, spec: TrainingSpec) -> SourceRecord | None:
    """Returns what an earlier attempt or the preflight chose, unless nothing rests on that and it is out of date."""
    source = directory.source()
    if not source:
        return None
    is_same_request = source.requested == spec.model.document()
    if directory.checkpoints.complete() or (has_results(directory) and not spec.learns):
        if not is_same_request:
            raise UserError(f"spec.model changed since {directory.path} began; change it back, or use a new directory")
        return source
    is_there = source.is_converted or checkpoints.identity_of(fs.to_path(source.checkpoint)) == source.identity
    return source if is_same_request and is_there else None


def _choose(directory: RunDirectory, spec: TrainingSpec, set_message: Callable[[str], None]) -> SourceRecord:
    own = spec.model
    assert own.from_run
    other_run = TrainedRun.at(own.from_run.name, f"{_FIELD}.name")
    other = other_run.model
    if other.trust_remote_code and not own.trust_remote_code:
        raise UserError(f"spec.model.trustRemoteCode: required, since the model of {other_run.record.name} has code")
    needs_conversion = _needs_conversion(spec, other_run)
    if needs_conversion:
        _require_convertible(directory, spec, other_run)

    release_source(directory, has_finished=True)
    directory.forget_source()
    other_run = replace(other_run, field=f"{_FIELD}.checkpoint")
    stored = other_run.hold_checkpoint(str(own.from_run.checkpoint), _holder(directory))
    log.info("Taking the model from step %d of %s, in %s", stored.step, other_run.record.name, stored.folder)
    model = {key: value for key, value in own.document().items() if key != "fromRun"}
    template_text = None
    if needs_conversion:
        from nrl_trainer.checkpointing.conversion import write_model

        set_message(f"Converting step {stored.step} of {other_run.record.name} into this run's base model")
        directory.owned.claim(directory.base_model)
        write_model(other_run, stored, directory.base_model, "float32")
        directory.owned.settle(directory.base_model)
        other_run.directory.checkpoints.release(_holder(directory))
        model["name"] = str(directory.base_model)
        if other.chat_template == NO_TEMPLATE:  # Any other template is among the converted files.
            model.setdefault("chatTemplate", NO_TEMPLATE)
    else:
        inherited = ("name", "revision", "configOverrides", "tokenizer", "chatTemplate")
        model = {key: value for key, value in other.document().items() if key in inherited} | model
        if other.chat_template_file and not own.chat_template:
            template_text = fs.read(other_run.directory.model_files / _TEMPLATE_FILE).decode()

    source = SourceRecord(
        requested=own.document(),
        model=model,
        checkpoint=str(stored.folder),
        identity=checkpoints.identity_of(stored.folder),
        is_converted=needs_conversion,
        chat_template=template_text,
    )
    directory.write_source(source)
    return source


def _needs_conversion(spec: TrainingSpec, other_run: TrainedRun) -> bool:
    """Whether the checkpoint does not fit this run's model, or its base model would go with the other run."""
    other = other_run.model
    has_other_config = spec.model.config_overrides not in (None, other.config_overrides)
    has_other_tokenizer = spec.model.tokenizer not in (None, other.tokenizer)
    own_lora, other_lora = (lora and lora.model_dump(exclude={"dropout"}) for lora in (spec.model.lora, other.lora))
    is_other_model = own_lora != other_lora or has_other_config or has_other_tokenizer
    was_reward_model = other_run.record.spec.get("algorithm", {}).get("name") == "reward-model"
    has_other_head = was_reward_model != spec.algorithm.trains_reward_model
    base_is_the_other_runs = Path(other.name) == other_run.directory.base_model
    return is_other_model or has_other_head or (base_is_the_other_runs and spec.learns)


def _require_convertible(directory: RunDirectory, spec: TrainingSpec, other_run: TrainedRun) -> None:
    way_out = f"give model.lora, model.configOverrides and model.tokenizer as {other_run.record.name} has them"
    if spec.algorithm.trains_reward_model:
        way_out = "begin a reward model from an export"
    if not fs.on_disk(directory.path):
        raise UserError(
            f"{_FIELD}: the checkpoint would become a model folder, which storage.uri cannot hold; {way_out}, or use "
            "a claim, or put the checkpoint on the hub with kubectl nrl export and name that model"
        )
    if spec.mode == "evaluate" and (spec.evaluation.run or spec.algorithm.name == "dpo"):
        raise UserError(f"{_FIELD}: this evaluation needs the model that the checkpoints began from; {way_out}")


def _holder(directory: RunDirectory) -> str:
    return hashlib.sha256(str(directory.path).encode()).hexdigest()[:16]
