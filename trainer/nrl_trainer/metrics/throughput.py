"""How well a step used the hardware: `mfu` and `tokensPerSecondPerGpu`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import AutoConfig

from nrl_api.spec.root import TrainingSpec
from nrl_trainer.actors.train_group import ModelPass, TrainGroup
from nrl_trainer.models.flops import ModelFlops, peak_flops

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MfuMeter:
    policy: ModelFlops  # Also of the reference model.
    critic: ModelFlops | None
    shares_prompts: bool
    peak: float  # The FLOP/s of all trainer GPUs together.

    @classmethod
    def of(cls, policy: TrainGroup) -> "MfuMeter | None":
        """None unless the peak of each rank's device is known."""
        config = policy.config
        peak = 0.0
        if not config.gpu:
            return None
        for name in policy.gpu_names():
            if (gpu_peak := peak_flops(name, config.precision)) is None:
                log.warning("The run reports no mfu, since the peak of %s in %s is unknown", name, config.precision)
                return None
            peak += gpu_peak
        policy_flops = ModelFlops.of(AutoConfig.from_pretrained(config.model_path), lora=config.lora)
        critic_flops = None
        if config.critic_path:
            critic_flops = ModelFlops.of(AutoConfig.from_pretrained(config.critic_path), is_critic=True)
        return cls(policy_flops, critic_flops, config.shares_prompts, peak)

    def mfu(self, passes: Sequence[ModelPass], seconds: float) -> float:
        return sum(map(self._flops, passes)) / (seconds * self.peak)

    def _flops(self, finished: ModelPass) -> float:
        model = self.critic if self.critic and finished.which == "critic" else self.policy
        count = model.forward_and_backward if finished.updates else model.forward
        return sum(
            count([lesson.sample for lesson in micro_batch], shares_prompts=self.shares_prompts)
            for share in finished.shares
            for micro_batch in share
        )


def gpu_count(spec: TrainingSpec, engines: int) -> int:
    """All of a run's GPUs. Without any, each trainer pod and each worker of a separate engine counts as one.

    Rollout pods come and go within an attempt, so they count by the `engines` that are there.
    """
    cluster = spec.cluster
    rollout_workers = engines * spec.rollout.tensor_parallel if cluster.rollout else 0
    if not cluster.gpus:
        return cluster.trainer.ranks + rollout_workers
    fixed = sum(pods.replicas * pods.gpus for role, pods in cluster.workers.items() if role != "rollout")
    return max(1, fixed + (rollout_workers if cluster.rollout and cluster.rollout.gpus else 0))
