"""`kubectl nrl prune` deletes run directories."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl, KubectlError, Object
from kubectl_nrl.output import terminal
from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.names import PRUNED_ANNOTATION, RESOURCE

if TYPE_CHECKING:
    from kubectl_nrl.storage.pruning import RunInventory
    from nrl_operator.transfer.queries import RunFolder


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
    from kubectl_nrl.storage import placeholder, pruning
    from nrl_operator.transfer.queries import ListRuns

    kubectl = Kubectl(namespace, context, kubeconfig)
    runs = kubectl.json("get", RESOURCE)["items"]
    storage = pruning.select_storage(runs, claim, uri, secret)
    root = f"{storage.root}/runs"
    with placeholder.connect(kubectl, runs, storage, "prune") as (client, run):
        # The folders are listed before the runs, or a run that starts in between would look deleted.
        all_folders = client.query(run, root, ListRuns()).folders
        inventory = pruning.RunInventory.fetch(kubectl, gone_cluster)
        folders = _select_folders(all_folders, directories, root)
        if not folders:
            terminal.note(f"No run directories in {root}.")
            return
        kept = {folder.name: reason for folder in folders if (reason := inventory.reason_to_keep(folder))}
        terminal.say(_table(folders, inventory, kept))
        if dry_run:
            return
        if directories and kept:
            raise UserError(*(f"{name} stays: {reason}; nothing was deleted" for name, reason in kept.items()))
        if not inventory.has_all_namespaces:
            terminal.note("warning: you cannot list the runs of other namespaces, and one of them may need these files")
        for folder in folders:
            size = terminal.size(folder.size)
            if folder.name not in kept and (yes or terminal.confirm(f"Delete {folder.name} ({size}) for good?")):
                # The user may have taken hours to answer.
                if reason := pruning.RunInventory.fetch(kubectl, gone_cluster).reason_to_keep(folder):
                    raise UserError(f"{folder.name} stays: {reason}")
                client.remove(run, f"{root}/{folder.name}")
                if owner := inventory.owner(folder):
                    _mark_pruned(kubectl, owner)
                terminal.say(f"Deleted {folder.name}, which held {size}")


def _select_folders(folders: list["RunFolder"], names: list[str] | None, root: str) -> list["RunFolder"]:
    """Returns the named folders, each once, or all of them if none is named."""
    by_name = {folder.name: folder for folder in folders}
    for name in names or ():
        if name not in by_name:
            hint = suggestion(name, by_name) if by_name else "it has none"
            raise UserError(one_line(f"{root} has no run directory {name}; {hint}", 400))
    return [by_name[name] for name in dict.fromkeys(names or by_name)]


def _table(folders: list["RunFolder"], inventory: "RunInventory", reasons_to_keep: dict[str, str]) -> str:
    from kubectl_nrl.storage.pruning import qualified_name

    rows: list[list[object]] = [["DIRECTORY", "SIZE", "WRITTEN", "RUN", "PHASE", "KEPT BECAUSE"]]
    for folder in folders:
        owner = inventory.owner(folder)
        run_name = qualified_name(owner) if owner else None
        phase = owner.get("status", {}).get("phase") if owner else None
        size = terminal.size(folder.size)
        written = f"{terminal.duration(folder.idle_seconds)} ago"
        rows.append([folder.name, size, written, run_name, phase, reasons_to_keep.get(folder.name)])
    return terminal.table(rows)


def _mark_pruned(kubectl: Kubectl, run: Object) -> None:
    """Tells `delete`, `resume` and the operator that the run's files are gone."""
    metadata = run["metadata"]
    try:
        in_namespace = replace(kubectl, namespace=metadata["namespace"])
        in_namespace("annotate", "--overwrite", RESOURCE, metadata["name"], f"{PRUNED_ANNOTATION}=true")
    except KubectlError as error:  # The user may lack that right, above all in another namespace.
        terminal.note(f"warning: {metadata['name']} is not marked as pruned, so a resume would begin anew ({error})")
