"""Formats the scored completions that a run keeps of each step, for `samples` and the web UI."""

import itertools
import json
from typing import TYPE_CHECKING, Any, NamedTuple

from nrl_api.chat_text import format_content
from nrl_api.errors import UserError
from nrl_api.spec.presets import OFFLINE

if TYPE_CHECKING:
    from nrl_operator.transfer.queries import Samples


class TitledText(NamedTuple):
    """A prompt, an answer or a completion, with the title to show above it."""

    title: str
    text: str


def require_samples(name: str, spec: dict[str, Any]) -> None:
    """Raises an error that says why, if a run of this kind keeps no samples."""
    if "entrypoint" in spec:
        raise UserError(f"{name} runs a program of its own, and only our trainer keeps samples; see its logs")
    if (algorithm := spec.get("algorithm", {}).get("name")) in OFFLINE:
        raise UserError(f"{name} runs {algorithm}, which samples no completions; kubectl nrl data shows its rows")


def by_prompt(name: str, samples: "Samples") -> list[list[TitledText]]:
    """Returns a group for each prompt: the prompt, its answer if it has one, and its completions."""
    groups = []
    try:
        all_rows = map(json.loads, samples.lines)
        for (prompt, answer, source), rows in itertools.groupby(all_rows, _prompt_key):
            group = [TitledText(f"Prompt, from {source}" if source else "Prompt", format_content(prompt))]
            if answer is not None:
                group.append(TitledText("Answer", str(answer)))
            for row in rows:
                content = row.get("messages") or row["completion"]
                group.append(TitledText(_completion_title(row), format_content(content)))
            groups.append(group)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(f"samples/step-{samples.step}.jsonl of {name} is damaged; choose another --step") from None
    return groups


def _prompt_key(row: dict[str, Any]) -> tuple[object, object, object]:
    return row["prompt"], row.get("answer"), row.get("source")


def _completion_title(row: dict[str, Any]) -> str:
    title = "Completion, not scored" if row["reward"] is None else f"Completion, reward {row['reward']:.4g}"
    parts = ", ".join(f"{name} {value:.4g}" for name, value in (row.get("parts") or {}).items())
    return f"{title} ({parts})" if parts else title


def of_rollouts(rows: list[dict[str, Any]]) -> list[list[TitledText]]:
    """Returns a group for each run of stored completions that have the same prompt."""
    groups = []
    for (source, row_id), neighbours in itertools.groupby(rows, lambda row: (row["source"], row["row_id"])):
        rows_of_prompt = list(neighbours)
        first = rows_of_prompt[0]
        group = [TitledText(f"Prompt, row {row_id} of {source}", first["prompt"])]
        if first["answer"] is not None:
            group.append(TitledText("Answer", first["answer"]))
        for row in rows_of_prompt:
            group.append(TitledText(_rollout_title(row), format_content(row["messages"] or row["completion"])))
        groups.append(group)
    return groups


def _rollout_title(row: dict[str, Any]) -> str:
    details = [_completion_title(row), f"step {row['step']}"]
    if row["advantage"] is not None:
        details.append(f"advantage {row['advantage']:.3g}")
    details.append(f"{row['length']} tokens")
    if row["finish_reason"] == "length":
        details.append("truncated")
    return ", ".join(details)
