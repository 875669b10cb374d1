"""Each fast path beside the plain one."""

import random
from itertools import accumulate, groupby

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from bench.gpu.benchmarks.shapes import SHAPES
from nrl_api.spec.training import Training
from nrl_trainer.backends import attention, fused_logprobs, outputs
from nrl_trainer.backends.attention_segments import AttentionSegments
from nrl_trainer.backends.megatron.prefix_sharing import PrefixSharingPolicy
from nrl_trainer.backends.packed_batch import PackedBatch
from nrl_trainer.backends.packing import PackingUnit, pack_by_prefix
from nrl_trainer.backends.protocol import BackendConfig, Packing
from nrl_trainer.samples import Completion, Sample
from tests.support.trainer import probes
from tests.support.trainer.batches import TEMPERATURE, groups, samples, training_sample
from tests.support.trainer.world import GPUS, label

pytestmark = pytest.mark.parity
DEVICE = torch.device("cuda" if GPUS else "cpu")


def long_prompts():
    rng = random.Random(0)
    prompts = [rng.choices(range(40), k=length) for length in (60, 45, 1)]
    rollouts = [(prompt, rng.choices(range(40), k=rng.randint(1, 6))) for prompt in prompts for _ in range(6)]
    return [
        training_sample(prompt, Completion(tokens, [0.0] * len(tokens), temperature=TEMPERATURE), rng.gauss(0, 1))
        for prompt, tokens in rollouts
    ]


@pytest.mark.parametrize(
    ("backend", "ranks", "layout"),
    [("fsdp", 1, {}), ("fsdp", 2, {"context": 2}), ("megatron", 1, {}), ("megatron", 2, {"tensor": 2})],
    ids=label,
)
def test_sharing_prompts_keeps_far_less_and_changes_no_gradient(world, model, backend, ranks, layout):
    kept = []
    gradients = []
    for share in (False, True):
        trainer = world.trainer(model("qwen2"), ranks, backend, layout, training={"sharePrompts": share})
        kept.append(sum(trainer.backward(long_prompts(), probes.bytes_kept_for_backward)))
        gradients.append(trainer.whole("grad"))
    assert kept[1] < kept[0] / 2
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=2e-6)


@given(st.integers(0, 999), st.integers(1, 4))
def test_each_loss_token_follows_the_same_tokens_with_a_shared_prefix_as_without(seed, multiple):
    micro_batch = [weighted.sample for weighted in samples(groups(seed))]

    def contexts_and_targets(packed):
        inputs = packed.inputs.split(packed.lengths)
        positions = packed.positions.split(packed.lengths)
        starts = accumulate([0, *packed.lengths])
        pairs = []
        for segment, (prefix, start) in enumerate(zip(packed.prefixes, starts, strict=False)):
            length = packed.lengths[segment]
            before = [] if prefix is None else inputs[prefix].tolist()
            assert positions[segment].tolist() == list(range(len(before), len(before) + length))
            for offset in range(length):
                if packed.loss_mask[start + offset]:
                    pairs.append((before + inputs[segment][: offset + 1].tolist(), packed.targets[start + offset]))
        return pairs

    shared = PackedBatch.of(micro_batch, total_multiple=multiple, share_prompts=True)
    plain = PackedBatch.of(micro_batch, total_multiple=multiple, share_prompts=False)
    assert contexts_and_targets(shared) == contexts_and_targets(plain)
    assert len(shared.inputs) % multiple == 0


def test_the_benchmarks_step_is_left_with_a_third_of_its_tokens():
    micro_batch = [Sample([group] * 104, Completion([index] * 32, [])) for group in range(4) for index in range(8)]
    assert len(PackedBatch.of(micro_batch, share_prompts=False).inputs) == 4320
    assert len(PackedBatch.of(micro_batch, share_prompts=True).inputs) == 1436


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 0.06)])
def test_attention_equals_one_mask_over_the_whole_micro_batch(dtype, bound, window):
    lengths = [4, 7, 3, 1, 9, 2]
    prefixes = [None, None, 1, 1, 1, None]
    # For each token: its segment, that one's shared prefix, and its position.
    segment = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    prefix = torch.tensor([-1 if index is None else index for index in prefixes])[segment]
    firsts = [0 if index is None else lengths[index] for index in prefixes]
    position = torch.cat([torch.arange(length) + first for length, first in zip(lengths, firsts, strict=True)])
    age = position[:, None] - position
    mask = ((segment[:, None] == segment) | (prefix[:, None] == segment)) & (age >= 0) & (age < (window or 99))
    torch.manual_seed(0)
    *inputs, grad_output = (torch.randn(1, heads, sum(lengths), 16, device=DEVICE).to(dtype) for heads in (4, 2, 2, 4))

    def output_and_gradients(attend, precision):
        leaves = [tensor.to(precision, copy=True).requires_grad_() for tensor in inputs]
        output = attend(*leaves)
        gradients = torch.autograd.grad(output, leaves, grad_output.to(precision))
        return [tensor.float() for tensor in (output, *gradients)]

    def packed(query, key, value):
        return attention.attend(query, key, value, AttentionSegments.of(lengths, prefixes, DEVICE), 0.2, window)

    def masked(query, key, value):
        return scaled_dot_product_attention(query, key, value, mask.to(DEVICE), scale=0.2, enable_gqa=True)

    actual = output_and_gradients(packed, dtype)
    expected = output_and_gradients(masked, torch.float32)
    torch.testing.assert_close(actual, expected, rtol=0, atol=bound)


def test_attention_costs_in_proportion_to_the_length_of_the_micro_batch():
    def flops(prompts):
        prefixes = [None if index % 3 == 0 else index - index % 3 for index in range(3 * prompts)]
        heads = torch.ones(1, 2, 48 * prompts, 16, dtype=torch.bfloat16)
        with FlopCounterMode(display=False) as counter:
            attention.attend(heads, heads, heads, AttentionSegments.of([32, 8, 8] * prompts, prefixes, heads.device))
        return counter.get_total_flops()

    assert flops(16) == 16 * flops(1) > 0


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("rows", [0, 23])
def test_the_heads_own_gradient_is_autograds(entropy, rows, monkeypatch):
    monkeypatch.setitem(outputs.LOGITS_AT_ONCE, DEVICE.type, 500)
    monkeypatch.setattr(fused_logprobs, "_IN_A_CPU_CACHE", 150)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(count, 8, device=DEVICE, requires_grad=True) for count in (rows, 50))
    targets = torch.randint(50, (rows,), device=DEVICE)
    scales = 0.5 + torch.rand(rows, device=DEVICE)
    all_logprobs = (hidden @ weight.T * scales[:, None]).log_softmax(-1)
    entropies = -(all_logprobs.exp() * all_logprobs).sum(-1)
    plain = torch.stack(
        [all_logprobs.gather(1, targets[:, None])[:, 0], entropies if entropy else entropies.detach()], 1
    )
    fused = fused_logprobs.logprobs_and_entropies(hidden, weight, targets, scales, entropy)
    grad_output = torch.randn(rows, 2, device=DEVICE)
    both = ([output, *torch.autograd.grad(output, (hidden, weight), grad_output)] for output in (fused, plain))
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-5)


@given(
    st.lists(
        st.tuples(st.integers(0, 60), st.lists(st.integers(1, 30), min_size=1, max_size=9)), min_size=1, max_size=6
    ),
    st.integers(1, 8),
    st.integers(1, 300),
)
def test_packing_by_prefix_places_each_unit_once_within_the_budget(prompts, ranks, budget):
    units = [
        PackingUnit(prompt, prefix_tokens, other_tokens)
        for prompt, (prefix_tokens, lengths) in enumerate(prompts)
        for other_tokens in lengths
    ]
    partition = pack_by_prefix(units, ranks, budget)
    assert len(partition) == ranks
    assert len({len(of_rank) for of_rank in partition}) == 1
    micro_batches = [micro_batch for of_rank in partition for micro_batch in of_rank]
    assert sorted(index for micro_batch in micro_batches for index in micro_batch) == list(range(len(units)))
    for micro_batch in micro_batches:
        packed = [units[index] for index in micro_batch]
        prefix_tokens = sum(next(run).prefix_tokens for _, run in groupby(packed, lambda unit: unit.prompt))
        assert len(packed) <= 1 or prefix_tokens + sum(unit.other_tokens for unit in packed) <= budget


@pytest.mark.parametrize(("ranks", "sizes"), [(1, [32]), (2, [16] * 2), (4, [8] * 4), (8, [4] * 8), (32, [1] * 32)])
def test_groups_are_cut_only_to_give_every_rank_work(ranks, sizes):
    partition = pack_by_prefix([PackingUnit(prompt, 100, 32) for prompt in range(4) for _ in range(8)], ranks, 4096)
    assert [len(micro_batch) for of_rank in partition for micro_batch in of_rank] == sizes


def test_the_heads_gradient_gains_no_error_from_being_summed_over_slices(monkeypatch):
    monkeypatch.setitem(outputs.LOGITS_AT_ONCE, DEVICE.type, 4 * 50)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(count, 8, device=DEVICE).bfloat16() / 4 for count in (1024, 50))
    targets = torch.randint(50, (1024,), device=DEVICE)
    scales = torch.ones(1024, device=DEVICE)

    def gradient(dtype):
        leaf = weight.to(dtype, copy=True).requires_grad_()
        fused_logprobs.logprobs_and_entropies(hidden.to(dtype), leaf, targets, scales, False)[:, 0].sum().backward()
        return leaf.grad.float()

    exact = gradient(torch.float32)
    assert (gradient(torch.bfloat16) - exact).norm() / exact.norm() < 0.005  # Summed in bfloat16, it is over 0.01.


@pytest.mark.parametrize(
    ("prompt", "completion", "count", "budget", "shares"),
    [(110, 300, 8, 4096, True), (100, 8000, 2, 32768, False), (100, 8000, 2, 16150, True), (110, 300, 1, 4096, False)],
    ids=["short completions", "long completions", "packed for sharing", "nothing to share"],
)
def test_megatron_gives_up_the_faster_attention_only_where_sharing_pays(prompt, completion, count, budget, shares):
    config = BackendConfig("", "bfloat16", True, Training(maxTokensPerDevice=budget), packing=Packing.SHARED_PROMPTS)
    policy = PrefixSharingPolicy(AutoConfig.for_model(**SHAPES["qwen2.5-1.5b"]), config, has_fused_attention=True)
    assert policy.should_share([Sample([1] * prompt, Completion([2] * completion, []))] * count) == shares


def test_groups_that_would_each_half_fill_a_micro_batch_are_parted_to_need_fewer():
    units = [PackingUnit(prompt, 110, 300) for prompt in range(16) for _ in range(8)]
    (micro_batches,) = pack_by_prefix(units, 1, 4096)
    assert len(micro_batches) == 11
