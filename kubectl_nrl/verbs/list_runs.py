"""`kubectl nrl list` lists runs."""

from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl, Object
from kubectl_nrl.output import resources, terminal
from nrl_api.names import RESOURCE

_OPTIONAL_COLUMNS = ("PROJECT", "LOSS")  # These are left out when they would be empty.


def list_runs(
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="List every namespace's runs.")
    ] = False,
    project: Annotated[str | None, typer.Option(metavar="NAME", help="Only runs with this spec.project.")] = None,
    selector: options.Selector = None,
    output: options.Output = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """List runs. With -l, it shows the values that set a sweep's runs apart, and each one's best evaluation."""
    flags = [f"--all-namespaces={all_namespaces}", *([f"--selector={selector}"] if selector else [])]
    runs = Kubectl(namespace, context, kubeconfig).json("get", RESOURCE, *flags)
    if project is not None:
        runs["items"] = [run for run in runs["items"] if run["spec"].get("project", "") == project]
    if output:
        resources.show(runs, output)
    elif runs["items"]:
        terminal.say(_table(runs["items"], all_namespaces, compares=bool(selector)))
    else:
        subject = f"No runs of the project {project}" if project else "No runs"
        if selector:
            subject += f" with {selector}"
        terminal.note(f"{subject} {'found' if all_namespaces else 'in this namespace'}.")


def _table(runs: list[Object], all_namespaces: bool, *, compares: bool) -> str:
    rows = [_row(run) for run in runs]
    if compares:
        from kubectl_nrl.manifest.comparison import comparison_columns

        for row, columns in zip(rows, comparison_columns(runs), strict=True):
            last_columns = {heading: row.pop(heading) for heading in ("AGE", "MESSAGE")}
            row.update(columns | last_columns)
    hidden = {heading for heading in _OPTIONAL_COLUMNS if all(row[heading] is None for row in rows)}
    if not all_namespaces:
        hidden.add("NAMESPACE")
    headings = [heading for heading in rows[0] if heading not in hidden]
    cells = [[row[heading] for heading in headings] for row in rows]
    return terminal.table([headings, *cells])


def _row(run: Object) -> dict[str, object]:
    metadata = run["metadata"]
    spec = run["spec"]
    status = run.get("status", {})
    progress = {} if spec.get("mode") == "evaluate" else status.get("progress", {})
    metrics = progress.get("metrics", {})
    return {
        "NAMESPACE": metadata["namespace"],
        "NAME": metadata["name"],
        "PROJECT": spec.get("project"),
        "PHASE": status.get("phase"),
        "STEP": "/".join(str(progress[key]) for key in ("step", "totalSteps") if key in progress) or None,
        "REWARD": metrics.get("reward"),
        "LOSS": None if "reward" in metrics else metrics.get("loss"),  # RL's loss says nothing of its progress.
        "CHECKPOINT": next((checkpoint["step"] for checkpoint in status.get("checkpoints", ())), None),
        "AGE": terminal.age(metadata["creationTimestamp"]),
        "MESSAGE": status.get("message"),
    }
