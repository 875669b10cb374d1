"""A token's log-prob under top-p and top-k, on probabilities that are small enough to work out by hand."""

import math

import pytest
import torch

from nrl_trainer.backends import whole_logits
from nrl_trainer.backends.packed_batch import PackedBatch
from nrl_trainer.models import top_tokens
from nrl_trainer.samples import Completion, Sample, SamplingFilter

PROBABILITIES = [0.5, 0.25, 0.125, 0.0625, 0.0625]


def probability(token, sampling_filter, count=0, probabilities=PROBABILITIES):
    samples = [Sample([0], Completion([token], [0.0], sampling_filter=sampling_filter, kept_counts=[count]))]
    targets = PackedBatch.of(samples).loss_targets(torch.device("cpu"))
    logits = torch.tensor([probabilities]).log()
    outputs = whole_logits.outputs(lambda rows: rows, logits, samples, targets, len(probabilities), False)
    assert outputs[0, 2].exp() == pytest.approx(probabilities[token])
    return math.exp(outputs[0, 0])


@pytest.mark.parametrize(
    ("sampling_filter", "count"),
    [
        (SamplingFilter(top_p=0.4), 1),
        (SamplingFilter(top_p=0.7), 2),
        (SamplingFilter(top_p=0.8), 3),
        (SamplingFilter(top_k=3), 3),
        (SamplingFilter(top_k=4), 5),
        (SamplingFilter(top_k=99), 5),
        (SamplingFilter(top_p=0.8, top_k=3), 2),
    ],
)
def test_the_engine_and_the_trainer_keep_the_same_tokens(sampling_filter, count):
    logprobs, counts = top_tokens.filtered(torch.tensor([PROBABILITIES]).log(), sampling_filter)
    expected = 0.5 / sum(PROBABILITIES[:count])
    assert counts.tolist() == [count]
    assert logprobs[0, 0].exp() == pytest.approx(expected)
    assert logprobs[0, count:].isneginf().all()
    assert probability(0, sampling_filter) == pytest.approx(expected)


def test_a_sampled_token_that_the_trainer_would_drop_takes_the_last_place():
    assert probability(2, SamplingFilter(top_p=0.7)) == pytest.approx(0.125 / (0.5 + 0.125))


def test_with_the_engines_count_the_ratio_does_not_jump_at_the_limit():
    nucleus = SamplingFilter(top_p=0.7)
    sampled_with = [0.69, 0.21, 0.1]
    updated = [0.71, 0.19, 0.1]
    assert probability(0, nucleus, 2, sampled_with) == pytest.approx(0.69 / 0.9)
    assert probability(0, nucleus, 2, updated) == pytest.approx(0.71 / 0.9)
    assert probability(0, nucleus, 0, updated) == 1


def test_a_demonstration_beside_filtered_samples_keeps_all_tokens():
    assert probability(1, None) == pytest.approx(0.25)
