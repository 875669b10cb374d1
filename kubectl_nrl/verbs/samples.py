"""`kubectl nrl samples` shows scored completions."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.output import completions, terminal
from nrl_api.errors import UserError

if TYPE_CHECKING:
    from kubectl_nrl.storage.client import StorageClient
    from nrl_operator.transfer.queries import FindRollouts


def samples(
    name: options.RunOrDirectory,
    step: Annotated[int | None, typer.Option(min=0, help="Only that step's.")] = None,
    best: Annotated[bool, typer.Option("--best", help="Those with the highest rewards.")] = False,
    worst: Annotated[bool, typer.Option("--worst", help="Those with the lowest rewards.")] = False,
    search: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Those with this exact text in the prompt or the completion.")
    ] = None,
    row: Annotated[int | None, typer.Option(min=0, help="Those of this row of the data, across steps.")] = None,
    source: Annotated[
        str | None, typer.Option(metavar="NAME", help="Those of this source of a mixture, or this evaluation set.")
    ] = None,
    evaluation: Annotated[bool, typer.Option("--eval", help="Those of evaluations, instead of training.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="At most so many. 10 by default, or 100 with --row.")] = None,
    output: options.JsonOutput = None,
    claim: options.Claim = None,
    secret: options.Secret = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Show a few completions of the newest step, or search all of them, also once the run's pods are gone."""
    if best and worst:
        raise typer.BadParameter("give --best or --worst, not both")
    from kubectl_nrl.storage import rollouts
    from kubectl_nrl.storage.results import open_results

    is_search = best or worst or evaluation or any(value is not None for value in (search, row, source, limit))
    kubectl = Kubectl(namespace, context, kubeconfig)
    with open_results(kubectl, name, claim=claim, secret=secret) as (storage, run):
        spec = run["spec"]
        completions.require_samples(name, spec)
        if not is_search and spec.get("mode") != "evaluate":
            _show_step(storage, name, run, step, as_json=bool(output))
            return
        query = rollouts.query_for(
            spec,
            order="best" if best else "worst" if worst else "newest",
            search=search,
            row=row,
            source=source,
            evaluation=evaluation,
            step=step,
            limit=limit,
        )
        _show_found(storage, name, run, query, as_json=bool(output))


def _show_step(storage: "StorageClient", name: str, run: Object, step: int | None, *, as_json: bool) -> None:
    from kubectl_nrl.storage.client import run_directory
    from nrl_operator.transfer.queries import ReadSamples

    step_samples = storage.query(run, run_directory(run), ReadSamples(step=step))
    if not step_samples.lines:
        if step_samples.span:
            first_step, last_step = step_samples.span
            hint = f"choose a --step from {first_step} to {last_step}"
        else:
            hint = "no step with completions has finished"
        missing = "samples" if step is None else f"samples of step {step}"
        raise UserError(f"{name} has no {missing}; {hint}")
    groups = completions.by_prompt(name, step_samples)  # This also refuses a damaged file.
    if as_json:
        rows = [{"step": step_samples.step, **json.loads(line)} for line in step_samples.lines]
        print(json.dumps(rows, indent=2))
    else:
        terminal.say("\n\n".join([f"Step {step_samples.step}", *map(_format_group, groups)]))


def _show_found(storage: "StorageClient", name: str, run: Object, query: "FindRollouts", *, as_json: bool) -> None:
    from kubectl_nrl.storage import rollouts
    from kubectl_nrl.storage.client import run_directory

    found = storage.query(run, run_directory(run), query)
    rows = rollouts.rows_to_show(query, found)
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        terminal.say("\n\n".join(map(_format_group, completions.of_rollouts(rows))))
    if not rows:
        terminal.note(rollouts.why_none(name, run["spec"], query, found))
    elif found.has_more:
        terminal.note(f"More than these {len(rows)} match; raise --limit, or download them all with --rollouts")


def _format_group(group: list[completions.TitledText]) -> str:
    lines = []
    for title, text in group:
        # A title holds names that the user chose. As a cell it takes one line, and so cannot pass for two titles.
        lines.append(terminal.table([[title]]))
        lines.append(terminal.indented(text, "  │ "))
    return "\n".join(lines)
