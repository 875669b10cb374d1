import itertools
import json
from typing import Annotated, Literal

import typer

from kubectl_nrl import options, terminal
from kubectl_nrl.kubectl import Kubectl, Object
from nrl_api.errors import UserError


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
    if "entrypoint" in run["spec"]:
        raise UserError(f"{name} runs a program of its own, and only our trainer keeps samples; see its logs")
    with Storage(kubectl) as storage:
        found = storage.ask(run, run_directory(run), ReadSamples(step=step))
    if not found.lines:
        others = "choose a --step from {} to {}".format(*found.span) if found.span else "it has finished no step"
        raise UserError(f"{name} has no samples{f' of step {step}' if step else ''}; {others}")
    try:
        rows = [{"step": found.step, **json.loads(line)} for line in found.lines]
        text = _described(rows)
    except (ValueError, TypeError, KeyError):
        raise UserError(f"samples/step-{found.step}.jsonl of {name} is damaged; choose another --step") from None
    if output:
        print(json.dumps(rows, indent=2))
    else:
        terminal.say(f"Step {found.step}\n\n{text}")


def _described(rows: list[Object]) -> str:
    sections = []
    for (prompt, answer), replies in itertools.groupby(rows, lambda row: (row["prompt"], row.get("answer"))):
        if isinstance(prompt, list):
            prompt = "\n".join(f"{message['role']}: {message['content']}" for message in prompt)
        parts = [("Prompt", prompt), *([] if answer is None else [("Answer", answer)])]
        parts += [(f"Reply, reward {row['reward']:.4g}", row["completion"]) for row in replies]
        sections.append("\n".join(f"{title}\n{terminal.indented(str(text), '  │ ')}" for title, text in parts))
    return "\n\n".join(sections)
