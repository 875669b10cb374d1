"""`kubectl nrl samples` shows scored completions."""

import json
from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.output import completions, terminal
from nrl_api.errors import UserError


def samples(
    name: options.RunOrDirectory,
    step: Annotated[int | None, typer.Option(min=1, help="That step's, instead of the newest.")] = None,
    output: options.JsonOutput = None,
    claim: options.Claim = None,
    secret: options.Secret = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Show a few scored completions of a step, also once the run's pods are gone."""
    from kubectl_nrl.storage.client import run_directory
    from kubectl_nrl.storage.results import open_results
    from nrl_operator.transfer.queries import ReadSamples

    kubectl = Kubectl(namespace, context, kubeconfig)
    with open_results(kubectl, name, claim=claim, secret=secret) as (storage, run):
        completions.require_samples(name, run["spec"])
        step_samples = storage.query(run, run_directory(run), ReadSamples(step=step))
    if not step_samples.lines:
        if step_samples.span:
            first_step, last_step = step_samples.span
            hint = f"choose a --step from {first_step} to {last_step}"
        else:
            hint = "no step with completions has finished"
        missing = f"samples of step {step}" if step else "samples"
        raise UserError(f"{name} has no {missing}; {hint}")
    groups = completions.by_prompt(name, step_samples)  # This also refuses a damaged file.
    if output:
        rows = [{"step": step_samples.step, **json.loads(line)} for line in step_samples.lines]
        print(json.dumps(rows, indent=2))
    else:
        terminal.say("\n\n".join([f"Step {step_samples.step}", *map(_format_group, groups)]))


def _format_group(group: list[completions.TitledText]) -> str:
    lines = []
    for title, text in group:
        # A title holds names that the user chose. As a cell it takes one line, and so cannot pass for two titles.
        lines.append(terminal.table([[title]]))
        lines.append(terminal.indented(text, "  │ "))
    return "\n".join(lines)
