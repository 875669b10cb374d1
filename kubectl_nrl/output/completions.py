"""A step's scored replies, as texts with titles."""

import itertools
import json
from typing import TYPE_CHECKING, Any, NamedTuple

from nrl_api.errors import UserError
from nrl_api.spec.presets import OFFLINE

if TYPE_CHECKING:
    from nrl_operator.transfer.queries import Samples


class TitledText(NamedTuple):
    title: str
    text: str


def require_samples(name: str, spec: dict[str, Any]) -> None:
    if "entrypoint" in spec:
        raise UserError(f"{name} runs a program of its own, and only our trainer keeps samples; see its logs")
    if spec.get("mode") == "evaluate":
        raise UserError(f"{name} only evaluates, and keeps no samples; kubectl nrl status {name} has its results")
    if (algorithm := spec.get("algorithm", {}).get("name")) in OFFLINE:
        raise UserError(f"{name} runs {algorithm}, which samples no replies; kubectl nrl data shows its rows")


def by_prompt(name: str, found: "Samples") -> list[list[TitledText]]:
    """For each prompt: itself, its answer, and its replies."""
    groups = []
    try:
        for (prompt, answer, source), replies in itertools.groupby(
            map(json.loads, found.lines), lambda row: (row["prompt"], row.get("answer"), row.get("source"))
        ):
            pieces = [TitledText(f"Prompt, from {source}" if source else "Prompt", _text(prompt))]
            pieces += [] if answer is None else [TitledText("Answer", str(answer))]
            pieces += [TitledText(_title(row), _text(row.get("messages") or row["completion"])) for row in replies]
            groups.append(pieces)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(f"samples/step-{found.step}.jsonl of {name} is damaged; choose another --step") from None
    return groups


def _title(row: dict[str, Any]) -> str:
    parts = ", ".join(f"{name} {value:.4g}" for name, value in (row.get("parts") or {}).items())
    return f"Reply, reward {row['reward']:.4g}" + (f" ({parts})" if parts else "")


def _text(content: object) -> str:
    return "\n".join(map(_turn, content)) if isinstance(content, list) else str(content)


def _turn(message: dict[str, Any]) -> str:
    """Its content is text, or a list of texts and images, and may come with calls of tools."""
    content = message.get("content") or []
    pieces = (
        [each.get("text") or f"[{each.get('type')}]" for each in content] if isinstance(content, list) else [content]
    )
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        arguments = function.get("arguments", {})
        written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        pieces.append(f"[calls {function['name']} with {written}]")
    return f"{message['role']}: {' '.join(map(str, pieces))}"
