"""When tokens are weighed for the gap between engine and trainer, and by how much."""

import pytest
import torch

from nrl_trainer.algorithms.importance import ImportanceSampling
from nrl_trainer.algorithms.objectives import PolicyGradientObjective, TrainingSample
from nrl_trainer.algorithms.registry import AlgorithmFns
from nrl_trainer.samples import Completion, Sample
from tests.support.common import spec

TRUNCATED = ImportanceSampling("truncated", cap=2)
LEARN = {"mode": "learn", "data": None, "rewards": None, "buffer": {"kind": "files", "path": "/workspace/buffer"}}


@pytest.mark.parametrize(
    ("changes", "precision", "expected"),
    [
        ({}, "bfloat16", TRUNCATED),
        ({}, "float32", None),
        ({"rollout": {"engineArgs": {"kv_cache_dtype": "fp8"}}}, "float32", TRUNCATED),
        ({"rollout": {"engine": "transformers"}}, "bfloat16", None),
        ({"rollout": {"maxStaleness": 1}}, "float32", TRUNCATED),
        (LEARN, "float32", TRUNCATED),
        ({"algorithm": {"importanceCap": 3}}, "float32", ImportanceSampling("truncated", cap=3)),
        ({"algorithm": {"importanceSampling": "none"}}, "bfloat16", None),
        ({"algorithm": {"importanceSampling": "icepop"}}, "float32", ImportanceSampling("icepop", cap=5, floor=0.5)),
        ({"algorithm": {"importanceSampling": "dppo"}}, "float32", ImportanceSampling("dppo", cap=2, threshold=0.2)),
    ],
)
def test_what_a_spec_gets(changes, precision, expected):
    assert ImportanceSampling.of(spec(**changes), precision) == expected


def gradient_of(engine, trainer, advantages, old=None, **algorithm):
    """How hard the loss pushes each token's log-prob up, and the share of tokens in each metric."""
    run = spec(algorithm=algorithm)
    fns = AlgorithmFns.load(run.algorithm)
    objective = PolicyGradientObjective(run.algorithm, fns.loss, fns.kl, ImportanceSampling.of(run, "bfloat16"))
    completion = Completion([1] * len(engine), torch.tensor(engine).log().tolist())
    old_logprobs = old and torch.tensor(old).log().tolist()
    outputs = torch.stack([torch.tensor(trainer).log(), torch.zeros(len(trainer))], dim=1).requires_grad_()
    loss, metrics = objective(outputs, [TrainingSample(Sample([0], completion), 1.0, advantages, old_logprobs)])
    loss.backward()
    return (-outputs.grad[:, 0]).tolist(), {name: values.float().mean().item() for name, values in metrics.items()}


RATIOS = {"engine": [0.1] * 4, "trainer": [0.04, 0.08, 0.3, 0.6], "advantages": [1.0] * 4}


def test_truncation_caps_the_ratio():
    gradient, shares = gradient_of(**RATIOS)
    assert gradient == pytest.approx([0.4, 0.8, 2, 2])
    assert shares["cappedShare"] == 0.5


@pytest.mark.parametrize(
    ("bounds", "expected", "masked"),
    [({}, [0, 0.8, 3, 0], 0.5), ({"importanceFloor": 0.9, "importanceCap": 8}, [0, 0, 3, 6], 0.5)],
)
def test_icepop_masks_a_ratio_outside_its_bounds(bounds, expected, masked):
    gradient, shares = gradient_of(**RATIOS, importanceSampling="icepop", **bounds)
    assert gradient == pytest.approx(expected)
    assert shares["maskedShare"] == masked


@pytest.mark.parametrize(
    ("bound", "expected"), [({}, [0, -1.5, 0.5, 0, 1.2]), ({"dppoThreshold": 0.3}, [1.5, -1.5, 0.5, -0.5, 1.2])]
)
def test_dppo_masks_only_a_token_that_would_move_further_from_the_engine(bound, expected):
    trainer = [0.75, 0.75, 0.25, 0.25, 0.6]
    advantages = [1.0, -1.0, 1.0, -1.0, 1.0]
    gradient, _ = gradient_of([0.5] * 5, trainer, advantages, importanceSampling="dppo", **bound)
    assert gradient == pytest.approx(expected)


def test_dppo_masks_a_token_that_earlier_updates_of_the_step_have_moved():
    wide = {"importanceSampling": "dppo", "clip": {"high": 10}}
    gradient, _ = gradient_of([0.5, 0.5], [0.75, 0.6], [1.0, 1.0], old=[0.5, 0.5], **wide)
    assert gradient == pytest.approx([0, 1.2])


def test_gspos_clip_share_is_of_whole_completions():
    """The tokens' ratios are 2 and 1/2, so the completion's is 1."""
    moved = {"engine": [0.2, 0.2], "trainer": [0.4, 0.1], "advantages": [1.0, 1.0], "old": [0.2, 0.2]}
    assert gradient_of(**moved, name="gspo")[1]["clipShare"] == 0
    assert gradient_of(**moved, name="grpo")[1]["clipShare"] == 1
