"""What a run needs before it starts any worker. `checks.check_run` builds it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nrl_api.schema.base import Json
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.status import MemoryEstimate
from nrl_trainer.buffers.buffer import ExperienceBuffer
from nrl_trainer.data.dataset import DataSets
from nrl_trainer.experience import LengthLimit
from nrl_trainer.resuming import experiment
from nrl_trainer.rewards.scorer import Scorer

if TYPE_CHECKING:  # These import torch, which may be what the preflight finds broken.
    from nrl_trainer.algorithms.registry import AlgorithmFns
    from nrl_trainer.models.pretrained import Pretrained


@dataclass(frozen=True)
class RunInputs:
    """The models, data and user functions of a run, loaded and checked."""

    spec: TrainingSpec
    project: Path  # The folder that the user's functions are imported from.
    workdir: Path  # The one that they run in.
    model: "Pretrained"
    critic: "Pretrained | None"  # The model that the critic starts from, if one is trained.
    data: DataSets
    scorer: Scorer
    algorithm_fns: "AlgorithmFns"
    buffer: ExperienceBuffer | None
    total_steps: int  # Including the warm-up's.
    fingerprints: dict[str, str]  # Digests of the data, the code and the model, which a resume compares.
    hub_commits: dict[str, str]  # By the key of each repository.
    memory_estimate: MemoryEstimate | None = None
    disk_estimate: MemoryEstimate | None = None

    @property
    def longest_length_limit(self) -> LengthLimit:
        """The highest limit of the data sets that are trained on. Some aggregations divide the loss by it."""
        fields = [f"mixture[{index}]" for index in range(len(self.spec.data.mixture or ()))] or ["train"]
        return max(map(self.length_limit, fields), key=lambda limit: limit.tokens)

    def length_limit(self, data_field: str) -> LengthLimit:
        """Returns a data set's limit on a completion's length, or on a whole conversation's if it has several turns."""
        if self.spec.workflow_field(data_field) or not self.spec.algorithm.is_online:
            return LengthLimit(self.model.max_length, True)
        return LengthLimit(self.spec.rollout.max_new_tokens, False)

    def identity(self, cursor: int) -> Json:
        """Returns what a checkpoint at `cursor` records, so that a resume can tell whether it is the same run.

        It is computed anew each time, since the buffer may be created only after the run has begun.
        """
        buffer_identity = self.buffer.identity(cursor) if self.buffer and self.spec.mode == "learn" else None
        digests = self.fingerprints
        return experiment.identity(
            self.spec, digests["model"], digests["data"], buffer_identity, digests.get("chatTemplate")
        )
