"""Each fast path beside the plain one."""

import random
from itertools import accumulate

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
from nrl_trainer.backends.attention import AttentionSegments
from nrl_trainer.backends.megatron.prefix_sharing import PrefixSharingPolicy
from nrl_trainer.backends.packed_batch import PackedBatch
from nrl_trainer.backends.packing import PackingUnit, pack_by_prefix
from nrl_trainer.backends.protocol import BackendConfig
from nrl_trainer.samples import Completion, Sample
from tests.support.trainer import probes
from tests.support.trainer.batches import TEMPERATURE, groups, lesson, samples
from tests.support.trainer.world import GPUS, label

pytestmark = pytest.mark.parity
DEVICE = torch.device("cuda" if GPUS else "cpu")


def long_prompts():
    chance = random.Random(0)
    prompts = [chance.choices(range(40), k=length) for length in (60, 45, 1)]
    replies = [(prompt, chance.choices(range(40), k=chance.randint(1, 6))) for prompt in prompts for _ in range(6)]
    return [
        lesson(p, Completion(reply, [0.0] * len(reply), temperature=TEMPERATURE), chance.gauss(0, 1))
        for p, reply in replies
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
def test_each_learned_token_follows_the_same_tokens_with_a_stem_as_without(seed, total):
    pack = [each.sample for each in samples(groups(seed))]

    def histories(tokens):
        inputs, positions = (each.split(tokens.lengths) for each in (tokens.inputs, tokens.positions))
        found = []
        for at, (stem, start) in enumerate(zip(tokens.stems, accumulate([0, *tokens.lengths]), strict=False)):
            before = [] if stem is None else inputs[stem].tolist()
            assert positions[at].tolist() == list(range(len(before), len(before) + tokens.lengths[at]))
            learned = (offset for offset in range(tokens.lengths[at]) if tokens.learned[start + offset])
            found += [
                (before + inputs[at][: offset + 1].tolist(), tokens.targets[start + offset]) for offset in learned
            ]
        return found

    shared, plain = (PackedBatch.of(pack, total=total, share=share) for share in (True, False))
    assert (histories(shared), len(shared.inputs) % total) == (histories(plain), 0)


def test_the_benchmarks_step_is_left_with_a_third_of_its_tokens():
    pack = [Sample([group] * 104, Completion([at] * 32, [])) for group in range(4) for at in range(8)]
    assert [len(PackedBatch.of(pack, share=share).inputs) for share in (False, True)] == [4320, 1436]


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 0.06)])
def test_attention_equals_one_mask_over_the_whole_pack(dtype, bound, window):
    lengths = [4, 7, 3, 1, 9, 2]
    stems = [None, None, 1, 1, 1, None]
    segment = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    stem = torch.tensor([-1 if each is None else each for each in stems])[segment]
    position = torch.cat(
        [torch.arange(n) + (0 if s is None else lengths[s]) for n, s in zip(lengths, stems, strict=True)]
    )
    age = position[:, None] - position
    mask = ((segment[:, None] == segment) | (stem[:, None] == segment)) & (age >= 0) & (age < (window or 99))
    torch.manual_seed(0)
    *inputs, slope = (torch.randn(1, heads, sum(lengths), 16, device=DEVICE).to(dtype) for heads in (4, 2, 2, 4))

    def results(attend, kind):
        leaves = [each.to(kind, copy=True).requires_grad_() for each in inputs]
        output = attend(*leaves)
        return [each.float() for each in (output, *torch.autograd.grad(output, leaves, slope.to(kind)))]

    ours = results(
        lambda *each: attention.attend(*each, AttentionSegments.of(lengths, stems, DEVICE), 0.2, window), dtype
    )
    plain = results(
        lambda *each: scaled_dot_product_attention(*each, mask.to(DEVICE), scale=0.2, enable_gqa=True), torch.float32
    )
    torch.testing.assert_close(ours, plain, rtol=0, atol=bound)


def test_attention_costs_in_proportion_to_the_length_of_the_pack():
    def flops(families):
        stems = [None if at % 3 == 0 else at - at % 3 for at in range(3 * families)]
        heads = torch.ones(1, 2, 48 * families, 16, dtype=torch.bfloat16)
        with FlopCounterMode(display=False) as counter:
            attention.attend(heads, heads, heads, AttentionSegments.of([32, 8, 8] * families, stems, heads.device))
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
    every = (hidden @ weight.T * scales[:, None]).log_softmax(-1)
    entropies = -(every.exp() * every).sum(-1)
    plain = torch.stack([every.gather(1, targets[:, None])[:, 0], entropies if entropy else entropies.detach()], 1)
    ours = fused_logprobs.scores(hidden, weight, targets, scales, entropy)
    slope = torch.randn(rows, 2, device=DEVICE)
    both = ([each, *torch.autograd.grad(each, (hidden, weight), slope)] for each in (ours, plain))
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-5)


@given(
    st.lists(
        st.tuples(st.integers(0, 60), st.lists(st.integers(1, 30), min_size=1, max_size=9)), min_size=1, max_size=6
    ),
    st.integers(1, 8),
    st.integers(1, 300),
)
def test_packing_with_stems_places_each_item_once_within_the_budget(families, ranks, budget):
    items = [PackingUnit(prompt, stem, rest) for prompt, (stem, rests) in enumerate(families) for rest in rests]
    shares = pack_by_prefix(items, ranks, budget)
    packs = [[items[at] for at in each] for share in shares for each in share]
    assert (len(shares), len({len(share) for share in shares})) == (ranks, 1)
    assert sorted(at for share in shares for each in share for at in each) == list(range(len(items)))
    for each in packs:
        stems = sum(item.stem for at, item in enumerate(each) if at == 0 or each[at - 1].prompt != item.prompt)
        assert len(each) <= 1 or stems + sum(item.rest for item in each) <= budget


@pytest.mark.parametrize(("ranks", "sizes"), [(1, [32]), (2, [16] * 2), (4, [8] * 4), (8, [4] * 8), (32, [1] * 32)])
def test_groups_are_cut_only_to_give_every_rank_work(ranks, sizes):
    shares = pack_by_prefix([PackingUnit(prompt, 100, 32) for prompt in range(4) for _ in range(8)], ranks, 4096)
    assert [len(each) for share in shares for each in share] == sizes


def test_the_heads_gradient_gains_no_error_from_being_summed_over_slices(monkeypatch):
    monkeypatch.setitem(outputs.LOGITS_AT_ONCE, DEVICE.type, 4 * 50)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(count, 8, device=DEVICE).bfloat16() / 4 for count in (1024, 50))
    targets = torch.randint(50, (1024,), device=DEVICE)
    scales = torch.ones(1024, device=DEVICE)

    def gradient(dtype):
        leaf = weight.to(dtype, copy=True).requires_grad_()
        fused_logprobs.scores(hidden.to(dtype), leaf, targets, scales, False)[:, 0].sum().backward()
        return leaf.grad.float()

    exact = gradient(torch.float32)
    assert (gradient(torch.bfloat16) - exact).norm() / exact.norm() < 0.005  # Summed in bfloat16, it is over 0.01.


@pytest.mark.parametrize(
    ("prompt", "completion", "count", "budget", "shares"),
    [(110, 300, 8, 4096, True), (100, 8000, 2, 32768, False), (100, 8000, 2, 16150, True), (110, 300, 1, 4096, False)],
    ids=["short completions", "long completions", "packed for sharing", "nothing to share"],
)
def test_megatron_gives_up_the_faster_attention_only_where_sharing_pays(prompt, completion, count, budget, shares):
    config = BackendConfig("", "bfloat16", True, Training(maxTokensPerDevice=budget), shares_prompts=True)
    sharing = PrefixSharingPolicy(AutoConfig.for_model(**SHAPES["qwen2.5-1.5b"]), config, alternative=True)
    assert sharing.pays([Sample([1] * prompt, Completion([2] * completion, []))] * count) == shares


def test_groups_that_would_half_fill_a_pack_each_are_parted_to_save_passes():
    items = [PackingUnit(prompt, 110, 300) for prompt in range(16) for _ in range(8)]
    (packs,) = pack_by_prefix(items, 1, 4096)
    assert len(packs) == 11
