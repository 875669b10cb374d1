"""The recipes of verl and NeMo-RL on a tiny model, beside plain PyTorch statements of them.

Each statement has the recipe's own constants, and none from our manifest. It learns from the completions that the run
sampled. Only the sizes and the peak learning rate are changed on both sides.
"""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from nrl_trainer.actors.train_group import TrainGroup
from nrl_trainer.driver.learner import Learner
from tests.support.common import write_rows
from tests.support.example_launching import copy_example, launch
from tests.support.trainer import in_process, naive
from tests.support.trainer.in_process import column
from tests.support.trainer.taught_models import taught_model

pytestmark = pytest.mark.slow
DAPO = "recipes/verl-dapo-32b.yaml"
GRPO = "recipes/nemo-rl-grpo-math-1b.yaml"
PEAK_LR = 0.02
MAX_NEW_TOKENS = 10
QUESTIONS = {"0+1?": "1", "1+1?": "2", "1+0?": "1", "2+0?": "2", "4+5?": "9", "what is the sum 0+2?": "2"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The model guesses 1 or 2, and so never solves one of the rows. Some guesses come near the limit on length."""
    folder = tmp_path_factory.mktemp("recipes")
    guesses = ["1", "2", "it is 1", "so it is 2", "maybe so 1", "surely 2"]
    taught_model(folder / "model", [(question, guess) for question in QUESTIONS for guess in guesses])
    rows = [{"problem": question, "expected_answer": answer} for question, answer in QUESTIONS.items()]
    write_rows(folder / "rows.jsonl", rows * 4)
    return folder


def small(name, **changes):
    rows = {
        "path": "rows.jsonl",
        "split": None,
        "promptTemplate": "{problem}",
        "columns": {"answer": "expected_answer"},
    }
    document = in_process.example(name, model={"name": "model"}, rollout={"maxNewTokens": MAX_NEW_TOKENS})
    document["data"]["train"] |= rows
    document["data"]["eval"][0] |= rows | {"maxRows": 4}
    document["training"] |= {"learningRate": PEAK_LR, "parallelism": None}
    for section, fields in changes.items():
        document[section] |= fields
    return document


@contextmanager
def recorded_steps():
    """Yields a list that gets each step's groups, and for each of its updates the completions that it had."""
    steps = []
    train = Learner.train
    train_step = TrainGroup.train_step

    def record_step(learner, groups, *arguments):
        steps.append((groups, []))
        return train(learner, groups, *arguments)

    def record_update(train_group, samples, *arguments):
        steps[-1][1].append({id(training_sample.sample) for training_sample in samples})
        return train_step(train_group, samples, *arguments)

    with mock.patch.object(Learner, "train", record_step), mock.patch.object(TrainGroup, "train_step", record_update):
        yield steps


def logprobs(model, episode):
    (sample,) = episode.samples
    return naive.logprobs(model, sample.prompt, sample.completion.tokens, temperature=1)


def update(model, adam, loss):
    adam.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    adam.step()
    return [loss.item(), norm.item()]


def assert_same_training(directory, folder, model, rows):
    ours = torch.tensor([column(directory, "loss"), column(directory, "gradNorm")]).T
    torch.testing.assert_close(ours, torch.tensor(rows), rtol=1e-3, atol=1e-4)
    before = naive.stored(folder / "model")
    trained = naive.stored(directory.model)
    changes = {name: weight.detach() - before[name] for name, weight in model.named_parameters()}
    errors = {name: trained[name] - before[name] - change for name, change in changes.items()}
    assert naive.norm(errors) < 5e-4 * naive.norm(changes)


def test_dapo_trains_as_verls_recipe_says(folder, tmp_path):
    algorithm = {"groupSize": 6, "roundSize": 12, "updates": {"miniBatchSize": 2}}
    document = small(DAPO, algorithm=algorithm, training={"batchSize": 4}, data={"maxPromptTokens": 16})
    with recorded_steps() as steps:
        directory = in_process.train(document, tmp_path, folder)

    model = naive.load(folder / "model")
    adam = torch.optim.AdamW(model.parameters(), lr=PEAK_LR, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(adam, lambda step: min(1, step / 10))
    rows = []
    for groups, updates in steps:
        assert len(groups) == 4
        assert all({episode.parts["math"] for episode in group.episodes} == {0, 1} for group in groups)
        old_model = copy.deepcopy(model).requires_grad_(False)
        results = []
        for sample_ids in updates:
            mini_batch = [group for group in groups if id(group.episodes[0].samples[0]) in sample_ids]
            assert len(mini_batch) == 2
            terms = []
            for group in mini_batch:
                is_right = torch.tensor([episode.parts["math"] for episode in group.episodes])
                lengths = torch.tensor([episode.num_loss_tokens for episode in group.episodes])
                buffer = MAX_NEW_TOKENS * 4096 / 20480
                scores = 2 * is_right - 1 - ((lengths - (MAX_NEW_TOKENS - buffer)) / buffer).clamp(min=0)
                advantages = (scores - scores.mean()) / (scores.std() + 1e-6)
                for episode, advantage in zip(group.episodes, advantages, strict=True):
                    ratios = (logprobs(model, episode) - logprobs(old_model, episode)).exp()
                    losses = torch.maximum(-advantage * ratios, -advantage * ratios.clamp(0.8, 1.28))
                    terms.append(losses.clamp(max=-10 * advantage) if advantage < 0 else losses)
            results.append(update(model, adam, torch.cat(terms).mean()))
        schedule.step()
        rows.append(torch.tensor(results).mean(0).tolist())

    assert_same_training(directory, folder, model, rows)
    assert column(directory, "rows") == [12, 24]
    assert column(directory, "clipShare")[1] > 0
    assert min(column(directory, "overlongPenalty")) > 0
    assert max(len(group.prompt.tokens) for groups, _ in steps for group in groups) == 16
    assert [row["step"] for row in directory.evaluations()] == [0, 2]


def test_grpo_trains_as_nemo_rls_recipe_says(folder, tmp_path):
    data = {"maxPromptTokens": 32, "maxTokens": 32}
    document = small(GRPO, algorithm={"groupSize": 6}, training={"batchSize": 8}, data=data)
    with recorded_steps() as steps:
        directory = in_process.train(document, tmp_path, folder)

    model = naive.load(folder / "model")
    reference = naive.load(folder / "model").requires_grad_(False)
    adam = torch.optim.AdamW(model.parameters(), lr=PEAK_LR, weight_decay=0.01, betas=(0.9, 0.999), eps=1e-8)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, start_factor=0.1, total_iters=50)
    rows = []
    for groups, _ in steps:
        terms = []
        for group in groups:
            rewards = torch.tensor(group.rewards)
            for index, episode in enumerate(group.episodes):
                others = torch.cat([rewards[:index], rewards[index + 1 :]])
                advantage = (rewards[index] - others.mean()) / (others.std() + 1e-6 if others.std() else 1)
                current = logprobs(model, episode)
                ratios = (current - current.detach()).exp()
                log_ratios = (logprobs(reference, episode) - current).clamp(-20, 20)
                kl = (ratios * (log_ratios.exp() - 1 - log_ratios)).clamp(-10, 10)
                terms.append(torch.maximum(-advantage * ratios, -advantage * ratios.clamp(0.8, 1.2)) + 0.01 * kl)
        rows.append(update(model, adam, torch.cat(terms).mean()))
        schedule.step()

    assert len(rows) == 3
    assert_same_training(directory, folder, model, rows)
    assert directory.evaluations() == []


def test_dapo_runs_on_vllm_with_another_tokenizer_and_top_p(folder, tmp_path):
    file = copy_example(DAPO, folder, tmp_path / "example")
    (file.parent / "tokenizer").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (file.parent / "model" / name).rename(file.parent / "tokenizer" / name)
    rows = "path: rows.jsonl, columns: {answer: expected_answer}"
    settings = (
        "model.tokenizer=./tokenizer",
        f"data={{train: {{{rows}}}, eval: [{{{rows}, topK: 1, maxNewTokens: 30}}], maxPromptTokens: 16}}",
        "algorithm={name: dapo, groupSize: 6, roundSize: 12, updates: {miniBatchSize: 2}}",
        "training={steps: 2, batchSize: 4, learningRate: 0.0003}",
        "rollout={maxNewTokens: 10, tensorParallel: 1, engineArgs: null, topP: 0.9, stop: [ly]}",
        "cluster.trainer.replicas=1",
        "monitors=null",
        "env=null",
    )
    directory = launch(file, tmp_path / "run", *settings)
    assert column(directory, "rows")[-1] >= 24
    assert max(column(directory, "logprobGap")) < 1e-4
    assert min(column(directory, "gradNorm")) > 0
    assert (directory.model / "tokenizer.json").is_file()
