"""A step's MFU, and the GPUs that its tokens are shared among."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
from transformers import AutoConfig

from nrl_api.errors import UserError
from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.driver.pass_supervisor import PassSupervisor
from nrl_trainer.driver.throughput import MfuMeter, gpu_count
from nrl_trainer.metrics import definitions
from nrl_trainer.models.flops import ModelFlops
from tests.integration.trainer.test_learner import experience
from tests.support.common import spec

H100 = "NVIDIA H100 80GB HBM3"


def on_gpus(policy, *names):
    """Only their names are made up."""
    return Mock(config=replace(policy.config, gpu=True), gpu_names=lambda: names)


def test_every_pass_of_a_step_counts_once(world, model):
    algorithm = {"name": "ppo", "kl": {"coefficient": 0.1}, "updates": {"passes": 2, "miniBatches": 1}}
    trainer = world.trainer(model("qwen3"), algorithm=algorithm, training={"sharePrompts": False})
    supervisor = PassSupervisor(Mock(stop_time=None))
    groups = experience(seed=0)
    trainer.learner.observed_by(supervisor).train(groups, [], TrainState(critic_updates=0))

    config = AutoConfig.from_pretrained(model("qwen3"))
    batch = [sample for group in groups for episode in group.episodes for sample in episode.samples]
    policy = ModelFlops.of(config).forward(batch, shares_prompts=False)
    critic = ModelFlops.of(config, is_critic=True).forward(batch, shares_prompts=False)
    reads = 2 * policy + critic  # The old log-probs, the reference's, and the values.
    updates = 2 * 3 * (policy + critic)
    meter = MfuMeter.of(on_gpus(trainer.train_group, H100, H100))
    assert meter.mfu(supervisor.passes, seconds=5) * 5 * 2 * 67e12 == pytest.approx(reads + updates)


def test_there_is_no_mfu_unless_every_peak_is_known(world, model):
    policy = world.trainer(model("qwen3")).train_group
    assert MfuMeter.of(on_gpus(policy, H100, "A card of next year")) is None
    assert MfuMeter.of(replace(policy, config=replace(policy.config, gpu=False))) is None


@pytest.mark.parametrize(
    ("cluster", "engines", "expected"),
    [
        ({"trainer": {"replicas": 2, "gpus": 8}}, 8, 16),
        ({"trainer": {"gpus": 8}, "rollout": {"gpus": 4}}, 2, 12),
        ({"trainer": {"gpus": 8}, "rollout": {"gpus": 4}}, 6, 20),  # Scaled to three pods.
        ({"trainer": {"replicas": 2}}, 1, 2),
        ({"trainer": {"replicas": 2}, "rollout": {}}, 1, 4),
    ],
)
def test_the_gpus_of_a_run(cluster, engines, expected):
    assert gpu_count(spec(cluster=cluster, rollout={"tensorParallel": 2}), engines) == expected


def test_the_best_checkpoint_may_go_by_speed_where_the_run_reports_it():
    definitions.require_known("mfu", spec(cluster={"trainer": {"gpus": 1}}))
    definitions.require_known("tokensPerSecondPerGpu", spec())
    with pytest.raises(UserError, match="this run has no such metric"):
        definitions.require_known("mfu", spec())
