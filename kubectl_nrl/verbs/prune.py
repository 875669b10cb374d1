import sys
from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.names import RESOURCE


def prune(
    directories: Annotated[
        list[str] | None, typer.Argument(metavar="[DIRECTORY]...", help="Only these, named as in the list.")
    ] = None,
    claim: Annotated[str | None, typer.Option(help="The claim. Unset: the storage of this namespace's runs.")] = None,
    uri: Annotated[str | None, typer.Option(help="Or an object store, as in spec.storage.uri.")] = None,
    secret: Annotated[str | None, typer.Option(help="The Secret with the keys for --uri.")] = None,
    gone_cluster: Annotated[
        str | None, typer.Option(metavar="ID", help="A cluster that is no more, whose directories may go too.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Delete the named directories without asking.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them.")] = False,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """List run directories with their sizes, and delete those that you confirm. Never a live or stopped run's."""
    if yes and not directories:
        raise typer.BadParameter("--yes needs the names of the directories, which --dry-run lists")
    from kubectl_nrl.storage import pruning
    from nrl_operator.transfer.queries import ListRuns

    kubectl = Kubectl(namespace, context, kubeconfig)
    here = kubectl.json("get", RESOURCE)["items"]
    chosen = pruning.chosen_storage(here, claim, uri, secret)
    root = f"{chosen.root}/runs"
    with pruning.reaching(kubectl, here, chosen) as (storage, run):
        # In this order, or a run that starts in between would look deleted.
        folders = {folder.name: folder for folder in storage.query(run, root, ListRuns()).folders}
        census = pruning.RunInventory.take(kubectl, gone_cluster)
        for name in directories or ():
            if name not in folders:
                hint = suggestion(name, folders) if folders else "it has none"
                raise UserError(one_line(f"{root} has no run directory {name}; {hint}", 400))
        if not (folders := {name: folders[name] for name in directories or folders}):
            terminal.note(f"No run directories in {root}.")
            return
        kept = {name: reason for name, folder in folders.items() if (reason := census.reason_to_keep(folder))}
        rows = [["DIRECTORY", "SIZE", "WRITTEN", "RUN", "PHASE", "KEPT BECAUSE"]]
        for name, folder in folders.items():
            owner = census.owner(folder)
            who = [pruning.title(owner), owner.get("status", {}).get("phase", "-")] if owner else ["-", "-"]
            idle = f"{terminal.duration(folder.idle_seconds)} ago"
            rows.append([name, terminal.size(folder.size), idle, *who, kept.get(name, "-")])
        terminal.say(terminal.table(rows))
        if dry_run:
            return
        if directories and kept:
            raise UserError(*(f"{name} stays: {reason}; nothing was deleted" for name, reason in kept.items()))
        if not census.complete:
            terminal.note("warning: you cannot list the runs of other namespaces, and one of them may need these files")
        for name, folder in folders.items():
            if name not in kept and (yes or _confirmed(f"Delete {name} ({terminal.size(folder.size)}) for good?")):
                # The answer may have taken hours.
                if reason := pruning.RunInventory.take(kubectl, gone_cluster).reason_to_keep(folder):
                    raise UserError(f"{name} stays: {reason}")
                storage.remove(run, f"{root}/{name}")
                terminal.say(f"Deleted {name}, which held {terminal.size(folder.size)}")


def _confirmed(question: str) -> bool:
    """The end of the input is a no."""
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not (answer and sys.stdin.isatty()):
        terminal.note("")
    return answer.strip().lower() in ("y", "yes")
