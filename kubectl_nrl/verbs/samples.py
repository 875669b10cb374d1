import itertools
import json
from typing import Annotated, Literal

import typer

from kubectl_nrl import options, terminal
from kubectl_nrl.kubectl import Kubectl, Object
from nrl_api.errors import UserError
from nrl_api.presets import OFFLINE


def samples(
    name: options.Run,
    step: Annotated[int | None, typer.Option(min=1, help="That step's, instead of the newest.")] = None,
    output: Annotated[Literal["json"] | None, typer.Option("--output", "-o", help="Print them in this form.")] = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Show a few scored replies of a step, also once the run's pods are gone."""
    from kubectl_nrl.storage import Storage, run_directory
    from nrl_operator.questions import ReadSamples

    kubectl = Kubectl(namespace, context, kubeconfig)
    run = kubectl.run(name)
    _require_samples(name, run["spec"])
    with Storage(kubectl) as storage:
        found = storage.ask(run, run_directory(run), ReadSamples(step=step))
    if not found.lines:
        others = (
            "choose a --step from {} to {}".format(*found.span) if found.span else "no step with replies has finished"
        )
        raise UserError(f"{name} has no samples{f' of step {step}' if step else ''}; {others}")
    try:
        rows = [{"step": found.step, **json.loads(line)} for line in found.lines]
        text = _described(rows)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(f"samples/step-{found.step}.jsonl of {name} is damaged; choose another --step") from None
    if output:
        print(json.dumps(rows, indent=2))
    else:
        terminal.say(f"Step {found.step}\n\n{text}")


def _require_samples(name: str, spec: Object) -> None:
    if "entrypoint" in spec:
        raise UserError(f"{name} runs a program of its own, and only our trainer keeps samples; see its logs")
    if spec.get("mode") == "evaluate":
        raise UserError(f"{name} only evaluates, and keeps no samples; kubectl nrl status {name} has its results")
    if (algorithm := spec.get("algorithm", {}).get("name")) in OFFLINE:
        raise UserError(f"{name} runs {algorithm}, which samples no replies; kubectl nrl data shows its rows")


def _described(rows: list[Object]) -> str:
    sections = []
    for (prompt, answer, source), replies in itertools.groupby(
        rows, lambda row: (row["prompt"], row.get("answer"), row.get("source"))
    ):
        pieces = [(f"Prompt, from {source}" if source else "Prompt", _text(prompt))]
        pieces += [] if answer is None else [("Answer", str(answer))]
        pieces += [(_title(row), _text(row.get("messages") or row["completion"])) for row in replies]
        # Titles hold users' names, and are one line each so that none can pass for two.
        sections.append(
            "\n".join(f"{terminal.table([[title]])}\n{terminal.indented(text, '  │ ')}" for title, text in pieces)
        )
    return "\n\n".join(sections)


def _title(row: Object) -> str:
    parts = ", ".join(f"{name} {value:.4g}" for name, value in (row.get("parts") or {}).items())
    return f"Reply, reward {row['reward']:.4g}" + (f" ({parts})" if parts else "")


def _text(content: object) -> str:
    return "\n".join(map(_turn, content)) if isinstance(content, list) else str(content)


def _turn(message: Object) -> str:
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
