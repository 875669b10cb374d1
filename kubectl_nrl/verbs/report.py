"""`kubectl nrl report` writes a bug report."""

from pathlib import Path
from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.output import terminal


def report(
    name: options.RunOrDirectory,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="The zip to make.")] = None,
    claim: options.Claim = None,
    secret: options.Secret = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Write a zip for a bug report: the run, its pods, events, logs and versions, with secrets redacted."""
    import zipfile

    from kubectl_nrl.debug.bug_report import BugReport
    from kubectl_nrl.storage.atomic_write import atomic_path
    from kubectl_nrl.storage.results import open_results

    kubectl = Kubectl(namespace, context, kubeconfig)
    with open_results(kubectl, name, claim=claim, secret=secret) as (storage, run):
        target = output.expanduser() if output else Path(f"{run['metadata']['name']}-report.zip")
        with atomic_path(target) as temporary, zipfile.ZipFile(temporary, "x", zipfile.ZIP_DEFLATED) as archive:
            bug_report = BugReport(kubectl, storage, run, archive)
            bug_report.write()
    for gap in bug_report.gaps:
        terminal.note(f"Incomplete: {gap}")
    terminal.note("Secrets that can be recognized are redacted. Look through the logs before you share it.")
    terminal.say(str(target))
