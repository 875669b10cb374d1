"""`kubectl nrl evaluate` measures a run's checkpoints."""

from pathlib import Path
from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.output import resources, terminal
from nrl_api.errors import UserError


def evaluate(
    name: options.RunOrDirectory,
    checkpoint: Annotated[
        str, typer.Option(metavar="STEP|latest|best|all", help="The checkpoints to measure.")
    ] = "all",
    settings: options.Edits = None,
    new_code: options.NewCode = False,
    project: options.ProjectFolder = None,
    new_name: Annotated[str | None, typer.Option("--name", help="The new run's name. Unset: RUN-eval.")] = None,
    wait: Annotated[bool, typer.Option(help="Follow the evaluation, and print its results.")] = True,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="For a local run, the new run directory.")
    ] = None,
    claim: options.Claim = None,
    secret: options.Secret = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Measure a run's checkpoints on its evaluation sets, or on those of --set, in a run of its own."""
    from kubectl_nrl.launch import derived_runs, evaluating
    from kubectl_nrl.launch.follow import follow
    from kubectl_nrl.launch.run_changes import RunChanges
    from kubectl_nrl.manifest.loading import single_settings
    from kubectl_nrl.storage.results import find_run, is_on_this_machine
    from nrl_api.status import Phase

    selector = "latest" if checkpoint == evaluating.ALL else options.checkpoint_selector(checkpoint)
    changes = RunChanges(single_settings(settings), new_code, project)
    kubectl = Kubectl(namespace, context, kubeconfig)
    run = find_run(kubectl, name, claim=claim, secret=secret)
    if is_on_this_machine(run):
        from kubectl_nrl.local.stored_run import StoredRun

        if not wait:
            raise UserError("--no-wait: a local evaluation runs in this command; leave it out")
        directory = Path(derived_runs.checkpoints_directory(run, selector))
        StoredRun.at(directory, project).evaluate(checkpoint, changes, new_name, output)
        return
    if output:
        raise UserError("--output is for a run on this machine; download --evaluations fetches a cluster's results")
    evaluation = evaluating.evaluate(kubectl, run, checkpoint, changes, new_name)
    terminal.say(f"{resources.reference(evaluation)} created")
    if wait:
        follow(kubectl, evaluation, Phase.SUCCEEDED)
