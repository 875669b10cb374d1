"""Whole steps of each kind of algorithm on real ranks, beside plain transformers with a sample at a time."""

import copy
import math
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from nrl_trainer.backends.protocol import CheckpointContents
from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.experience import Episode, Example, Group, Prompt
from nrl_trainer.samples import Completion, Sample
from tests.support.common import tiny_model
from tests.support.trainer import naive
from tests.support.trainer.batches import TEMPERATURE, groups
from tests.support.trainer.world import label

pytestmark = pytest.mark.parity
layouts = pytest.mark.parametrize(
    ("ranks", "backend", "layout"),
    [
        pytest.param(1, "fsdp", {}, marks=pytest.mark.slow),
        (2, "fsdp", {"context": 2}),
        pytest.param(2, "fsdp", {}, marks=pytest.mark.slow),
        pytest.param(2, "megatron", {"tensor": 2}, marks=pytest.mark.slow),
        pytest.param(2, "megatron", {"pipeline": 2}, marks=pytest.mark.slow),
        pytest.param(2, "megatron", {}, marks=pytest.mark.slow),
    ],
    ids=label,
)
SMALL_PACKS = {"maxTokensPerDevice": 30}


def sample(prompt, tokens, temperature=1.0):
    """Some of its tokens are a tool's."""
    chance = random.Random(repr(tokens))
    own = [True, *(chance.random() < 0.7 for _ in tokens[1:])]
    return Sample(prompt, Completion(tokens, [-5.0] * len(tokens), temperature=temperature, loss_mask=own))


def experience(seed):
    return [
        Group(
            Prompt("", "", prompt, {}),
            [
                Episode((sample(prompt, t, TEMPERATURE),), "", reward=r)
                for t, r in zip(completions, rewards, strict=True)
            ],
        )
        for prompt, completions, rewards in groups(seed)
    ]


def examples(seed, sides):
    return [
        Example("", tuple(sample(prompt, tokens) for tokens in completions[:sides]))
        for prompt, completions, _ in groups(seed)
    ]


def said(model, item):
    """The log-probs and entropies of a sample's own tokens."""
    every = (naive.logits(model, item.prompt, item.completion.tokens) / item.completion.temperature).log_softmax(-1)
    own = torch.tensor(item.completion.loss_mask)
    return every[range(len(every)), item.completion.tokens][own], -(every.exp() * every).sum(-1)[own]


class Plain:
    def __init__(self, model, rate=1e-3):
        self.model = model
        self.adam = torch.optim.Adam(model.parameters(), lr=rate)

    def update(self, loss):
        self.adam.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self.adam.step()
        return [loss.item(), norm.item()]


def steps(trainer, batches, names=("loss", "gradNorm")):
    rows = [trainer.step(*batch) for batch in batches]
    return torch.tensor([[row[name] for name in names] for row in rows])


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, torch.tensor(theirs).view_as(ours), rtol=2e-3, atol=2e-5)


@layouts
def test_dpo(world, model, ranks, backend, layout):
    plain = Plain(naive.load(model("qwen2")))
    reference = naive.load(model("qwen2"))
    expected = []
    for seed in (0, 0, 1):
        ratios = [
            [said(plain.model, side)[0].sum() - said(reference, side)[0].sum().detach() for side in example.samples]
            for example in examples(seed, 2)
        ]
        margins = 0.3 * torch.stack([chosen - rejected for chosen, rejected in ratios])
        expected.append(plain.update(-(0.9 * margins.sigmoid().log() + 0.1 * (-margins).sigmoid().log()).mean()))
    algorithm = {"name": "dpo", "beta": 0.3, "labelSmoothing": 0.1}
    trainer = world.trainer(model("qwen2"), ranks, backend, layout, algorithm=algorithm, training=SMALL_PACKS)
    rows = steps(trainer, [([], examples(seed, 2)) for seed in (0, 0, 1)], ("loss", "gradNorm", "accuracy"))
    assert_close(rows[:, :2], expected)
    assert rows[:2, 2].tolist() == [0.5, 1]


@layouts
def test_gspo_with_two_passes_kl_entropy_and_an_expert(world, model, ranks, backend, layout):
    plain = Plain(naive.load(model("llama")))
    reference = naive.load(model("llama"))
    expected = []
    for seed in range(2):
        old = copy.deepcopy(plain.model)
        rows = []
        for _ in range(2):
            terms = []
            entropies = []
            for group in experience(seed):
                rewards = torch.tensor(group.rewards, dtype=torch.float64)
                for episode, gain in zip(
                    group.episodes, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True
                ):
                    (now, entropy) = said(plain.model, *episode.samples)
                    (then, _) = said(old, *episode.samples)
                    ratio = (now - then.detach()).mean().exp()
                    apart = said(reference, *episode.samples)[0].detach() - now
                    surrogate = torch.minimum(ratio * gain, ratio.clamp(0.9, 1.1) * gain)
                    terms.append(-surrogate + 0.5 * (apart.exp() - 1 - apart).mean() - 0.2 * entropy.mean())
                    entropies.append(entropy)
            shown = torch.cat([said(plain.model, *example.samples)[0] for example in examples(seed + 5, 1)])
            loss = 0.75 * torch.stack(terms).mean() - 0.25 * shown.mean()
            rows.append([*plain.update(loss), torch.cat(entropies).mean().item()])
        expected.append(torch.tensor(rows).mean(0).tolist())
    algorithm = {
        "name": "gspo",
        "clip": {"low": 0.1, "high": 0.1},
        "updates": {"passes": 2, "miniBatches": 1},
        "entropyBonus": 0.2,
        "kl": {"coefficient": 0.5},
        "expert": {"share": 0.25},
    }
    changes = {"algorithm": algorithm, "data": {"expert": {"path": "a"}}, "training": SMALL_PACKS}
    trainer = world.trainer(model("llama"), ranks, backend, layout, **changes)
    batches = [(experience(seed), examples(seed + 5, 1)) for seed in range(2)]
    assert_close(steps(trainer, batches, ("loss", "gradNorm", "entropy")), expected)


class Valuer(torch.nn.Module):
    def __init__(self, path):
        super().__init__()
        self.body = naive.load(path).model
        self.head = torch.nn.Parameter(load_file(path / "model.safetensors")[SCORE])

    def forward(self, item):
        hidden = self.body(torch.tensor([[*item.prompt, *item.completion.tokens]])).last_hidden_state[0]
        return (hidden[len(item.prompt) - 1 : -1] @ self.head.T)[torch.tensor(item.completion.loss_mask), 0]


SCORE = "score.weight"


@pytest.fixture(scope="module")
def reward_model(tmp_path_factory):
    """Of another size than the policy, and with a head of its own in place of the output layer."""
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 200, "hidden_size": 32}
    path = tiny_model(tmp_path_factory.mktemp("critic"), **sizes)
    weights = {name: tensor.clone() for name, tensor in load_file(path / "model.safetensors").items()}
    weights[SCORE] = weights.pop("lm_head.weight")[:1].clone()
    save_file(weights, path / "model.safetensors", {"format": "pt"})
    return path


def ppo(critic):
    return {
        "name": "ppo",
        "groupSize": 3,
        "discount": 0.9,
        "gaeLambda": 0.8,
        "kl": {"coefficient": 0.1},
        "critic": {"model": str(critic), "learningRate": 0.002, "warmUpSteps": 1},
    }


@layouts
def test_ppo(world, model, reward_model, ranks, backend, layout):
    plain = Plain(naive.load(model("qwen2")))
    critic = Plain(Valuer(reward_model), 0.002)
    expected = []
    reference = naive.load(model("qwen2"))
    for seed in range(3):
        logprobs = []
        values = []
        gains = []
        for episode in (episode for group in experience(seed) for episode in group.episodes):
            logprobs.append(said(plain.model, *episode.samples)[0])
            values.append(critic.model(*episode.samples))
            rewards = -0.1 * (logprobs[-1] - said(reference, *episode.samples)[0]).detach()
            rewards[-1] += episode.reward
            deltas = rewards + 0.9 * torch.cat([values[-1][1:], torch.zeros(1)]).detach() - values[-1].detach()
            gains += [sum(0.72**later * delta for later, delta in enumerate(deltas[at:])) for at in range(len(deltas))]
        logprobs = torch.cat(logprobs)
        values = torch.cat(values)
        gains = torch.stack(gains)
        loss = -((logprobs - logprobs.detach()).exp() * (gains - gains.mean()) / gains.std(correction=0)).mean()
        valued = critic.update((values - (values.detach() + gains)).square().mean() / 2)
        expected.append([*valued, plain.update(loss)[1] if seed else 0])
    trainer = world.trainer(model("qwen2"), ranks, backend, layout, algorithm=ppo(reward_model), training=SMALL_PACKS)
    rows = steps(trainer, [(experience(seed), []) for seed in range(3)], ("valueLoss", "valueGradNorm", "gradNorm"))
    assert_close(rows, expected)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
def test_offloaded_and_resumed_ppo_has_the_same_bits(world, model, tmp_path, backend):
    """With a reference that only the checkpoint has, and a critic whose values begin at zero."""

    def start(**training):
        algorithm = ppo(model("llama")) | {"updates": {"miniBatches": 2}}
        return world.trainer(
            model("llama"), 2, backend, model={"dtype": "bfloat16"}, algorithm=algorithm, training=training
        )

    batches = [(experience(seed), []) for seed in range(4)]
    names = ("loss", "gradNorm", "valueLoss", "kl")
    trainer = start()
    trainer.state = TrainState(reference="stored")
    assert not trainer.whole(which="critic")[SCORE].any()
    steps(trainer, batches[:2])
    trainer.train_group.snapshot_reference()
    steps(trainer, batches[:1])
    saved_state = trainer.state
    trainer.save(tmp_path, contents := saved_state.contents)
    assert contents == CheckpointContents(updates=4, critic_updates=6, reference=True)
    undisturbed = steps(trainer, batches[2:], names)
    weights = trainer.whole()

    trainer = start(offload=True)
    trainer.train_group.load(tmp_path, contents)
    trainer.state = saved_state
    assert steps(trainer, batches[2:], names).equal(undisturbed)
    torch.testing.assert_close(trainer.whole(), weights, rtol=0, atol=0)
    assert trainer.each(_bytes_on_the_device) == [{"moments": 0, "critic": 0}] * 2
    assert trainer.each(_who_is_on_the_device_in_a_save, contents) == [[["policy"], ["critic"]]] * 2


def _who_is_on_the_device_in_a_save(rank, contents):
    def there(model):
        return any(tensor.untyped_storage().nbytes() for tensor in model.backend.memory().weights)

    return [
        [name for name, model in rank.model_state._models.items() if there(model)]
        for _ in rank.model_state.checkpoint_shards(contents)
    ]


def _bytes_on_the_device(rank):
    from nrl_trainer.backends import optimizer_state

    kinds = {
        "moments": optimizer_state.moments(rank.model_state.policy.optimizers),
        "critic": rank.model_state._models["critic"].backend.memory().weights,
    }
    return {kind: sum(tensor.untyped_storage().nbytes() for tensor in tensors) for kind, tensors in kinds.items()}


@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
def test_after_the_warm_up_it_is_as_if_the_run_began_with_the_warmed_model(world, model, backend):
    plain = Plain(naive.load(model("llama")), 0.01)
    warming = [
        plain.update(-torch.cat([said(plain.model, *example.samples)[0] for example in examples(seed, 1)]).mean())
        for seed in range(2)
    ]
    plain, reference, expected = Plain(plain.model), copy.deepcopy(plain.model), []
    for _ in range(3):
        ratios = [
            [said(plain.model, side)[0].sum() - said(reference, side)[0].sum().detach() for side in example.samples]
            for example in examples(3, 2)
        ]
        expected.append(plain.update(-torch.stack([(0.1 * (a - b)).sigmoid().log() for a, b in ratios]).mean()))
    changes = {"warmUp": {"steps": 2, "learningRate": 0.01}, "data": {"warmUp": {"path": "a"}}}
    trainer = world.trainer(model("llama"), 2, backend, algorithm={"name": "dpo"}, **changes)
    assert_close(steps(trainer, [([], examples(seed, 1)) for seed in range(2)]), warming)
    trainer.train_group.reset_optimizer()
    assert_close(steps(trainer, [([], examples(3, 2))] * 3), expected)


@pytest.mark.parametrize("preset", ["dapo", "gspo", "cispo"])
def test_a_preset_that_bounds_the_ratio_differs_from_an_unbounded_one(world, model, preset):
    def train(**changes):
        algorithm = {"name": preset} | changes
        trainer = world.trainer(model("llama"), algorithm=algorithm, training={"learningRate": 0.03})
        metrics = trainer.step(experience(0))
        return metrics, trainer.state.updates

    bounded, updates = train()
    unbounded, _ = train(clip={"low": 1, "high": 1000})
    assert updates == 4
    assert bounded["clipShare"] > 0
    assert bounded["gradNorm"] != pytest.approx(unbounded["gradNorm"], rel=1e-3)


def test_skipped_updates_are_counted_and_only_three_such_steps_in_a_row_fail(world, model):
    trainer = world.trainer(model("llama"), algorithm={"importanceCap": 2})
    bad = experience(0)
    for index, episode in enumerate(bad[0].episodes):
        first, *others = episode.samples
        completion = replace(first.completion, logprobs=[float("nan"), *first.completion.logprobs[1:]])
        bad[0].episodes[index] = replace(episode, samples=(replace(first, completion=completion), *others))

    rows = [trainer.step(batch) for batch in (bad, bad, experience(1), bad, bad)]
    assert [row["skippedUpdates"] for row in rows] == [1, 1, 0, 1, 1]
    assert ["gradNorm" in row for row in rows] == [False, False, True, False, False]
    assert all(math.isfinite(value) for row in rows for value in row.values())
    assert trainer.state.updates == 1
    with pytest.raises(FloatingPointError, match="no gradient of the policy was finite in 3 steps in a row"):
        trainer.step(bad)
