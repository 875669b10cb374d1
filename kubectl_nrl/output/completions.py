"""Formats the scored completions that a run keeps of each step, for `samples` and the web UI."""

import itertools
import json
from typing import TYPE_CHECKING, Any, NamedTuple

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
    if spec.get("mode") == "evaluate":
        raise UserError(f"{name} only evaluates, and keeps no samples; kubectl nrl status {name} has its results")
    if (algorithm := spec.get("algorithm", {}).get("name")) in OFFLINE:
        raise UserError(f"{name} runs {algorithm}, which samples no completions; kubectl nrl data shows its rows")


def by_prompt(name: str, samples: "Samples") -> list[list[TitledText]]:
    """Returns a group for each prompt: the prompt, its answer if it has one, and its completions."""
    groups = []
    try:
        all_rows = map(json.loads, samples.lines)
        for (prompt, answer, source), rows in itertools.groupby(all_rows, _prompt_key):
            group = [TitledText(f"Prompt, from {source}" if source else "Prompt", _format_content(prompt))]
            if answer is not None:
                group.append(TitledText("Answer", str(answer)))
            for row in rows:
                content = row.get("messages") or row["completion"]
                group.append(TitledText(_completion_title(row), _format_content(content)))
            groups.append(group)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(f"samples/step-{samples.step}.jsonl of {name} is damaged; choose another --step") from None
    return groups


def _prompt_key(row: dict[str, Any]) -> tuple[object, object, object]:
    return row["prompt"], row.get("answer"), row.get("source")


def _completion_title(row: dict[str, Any]) -> str:
    title = f"Completion, reward {row['reward']:.4g}"
    parts = ", ".join(f"{name} {value:.4g}" for name, value in (row.get("parts") or {}).items())
    return f"{title} ({parts})" if parts else title


def _format_content(content: object) -> str:
    """Formats plain text, or a list of chat messages."""
    return "\n".join(map(_format_message, content)) if isinstance(content, list) else str(content)


def _format_message(message: dict[str, Any]) -> str:
    """Formats a chat message. Its content is text or a list of texts and images, and may come with tool calls."""
    content = message.get("content") or []
    if isinstance(content, list):
        texts = [item.get("text") or f"[{item.get('type')}]" for item in content]
    else:
        texts = [content]
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        arguments = function.get("arguments", {})
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        texts.append(f"[calls {function['name']} with {arguments}]")
    return f"{message['role']}: {' '.join(map(str, texts))}"
