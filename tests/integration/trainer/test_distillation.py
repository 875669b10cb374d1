"""Both forms of distillation on real ranks, beside plain PyTorch. The teacher's scores are computed in the test."""

from dataclasses import replace

import pytest
import torch

from nrl_trainer.driver.teachers import Teachers
from nrl_trainer.engines import scores
from nrl_trainer.rewards.auxiliary_client import AuxiliaryResponse
from tests.integration.trainer.test_learner import SMALL_PACKS, examples, experience, said
from tests.support.common import tiny_model
from tests.support.trainer import naive
from tests.support.trainer.models import VOCABULARY
from tests.support.trainer.world import label

pytestmark = [pytest.mark.parity, pytest.mark.slow]
WEIGHT = 0.3


class LocalTeacher:
    """A stand-in for the transport to a teacher's engines."""

    def __init__(self, model):
        self.model = model

    def exchange(self, requests):
        yield
        with torch.no_grad():
            logits = [self.model(torch.tensor([request.prompt])).logits[0] for request in requests]
        return [AuxiliaryResponse(scores=result.scores) for result in map(scores.from_logits, logits, requests)]


def all_logprobs(model, sample):
    """At a temperature of 1, as [loss token, vocabulary]."""
    rows = naive.logits(model, sample.prompt, sample.completion.tokens).log_softmax(-1)
    return rows[torch.tensor(sample.completion.loss_mask)]


def at_temperature(groups, temperature):
    def changed(episode):
        (sample,) = episode.samples
        return replace(
            episode, samples=(replace(sample, completion=replace(sample.completion, temperature=temperature)),)
        )

    return [replace(group, episodes=list(map(changed, group.episodes))) for group in groups]


@pytest.mark.parametrize(("top_k", "temperature"), [(None, 1.0), (None, 0.7), (5, 0.7)])
@pytest.mark.parametrize(("backend", "layout"), [("fsdp", {"context": 2}), ("megatron", {"tensor": 2})], ids=label)
def test_the_teachers_term_joins_the_rewards_and_the_experts(
    world, model, tmp_path, backend, layout, top_k, temperature
):
    """A third of the teacher's tokens are unknown to the policy, and some of each completion are a tool's."""
    teacher = naive.load(tiny_model(tmp_path, vocab_size=VOCABULARY * 3 // 2)).requires_grad_(False)
    policy = naive.load(model("llama"))
    groups = at_temperature(experience(0), temperature)
    terms = []
    log_ratios = []
    for group in groups:
        for episode in group.episodes:
            (sample,) = episode.samples
            tokens = torch.tensor(sample.completion.tokens)[torch.tensor(sample.completion.loss_mask), None]
            ours = all_logprobs(policy, sample)
            theirs = all_logprobs(teacher, sample)
            log_ratios.append((ours.gather(1, tokens) - theirs.gather(1, tokens))[:, 0].detach())
            advantage = episode.reward - sum(group.rewards) / len(group.rewards)
            logprobs, _ = said(policy, sample)
            if top_k:
                is_likely = (theirs >= theirs.topk(top_k).values[:, -1:])[:, :VOCABULARY]
                known = theirs[:, :VOCABULARY]
                terms.append(-advantage * logprobs + WEIGHT * (is_likely * known.exp() * (known - ours)).sum(1))
            else:
                terms.append(-(advantage - WEIGHT * log_ratios[-1]) * logprobs)
    demonstrated = torch.cat([said(policy, *example.samples)[0] for example in examples(5, 1)])
    loss = 0.75 * torch.cat(terms).mean() - 0.25 * demonstrated.mean()
    loss.backward()
    grad_norm = naive.norm({name: weight.grad for name, weight in policy.named_parameters()})

    algorithm = {"name": "distill", "advantage": "group-centered", "loss": "reinforce", "expert": {"share": 0.25}}
    changes = {
        "algorithm": algorithm | {"teacher": "large", "teacherTopK": top_k, "teacherWeight": WEIGHT},
        "auxiliaryModels": [{"name": "large", "model": "org/large"}],
        "data": {"expert": {"path": "a"}},
        "training": SMALL_PACKS,
        "cluster": {"auxiliary": {}},
    }
    trainer = world.trainer(model("llama"), 2, backend, layout, **changes)
    scored = Teachers(trainer.spec, {"large": LocalTeacher(teacher)}, VOCABULARY).score(groups)
    metrics = trainer.step(scored, examples(5, 1))
    expected = [loss.item(), grad_norm, torch.cat(log_ratios).mean().item()]
    assert [metrics["loss"], metrics["gradNorm"], metrics["teacherKl"]] == pytest.approx(expected, rel=1e-3)
