"""Checks the fields of the spec that the API server cannot, since they depend on the trainer's libraries or data."""

import logging
import math
from functools import partial

from nrl_api.errors import UserError
from nrl_api.spec import unused_fields
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.buffers.buffer import ExperienceBuffer
from nrl_trainer.data.dataset import DataSets
from nrl_trainer.monitors.libraries import require_libraries
from nrl_trainer.preflight.findings import Findings
from nrl_trainer.preflight.image import ImageChecks
from nrl_trainer.preflight.libraries import RAY, TORCH, TRANSFORMERS, VLLM
from nrl_trainer.resuming.resume_points import ResumePoint

log = logging.getLogger(__name__)


def check(spec: TrainingSpec, image: ImageChecks, findings: Findings) -> None:
    """Checks the monitors, the best checkpoint's metric, the weight sync and the engine's arguments."""
    for warning in unused_fields.warnings(spec):
        log.warning(warning)
    findings.check("spec.monitors", lambda: require_libraries(spec))
    if image.has(TORCH):
        findings.check("spec.checkpoints.best", lambda: _require_known_metric(spec))
    if image.has(TORCH, RAY) and spec.has_engines:
        findings.check("spec.rollout.weightSync", lambda: _require_sync_method(spec))
    if image.has(TORCH, TRANSFORMERS, VLLM) and VLLM not in image.deferred:
        for name in spec.rollout.engine_args or ():
            findings.check("spec.rollout.engineArgs", partial(_require_known_engine_argument, spec, name))


def total_steps(
    spec: TrainingSpec, data: DataSets | None, buffer: ExperienceBuffer | None, resume_point: ResumePoint | None
) -> int | None:
    """Returns the run's steps, with the warm-up's, or None if they depend on data that could not be read.

    With epochs and a sampling that leaves groups out, that is the most that it can take.
    """
    training = spec.training
    if spec.mode == "evaluate":
        return 0
    if not training.epochs:
        return spec.warm_up_steps + training.steps
    num_rows = rows_of_all_epochs(spec, data, buffer)
    if not num_rows:
        return None
    steps_from_the_start = spec.warm_up_steps + math.ceil(num_rows / spec.round_size)
    if not resume_point or resume_point.step <= spec.warm_up_steps:
        return steps_from_the_start
    # The earlier steps may have had another size, so the rows that are left decide.
    rows_left = max(0, num_rows - resume_point.stored.manifest.cursor)
    steps = resume_point.step + math.ceil(rows_left / spec.round_size)
    # The learning rate's schedule goes by this number, so a resume that changes nothing must not lower it.
    return steps if spec.algorithm.sampling == "all" else max(steps, steps_from_the_start)


def rows_of_all_epochs(spec: TrainingSpec, data: DataSets | None, buffer: ExperienceBuffer | None) -> int | None:
    """Returns the rows that `training.epochs` stands for, or None if the data could not be read."""
    num_rows = _rows_per_epoch(spec, data, buffer)
    return math.ceil(round(spec.training.epochs * num_rows, 9)) if num_rows and spec.training.epochs else None


def require_policy_steps(spec: TrainingSpec, steps: int | None) -> None:
    """Refuses a run of `steps` steps in all of which only the critic would learn."""
    critic_steps = spec.algorithm.critic.warm_up_steps
    if spec.learns and steps and critic_steps >= steps - spec.warm_up_steps:
        raise UserError(
            f"spec.algorithm.critic.warmUpSteps: {critic_steps} leaves the policy no step; ask for more steps"
        )


def _rows_per_epoch(spec: TrainingSpec, data: DataSets | None, buffer: ExperienceBuffer | None) -> int | None:
    if spec.mode == "learn" and buffer:
        size = buffer.size()
        if size is None:
            raise UserError(
                "spec.training.epochs: the buffer's size is known only once its writer has ended; give steps"
            )
        return size
    rows = (data.prompts or data.examples) if data else None
    return len(rows) if rows else None


def _require_known_metric(spec: TrainingSpec) -> None:
    from nrl_trainer.metrics import definitions

    if best := spec.checkpoints.best:
        definitions.require_known(best.metric, spec)


def _require_sync_method(spec: TrainingSpec) -> None:
    from nrl_trainer.actors import weight_sync

    weight_sync.method_for(spec)


def _require_known_engine_argument(spec: TrainingSpec, name: str) -> None:
    from nrl_trainer.engines.vllm.engine import require_known_arguments

    require_known_arguments(spec.rollout.model_copy(update={"engine_args": {name: None}}))
