"""Router replay, with engines whose routers are made to disagree with the trainer's."""

from dataclasses import replace

import pytest
import ray
import torch

from nrl_trainer.backends.protocol import CheckpointContents
from nrl_trainer.driver import worker_configs
from nrl_trainer.engines.route_support import REPLAY_FAMILIES
from nrl_trainer.engines.transformers_engine import TransformersEngine
from nrl_trainer.models import routers
from nrl_trainer.samples import Request
from tests.support.trainer import model_types, naive
from tests.support.trainer.batches import TEMPERATURE, groups, samples, training_sample
from tests.support.trainer.models import EXPERT_FAMILIES, WRAPPERS, of_trained_weights
from tests.support.trainer.world import generate, label

pytestmark = pytest.mark.parity
slow = pytest.mark.slow

PROMPTS = [list(range(3, 12)), [20, 21], [30]]
GROUPS = [[Request(prompt, seed) for seed in range(3)] for prompt in PROMPTS]
REQUESTS = [request for group in GROUPS for request in group]
ROLLOUT = {"engine": "transformers"}


def other_experts(experts):
    """Sends the tokens of the first expert on among the first four, as if their scores had been close."""
    is_moved = (experts == 0).any(1, keepdim=True) & (experts < 4)
    return torch.where(is_moved, (experts + 1) % 4, experts)


class DisagreeingEngine(TransformersEngine):
    def _record_experts(self, layer, experts):
        return super()._record_experts(layer, other_experts(experts))


def disagreeing_rollouts(trainer):
    config = worker_configs.engine_config(trainer.spec, trainer.model, "float32")
    engine = DisagreeingEngine(replace(config, gpu=False, reports_routes=True))
    engine.add_requests({str(index): request for index, request in enumerate(REQUESTS)})
    completions = {}
    while len(completions) < len(REQUESTS):
        completions |= engine.step()
    return [training_sample(request.prompt, completions[str(index)], 1) for index, request in enumerate(REQUESTS)]


def measure(trainer, batch):
    """Returns the metrics of a pass that changes no weight."""
    return trainer.train_group.train_step(batch, trainer.learner.policy_gradient_objective(), None).means


def without_routes(batch):
    return [training_sample(item.sample.prompt, replace(item.sample.completion, routes=None), 1) for item in batch]


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=[slow] * (name != "qwen3_moe")) for name in REPLAY_FAMILIES]
)
def test_replay_closes_the_gap(world, tmp_path, model_type):
    trainer = world.trainer(model_types.build(tmp_path, model_type), rollout=ROLLOUT)
    batch = disagreeing_rollouts(trainer)
    replayed = measure(trainer, batch)
    assert replayed["logprobGap"] < 1e-5
    assert 0 < replayed["routeMismatchShare"] < 1
    own = measure(trainer, without_routes(batch))
    assert own["logprobGap"] > 1e-3
    assert "routeMismatchShare" not in own


@slow
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_megatron_replays_with_its_fastest_layers(world, model, name):
    trainer = world.trainer(model(name), backend="megatron", rollout=ROLLOUT, model={"dtype": "bfloat16"})
    batch = disagreeing_rollouts(trainer)
    replayed = measure(trainer, batch)
    assert replayed["routeMismatchShare"] > 0.1
    assert replayed["logprobGap"] < measure(trainer, without_routes(batch))["logprobGap"] / 2


def test_the_field_turns_it_off(world, model):
    trainer = world.trainer(model("qwen3_moe"), rollout=ROLLOUT, training={"routerReplay": False})
    assert not worker_configs.engine_config(trainer.spec, trainer.model, "float32").reports_routes
    assert measure(trainer, disagreeing_rollouts(trainer))["logprobGap"] > 1e-3


def gradients_under_replay(path, batch, folder):
    """Those of transformers' model, a sample at a time, with each sample's routes."""
    stock = naive.load(path)
    current = {}
    routers.intercept(stock, lambda layer, _: current["routes"][:, layer].long())
    for item in batch:
        completion = item.sample.completion
        shape = (-1, completion.routes.num_layers, completion.routes.top_k)
        current["routes"] = torch.frombuffer(bytearray(completion.routes.data), dtype=torch.int16).view(shape)
        inputs = torch.tensor([[*item.sample.prompt, *completion.tokens[:-1]]])
        logits = stock(input_ids=inputs).logits[0, -len(completion.tokens) :] / TEMPERATURE
        (-item.loss_weight * logits.log_softmax(-1)[range(len(logits)), completion.tokens].sum()).backward()
    for parameter in stock.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    stock.save_pretrained(folder)
    return of_trained_weights(naive.stored(folder))


@pytest.mark.parametrize(
    ("name", "backend", "ranks", "layout"),
    [
        pytest.param("some-experts", "megatron", 2, {"tensor": 2, "expert": 2}, marks=slow),
        pytest.param("qwen3_moe", "megatron", 2, {"pipeline": 2}, marks=slow),
        pytest.param("four-layers-of-experts", "megatron", 2, {"pipeline": 2, "virtualStages": 2}, marks=slow),
        *(
            pytest.param(name, "megatron", 2, {"expert": 2}, marks=slow)
            for name in EXPERT_FAMILIES
            if name not in WRAPPERS
        ),
        pytest.param("deepseek_v3", "megatron", 2, {"tensor": 2, "expert": 2}, marks=slow),
        pytest.param("qwen3_moe", "megatron", 1, {}, marks=slow),
        pytest.param("qwen3_moe", "fsdp", 2, {"context": 2}, marks=slow),
        pytest.param("some-experts", "fsdp", 2, {}, marks=slow),
    ],
    ids=label,
)
def test_routes_follow_any_layout_and_recomputation(world, model, tmp_path, name, backend, ranks, layout):
    training = {"recomputeActivations": True, "maxTokensPerDevice": 30}
    trainer = world.trainer(model(name), ranks, backend, layout, rollout=ROLLOUT, training=training)
    batch = disagreeing_rollouts(trainer)
    assert measure(trainer, batch)["logprobGap"] < 1e-5
    trainer.backward(batch)
    expected = gradients_under_replay(model(name), batch, tmp_path)
    torch.testing.assert_close(of_trained_weights(trainer.whole("grad")), expected, rtol=1e-4, atol=1e-5)


@slow
def test_the_reference_chooses_its_own_experts(world, model):
    trainer = world.trainer(model("qwen3_moe"), rollout=ROLLOUT, algorithm={"kl": {"coefficient": 0.1}})
    batch = disagreeing_rollouts(trainer)
    with_routes, plain = ([item.sample for item in items] for items in (batch, without_routes(batch)))
    reference = trainer.train_group.compute_logprobs(with_routes, "reference")
    assert reference == trainer.train_group.compute_logprobs(plain, "policy")
    assert reference != trainer.train_group.compute_logprobs(with_routes, "policy")


def disturb_routers(worker):
    """Runs in the engine's actor, and has vLLM's routers choose otherwise, while they still weigh as they should."""

    def disturb(model):
        for module in model.modules():
            if router := getattr(module, "router", None):

                def route(hidden_states, router_logits, indices_type, own=router._compute_routing, **options):
                    experts = other_experts(own(hidden_states, router_logits, indices_type, **options)[1])
                    return router_logits.float().gather(1, experts.long()).softmax(-1), experts

                router._compute_routing = route

    worker.engine_loop.call(worker.engine_loop.engine._llm.apply_model, disturb)


@slow
def test_vllm_reports_the_routes_of_whole_samples(world, model, tmp_path):
    rollout = {"engine": "vllm", "engineArgs": {"max_num_batched_tokens": 32, "max_num_seqs": 16}}
    trainer = world.trainer(model("qwen3_moe"), rollout=rollout)
    requests = [Request([3 + index % 40 for index in range(70)], seed) for seed in range(3)] + REQUESTS
    with trainer.engines(tmp_path) as (rollouts, weights):
        weights.update_engines(rollouts.engines, 0)
        ray.get(rollouts.engines[0].__ray_call__.remote(disturb_routers))
        (completions,) = generate(rollouts, [requests])
        weights.offload_engines(rollouts.engines)
    batch = [training_sample(request.prompt, done, 1) for request, done in zip(requests, completions, strict=True)]
    assert measure(trainer, batch)["logprobGap"] < 1e-5
    assert measure(trainer, without_routes(batch))["logprobGap"] > 1e-3


@pytest.mark.parametrize(("backend", "ranks"), [("fsdp", 1), pytest.param("megatron", 2, marks=slow)])
def test_a_frozen_router_stays_even_with_momentum_from_before(world, model, tmp_path, backend, ranks):
    trainer = world.trainer(model("qwen3_moe"), ranks, backend)
    trainer.learn(samples(groups()))
    trainer.save(tmp_path, CheckpointContents(updates=1))
    trainer = world.trainer(model("qwen3_moe"), ranks, backend, training={"freezeRouter": True})
    trainer.train_group.load(tmp_path, CheckpointContents(updates=1))
    before = trainer.whole()
    trainer.learn(samples(groups()))
    unchanged = {name for name, weight in trainer.whole().items() if weight.equal(before[name])}
    assert unchanged == {f"model.layers.{layer}.mlp.gate.weight" for layer in range(2)}
