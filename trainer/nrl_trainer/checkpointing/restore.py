"""Loads a checkpoint into the train workers, and passes over those that turn out to be damaged."""

import logging
from dataclasses import replace

from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage.checkpoints import CheckpointDamaged, StoredCheckpoint
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.actors.train_group import TrainGroup
from nrl_trainer.backends.protocol import CheckpointContents
from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.metrics.reporter import Reporter
from nrl_trainer.preflight.run_inputs import RunInputs
from nrl_trainer.resuming import experiment, resume_points
from nrl_trainer.resuming.resume_points import ResumePoint

log = logging.getLogger(__name__)


def restore_newest_intact(
    directory: RunDirectory, inputs: RunInputs, train_group: TrainGroup, reporter: Reporter
) -> tuple[ResumePoint | None, TrainState]:
    """Returns the checkpoint that the train workers now hold, if any, and the state that goes with it."""
    initial_state = TrainState(critic_updates=0 if inputs.spec.algorithm.has_critic else None)
    for resume_point in resume_points.candidates(directory, inputs.spec):
        if damaged_files := train_group.damaged_files(resume_point.stored):
            resume_points.reject_damaged(resume_point, damaged_files[0])
            continue
        try:
            state = _restore(resume_point, initial_state, inputs, train_group, reporter)
        except CheckpointDamaged as damage:
            # Most of a checkpoint is checked while it is loaded, so the workers now hold a part of it.
            resume_points.reject_damaged(resume_point, damage.file_name)
            train_group.reset()
            continue
        if resume_points.pending_rewind(directory, inputs.spec):  # Only now is the checkpoint known to be intact.
            log.info("Going back to step %d, and deleting the checkpoints and metrics after it", state.step)
            directory.discard_after(state.step)
        return resume_point, state
    return None, initial_state


def load_for_evaluation(spec: TrainingSpec, train_group: TrainGroup, stored: StoredCheckpoint) -> str | None:
    """Loads a checkpoint's weights, or returns the name of a damaged file. The next load overwrites what that left."""
    if damaged_files := train_group.damaged_files(stored):
        return damaged_files[0]
    try:
        _load_weights(spec, train_group, stored)
    except CheckpointDamaged as damage:
        return damage.file_name
    return None


def _load_weights(spec: TrainingSpec, train_group: TrainGroup, stored: StoredCheckpoint) -> None:
    """Loads the policy's weights, and those of the reference that they were trained against."""
    needs_reference = spec.algorithm.has_reference and stored.manifest.reference == "stored"
    train_group.load(stored.folder, CheckpointContents(reference=needs_reference))


def _restore(
    resume_point: ResumePoint, initial_state: TrainState, inputs: RunInputs, train_group: TrainGroup, reporter: Reporter
) -> TrainState:
    spec = inputs.spec
    stored = resume_point.stored
    experiment.require_same_experiment(resume_point, inputs.identity(stored.manifest.cursor), inputs.total_steps)
    source = str(stored.folder) if resume_point.foreign else f"the checkpoint of step {resume_point.step}"
    action = "Beginning with the weights of" if resume_point.weights_only else "Resuming from"
    reporter.set_message(f"{action} {source}")
    if not spec.learns:
        _load_weights(spec, train_group, stored)
        return initial_state

    if resume_point.weights_only:
        state = replace(initial_state, reference=None)
    else:
        state = TrainState.from_manifest(stored.manifest)
    if resume_point.foreign:
        state = replace(state, trained_seconds=0)
    if state.reference == "stored" and not spec.algorithm.has_reference:
        state = replace(state, reference=None)
    train_group.load(stored.folder, CheckpointContents() if resume_point.weights_only else state.contents)
    if spec.algorithm.has_reference and not state.reference:
        log.info("The weights that this attempt begins with are the reference")
        train_group.snapshot_reference()
        state = replace(state, reference="stored")
    return state
