"""All that a rank does on a GPU, in the order of a run. Each stage is held against float32 on the CPU."""

import shutil
from dataclasses import dataclass, field, replace
from itertools import chain

import pytest
import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict

from nrl_trainer.actors.calls import gather
from nrl_trainer.algorithms.objectives import ValueObjective
from nrl_trainer.backends.protocol import CheckpointContents
from nrl_trainer.devices import DTYPES
from tests.gpu import probes
from tests.support.trainer import naive
from tests.support.trainer.batches import TEMPERATURE, groups, samples
from tests.support.trainer.world import assemble

LR = 1e-3
LORA = {"rank": 4, "alpha": 32}
# Triton's interpreter takes a tenth of a second for each token that Transformer Engine sends to the experts.
GROUPS = groups()[:1]
SAMPLES = samples(GROUPS)
LARGE_GPU = 80 * 2**30


@dataclass(frozen=True)
class Case:
    backend: str
    model: str
    dtype: str = "bfloat16"
    ranks: int = 1
    layout: dict = field(default_factory=dict)
    training: dict = field(default_factory=dict)
    lora: bool = False
    critic: bool = False
    gpu_bytes: int | None = None  # Without it, the plan that needs the least memory.

    @property
    def logprob_error(self):
        """The bound on the mean. Among these models' larger logits, bfloat16 has steps of 0.008 to 0.016 at T = 1."""
        return 1e-5 if self.dtype == "float32" else 0.03

    @property
    def gradient_error(self):
        """The relative bound, over all weights. Each of some 40 roundings to bfloat16 along the way adds up to 0.4%."""
        return 1e-5 if self.dtype == "float32" else 0.04


def case(name, *arguments, slow=True, **options):
    return pytest.param(Case(*arguments, **options), id=name, marks=[pytest.mark.slow] if slow else [])


RECOMPUTE = {"recomputeActivations": True}
# Ranks are slow to start, so those of one size come together.
CASES = [
    case("fsdp-dense", "fsdp", "qwen2", gpu_bytes=LARGE_GPU, slow=False),
    case("fsdp-moe", "fsdp", "qwen3_moe", slow=False),
    case("fsdp-lora", "fsdp", "qwen3", lora=True, training=RECOMPUTE),
    case("fsdp-critic", "fsdp", "mistral", critic=True, training={"offload": True}),
    case("fsdp-float32", "fsdp", "mistral", "float32"),
    case("megatron-dense", "megatron", "qwen3", gpu_bytes=LARGE_GPU, slow=False),
    case("megatron-unshared", "megatron", "qwen2", training={"sharePrompts": False} | RECOMPUTE),
    case("megatron-moe", "megatron", "qwen3_moe"),
    case("megatron-critic", "megatron", "llama", critic=True, training={"offload": True}),
    case("megatron-lora", "megatron", "qwen3", lora=True, training=RECOMPUTE),
    case("megatron-float32", "megatron", "qwen2", "float32"),
    case("fsdp-2-dense", "fsdp", "qwen2", ranks=2, gpu_bytes=LARGE_GPU),
    case("fsdp-2-moe-float32", "fsdp", "qwen3_moe", "float32", ranks=2),
    case("fsdp-2-lora", "fsdp", "llama", ranks=2, lora=True),
    case("fsdp-2-context-critic", "fsdp", "qwen3", ranks=2, layout={"context": 2}, critic=True),
    case("megatron-2-data", "megatron", "qwen2", ranks=2),
    case("megatron-2-tensor-critic", "megatron", "qwen3", ranks=2, layout={"tensor": 2}, critic=True),
    case("megatron-2-pipeline", "megatron", "llama", ranks=2, layout={"pipeline": 2}),
    case("megatron-2-experts-float32", "megatron", "qwen3_moe", "float32", 2, {"tensor": 2, "expert": 2}),
]


@pytest.mark.parametrize("case", CASES)
def test_a_ranks_whole_life(world, model, tmp_path, case):
    lifecycle = RankLifecycle(world, model(case.model), case)
    lifecycle.check_the_reference()
    lifecycle.check_the_first_update()
    if case.critic:
        lifecycle.check_the_critics_first_update()
    lifecycle.check_the_weight_sync()
    lifecycle.check_the_offload()
    lifecycle.check_the_updated_policy(tmp_path / "export")
    lifecycle.check_resuming(tmp_path / "checkpoint")


class RankLifecycle:
    def __init__(self, world, path, case):
        self.world = world
        self.path = path
        self.case = case
        self.contents = CheckpointContents(updates=1, critic_updates=1 if case.critic else None, reference=True)
        self.trainer = self.start()

    def start(self):
        case = self.case
        return self.world.trainer(
            self.path,
            case.ranks,
            case.backend,
            case.layout,
            gpu_bytes=case.gpu_bytes,
            model={"dtype": case.dtype} | ({"lora": LORA} if case.lora else {}),
            algorithm={"name": "ppo" if case.critic else "grpo", "kl": {"coefficient": 0.1}},
            # Two micro-batches, of which one shares its prompt. Nothing is clipped.
            training={"learningRate": LR, "maxGradNorm": 1e6, "maxTokensPerDevice": 24} | case.training,
        )

    def check_the_reference(self):
        self.reference = self.compute_logprobs("reference")
        assert mean_gap(self.reference, cpu_logprobs(naive.load(self.path))) < self.case.logprob_error

    def check_the_first_update(self):
        """The policy is still the reference, so the KL term has no gradient."""
        before = under_prefix(self.state(CheckpointContents()), "weight/")
        loss, gradients = self.cpu_gradients(before)
        update = self.learn_policy()
        assert update.loss == pytest.approx(loss, abs=1e-6)
        assert update.grad_norm == pytest.approx(naive.norm(gradients), rel=self.case.gradient_error)
        self.check_adams_first_step(self.state(CheckpointContents(updates=1)), "", before, gradients)

    def check_the_critics_first_update(self):
        """Its head begins as zero, so only that has a gradient. Each return is 1."""
        before = under_prefix(self.state(CheckpointContents(critic_updates=0)), "critic/weight/")
        stock = naive.load(self.path).model
        with torch.no_grad():
            hidden = torch.cat([cpu_hidden(stock, weighted.sample) for weighted in SAMPLES])
        gradients = {name: torch.zeros_like(weight) for name, weight in before.items()}
        gradients["score.weight"] = -hidden.mean(0, keepdim=True)
        self.learn_critic()
        state = self.state(self.contents)
        self.check_adams_first_step(state, "critic/", before, gradients)
        values = {"all": torch.tensor([*chain(*self.compute_logprobs("critic"))])}
        assert relative_gap(values, {"all": hidden @ state["critic/weight/score.weight"][0]}) < self.case.gradient_error

    def check_adams_first_step(self, state, prefix, before, gradients):
        """Its first moment shows the gradient. Given that, the rest is float32 arithmetic in any precision."""
        applied = {name: mean / 0.1 for name, mean in under_prefix(state, f"{prefix}exp_avg/").items()}
        assert relative_gap(applied, gradients) < self.case.gradient_error
        squares = {name: 0.001 * gradient.square() for name, gradient in applied.items()}
        torch.testing.assert_close(under_prefix(state, f"{prefix}exp_avg_sq/"), squares, rtol=1e-4, atol=1e-20)
        weights = {name: before[name] - LR * gradient / (gradient.abs() + 1e-8) for name, gradient in applied.items()}
        torch.testing.assert_close(under_prefix(state, f"{prefix}weight/"), weights, rtol=1e-6, atol=LR * 1e-4)

    def check_the_weight_sync(self):
        """This process takes the engines' place, and reads each rank's buckets by CUDA IPC."""
        weights = under_prefix(self.state(CheckpointContents()), "weight/")
        ranks = self.trainer.train_group.workers
        gather(rank.offload.remote(weights=False) for rank in ranks)
        gather(rank.begin_sync.remote(True) for rank in ranks)
        received = [{} for _ in ranks]
        for index, bucket in enumerate(gather([ranks[0].buckets.remote()])[0]):
            handles = gather(rank.share_bucket.remote(index, 1) for rank in ranks)
            for number, (handle,) in enumerate(handles):
                received[number] |= bucket.weights(handle.open(torch.device("cuda", number)).cpu())
        gather(rank.end_sync.remote() for rank in ranks)

        self.synced = received[0]
        torch.testing.assert_close(received[-1], self.synced, rtol=0, atol=0)
        expected = {name: weight.to(DTYPES[self.case.dtype]) for name, weight in weights.items()}
        torch.testing.assert_close(self.synced, expected, rtol=0, atol=0)

    def check_the_offload(self):
        """The weights and both of Adam's moments leave the device, and come back with every bit."""
        state = self.state(CheckpointContents(updates=1))
        self.learn_policy(lr=None)
        resident = sum(self.trainer.each(probes.bytes_on_device))
        self.offload()
        freed = resident - sum(self.trainer.each(probes.bytes_on_device))
        offloaded_already = self.trainer.spec.training.offload
        assert freed >= sum(
            tensor.nbytes for tensor in (under_prefix(state, "weight/") if offloaded_already else state).values()
        )
        torch.testing.assert_close(self.state(CheckpointContents(updates=1)), state, rtol=0, atol=0)

    def check_the_updated_policy(self, folder):
        """The export is what the engines got, with any adapter merged, and the policy computes with those weights."""
        self.offload()
        folder.mkdir()
        self.trainer.train_group.export(folder)
        if self.case.lora:
            torch.testing.assert_close(naive.stored(folder), self.cpu_merged(), rtol=0, atol=1e-7)
        else:
            torch.testing.assert_close(naive.stored(folder), self.synced, rtol=0, atol=0)
        shutil.copy(self.path / "config.json", folder)
        stock = (
            self.cpu_adapted(under_prefix(self.state(CheckpointContents()), "weight/"))
            if self.case.lora
            else naive.load(folder)
        )
        self.offload()
        assert self.compute_logprobs("reference") == self.reference
        policy = self.compute_logprobs("policy")
        assert mean_gap(policy, cpu_logprobs(stock)) < self.case.logprob_error
        assert mean_gap(policy, self.reference) > 3 * self.case.logprob_error

    def check_resuming(self, folder):
        """It saves while offloaded, as a colocated run does, and learns on while the writer works."""
        self.offload()
        self.trainer.train_group.begin_save(folder, self.contents, len, copy=True)
        uninterrupted = self.second_step()
        assert self.trainer.train_group.save_result(wait=True).error is None
        self.trainer = self.start()
        self.trainer.train_group.load(folder, self.contents)
        torch.testing.assert_close(self.second_step(), uninterrupted, rtol=0, atol=0)

    def second_step(self):
        self.learn_policy()
        if self.case.critic:
            self.learn_critic()
        return self.state(self.contents)

    def compute_logprobs(self, role):
        return self.trainer.train_group.compute_logprobs([weighted.sample for weighted in SAMPLES], role)

    def learn_policy(self, lr=LR):
        batch = [
            replace(weighted, ref_logprobs=logprobs) for weighted, logprobs in zip(SAMPLES, self.reference, strict=True)
        ]
        return self.trainer.train_group.train_step(batch, self.trainer.learner.policy_gradient_objective(), lr)

    def learn_critic(self):
        batch = [
            replace(weighted, old_values=values, returns=[1.0] * len(values))
            for weighted, values in zip(SAMPLES, self.compute_logprobs("critic"), strict=True)
        ]
        self.trainer.train_group.train_step(batch, ValueObjective(clip=0.2), LR, role="critic")

    def offload(self):
        gather(rank.offload.remote(weights=True) for rank in self.trainer.train_group.workers)

    def state(self, contents):
        return assemble(chain(*self.trainer.each(probes.state, contents)))

    def cpu_adapted(self, adapters):
        config = LoraConfig(r=LORA["rank"], lora_alpha=LORA["alpha"], target_modules="all-linear")
        adapted = get_peft_model(naive.load(self.path), config)
        assert not set_peft_model_state_dict(adapted, adapters).unexpected_keys
        return adapted

    def cpu_merged(self):
        """The frozen weights are rounded to the precision that the rank computes in, and the sums are not."""
        adapted = self.cpu_adapted(under_prefix(self.state(CheckpointContents()), "weight/"))
        for weight in adapted.parameters():
            if not weight.requires_grad:
                weight.copy_(weight.to(DTYPES[self.case.dtype]))
        merged = adapted.merge_and_unload().state_dict()
        return {name: merged[name] for name in naive.stored(self.path)}

    def cpu_gradients(self, weights):
        if not self.case.lora:
            return naive.loss_and_gradients(self.path, GROUPS, TEMPERATURE)
        adapted = self.cpu_adapted(weights)
        loss = naive.loss(adapted, GROUPS, TEMPERATURE)
        loss.backward()
        trainable = {name: parameter for name, parameter in adapted.named_parameters() if parameter.requires_grad}
        return loss.item(), {name.replace(".default", ""): parameter.grad for name, parameter in trainable.items()}


def under_prefix(state, prefix):
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


@torch.no_grad()
def cpu_logprobs(stock):
    return [
        naive.logprobs(stock, weighted.sample.prompt, weighted.sample.completion.tokens, TEMPERATURE).tolist()
        for weighted in SAMPLES
    ]


def cpu_hidden(stock, sample):
    """The last hidden state before each token of the completion."""
    hidden = stock(torch.tensor([[*sample.prompt, *sample.completion.tokens]])).last_hidden_state
    return hidden[0, len(sample.prompt) - 1 : -1]


def mean_gap(actual, expected):
    return (torch.tensor([*chain(*actual)]) - torch.tensor([*chain(*expected)])).abs().mean().item()


def relative_gap(actual, expected):
    assert actual.keys() == expected.keys()
    return naive.norm({name: actual[name] - expected[name] for name in expected}) / naive.norm(expected)
