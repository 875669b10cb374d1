"""Made-up completions, stored by the trainer's own writer."""

from dataclasses import replace

from nrl_trainer.experience import Episode, Group, Prompt
from nrl_trainer.samples import Completion, Sample
from nrl_trainer.stored_rollouts.rows import GeneratedRows
from nrl_trainer.stored_rollouts.writer import RolloutWriter
from tests.support.common import spec

HELD_OUT = {"data": {"eval": [{"name": "held", "path": "org/held"}]}}


def episode(text, reward=None, **changes):
    parts = {} if reward is None else {"math": reward}
    return replace(Episode((Sample([1], Completion([2, 3], [])),), text, reward=reward, parts=parts), **changes)


def group(row_id, episodes, field="train", content=None):
    prompt = Prompt("", content or f"question {row_id}", [1], {"answer": str(row_id)}, field, row_index=row_id)
    return Group(prompt, episodes)


def step_rows(step, split="train"):
    """Two prompts with two completions each. A reward is the step, then the row and the completion as decimals."""
    field = "train" if split == "train" else "eval[0]"
    groups = [
        group(
            row_id,
            [episode(f"{split} {step}-{row_id}-{index}", step + row_id / 10 + index / 100) for index in (0, 1)],
            field,
        )
        for row_id in (0, 1)
    ]
    return GeneratedRows(step, split, groups, groups)


def writer_for(directory, attempt=1, **rollout):
    return RolloutWriter(spec(HELD_OUT, rollout=rollout), directory, attempt)


def store(directory, *batches):
    writer = writer_for(directory)
    for rows in batches:
        writer.add(rows)
    writer.flush()
