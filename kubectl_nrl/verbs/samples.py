import json
from typing import Annotated, Literal

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.output import completions, terminal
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
    from kubectl_nrl.storage.client import StorageClient, run_directory
    from nrl_operator.transfer.queries import ReadSamples

    kubectl = Kubectl(namespace, context, kubeconfig)
    run = kubectl.get_run(name)
    completions.require_samples(name, run["spec"])
    with StorageClient(kubectl) as storage:
        found = storage.query(run, run_directory(run), ReadSamples(step=step))
    if not found.lines:
        others = (
            "choose a --step from {} to {}".format(*found.span) if found.span else "no step with replies has finished"
        )
        raise UserError(f"{name} has no samples{f' of step {step}' if step else ''}; {others}")
    groups = completions.by_prompt(name, found)
    if output:
        print(json.dumps([{"step": found.step, **json.loads(line)} for line in found.lines], indent=2))
    else:
        terminal.say("\n\n".join([f"Step {found.step}", *map(_described, groups)]))


def _described(pieces: list[completions.TitledText]) -> str:
    """Titles hold users' names, and are one line each so that none can pass for two."""
    return "\n".join(f"{terminal.table([[title]])}\n{terminal.indented(text, '  │ ')}" for title, text in pieces)
