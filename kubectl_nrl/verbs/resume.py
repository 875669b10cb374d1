"""`kubectl nrl resume` changes a run, and lets it go on."""

from pathlib import Path
from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.output import resources, terminal
from nrl_api.errors import UserError


def resume(
    name: options.Run,
    settings: options.Edits = None,
    new_code: options.NewCode = False,
    project: options.ProjectFolder = None,
    step: Annotated[
        int | None,
        typer.Option(min=0, max=10**9, help="Go back to this step's checkpoint, and delete what follows it."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="With --step, delete without asking.")] = False,
    following: options.Follow = False,
    local: Annotated[bool, typer.Option("--local", help="RUN is the directory of a run on this machine.")] = False,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Continue a stopped, failed or finished run in its own directory, with any changes."""
    from kubectl_nrl.launch.run_changes import RunChanges
    from kubectl_nrl.manifest.loading import single_settings
    from kubectl_nrl.storage.results import is_local_directory

    kubectl = Kubectl(namespace, context, kubeconfig)
    confirm = (lambda _: True) if yes else terminal.confirm
    changes = RunChanges(single_settings(settings), new_code, project, step, confirm)
    if local or ("/" in name and is_local_directory(name)):
        from kubectl_nrl.local.stored_run import StoredRun

        if kubectl != Kubectl():
            raise UserError("a local run uses no cluster; leave out -n, --context and --kubeconfig")
        StoredRun.at(Path(name), project).resume(changes)
        return

    from kubectl_nrl.launch import resuming
    from kubectl_nrl.launch.follow import follow
    from nrl_api.status import Phase

    if "/" in name:
        raise UserError(f"{name} is no RLRun, nor a run directory here; go on from a directory with launch --from")
    if project and not new_code:
        raise UserError("--project says where the new code is; add --new-code")
    resumed = resuming.resume(kubectl, name, changes)
    for line in resumed.changes:
        terminal.say(f"Changing {line}")
    if step is not None:
        outcome = f"resumed from step {step}"
    elif resumed.was_active:
        outcome = "goes on with the changes" if resumed.changes else "is not stopped"
    else:
        outcome = "resumed"
    terminal.say(f"{resources.reference(resumed.run)} {outcome}")
    if following:
        follow(kubectl, resumed.run, Phase.SUCCEEDED)
