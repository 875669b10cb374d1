"""How well a step used the hardware, for the metrics `mfu` and `tokensPerSecondPerGpu`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.actors.train_group import ModelPass, TrainGroup
from nrl_trainer.models.flops import ModelFlops, peak_flops

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MfuMeter:
    """Computes model FLOPs utilization: the FLOPs that a step's passes needed, over those that the GPUs could do."""

    policy: ModelFlops  # Also that of the reference model.
    critic: ModelFlops | None
    shares_prompts: bool
    peak: float  # The FLOP/s of all trainer GPUs together.

    @classmethod
    def of(cls, train_group: TrainGroup) -> "MfuMeter | None":
        """Returns the group's meter, or None unless the peak of each worker's device is known."""
        config = train_group.config
        if not config.gpu:
            return None
        peak = 0.0
        for gpu_name in train_group.gpu_names():
            gpu_peak = peak_flops(gpu_name, config.precision)
            if gpu_peak is None:
                log.warning("The run reports no mfu, since the peak of %s in %s is unknown", gpu_name, config.precision)
                return None
            peak += gpu_peak
        policy_flops = ModelFlops.of(config.read_hf_config(), lora=config.lora, is_critic=config.is_critic)
        critic_flops = None
        if config.critic_path:
            critic_flops = ModelFlops.of(config.for_critic().read_hf_config(), is_critic=True)
        return cls(policy_flops, critic_flops, config.shares_prompts, peak)

    def mfu(self, passes: Sequence[ModelPass], seconds: float) -> float:
        return sum(map(self._flops, passes)) / (seconds * self.peak)

    def _flops(self, model_pass: ModelPass) -> float:
        model = self.critic if self.critic and model_pass.role == "critic" else self.policy
        count_flops = model.forward_and_backward if model_pass.updated else model.forward
        return sum(
            count_flops([training_sample.sample for training_sample in micro_batch], shares_prompts=self.shares_prompts)
            for micro_batches in model_pass.micro_batches_by_dp_rank
            for micro_batch in micro_batches
        )


def gpu_count(spec: TrainingSpec, num_engines: int) -> int:
    """Returns the number of a run's GPUs. Without any, each trainer pod and each worker of a separate engine counts.

    Rollout pods come and go within an attempt, so they count by the engines that are there.
    """
    cluster = spec.cluster
    rollout_workers = num_engines * spec.rollout.tensor_parallel if cluster.rollout else 0
    if not cluster.gpus:
        return cluster.trainer.ranks + rollout_workers
    fixed_gpus = sum(pods.replicas * pods.gpus for role, pods in cluster.workers.items() if role != "rollout")
    rollout_gpus = rollout_workers if cluster.rollout and cluster.rollout.gpus else 0
    return max(1, fixed_gpus + rollout_gpus)
