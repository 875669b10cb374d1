"""`kubectl nrl doctor` checks a cluster, a run or an image."""

from enum import StrEnum
from typing import Annotated

import typer

from kubectl_nrl import options
from kubectl_nrl.cluster.kubectl import Kubectl
from kubectl_nrl.output import resources, terminal
from kubectl_nrl.output.resources import OutputFormat
from nrl_api.errors import UserError


class FindingsFormat(StrEnum):
    """The values of this verb's `-o`."""

    JSON = "json"
    YAML = "yaml"


def doctor(
    file: Annotated[
        str | None, typer.Option("--filename", "-f", metavar="FILE", help="Also check this run; - is standard input.")
    ] = None,
    settings: options.Settings = None,
    image: Annotated[
        str | None,
        typer.Option(
            "--image", metavar="[NAME]", help="Only check an image, in a CPU pod: this one, the run's, or the chart's."
        ),
    ] = None,
    timeout: Annotated[
        int | None,
        typer.Option(
            min=1, max=86400, metavar="SECONDS", help="How long to wait for the operator (20), or for an image (600)."
        ),
    ] = None,
    output: Annotated[
        FindingsFormat | None, typer.Option("--output", "-o", help="Print the findings in this form.")
    ] = None,
    namespace: options.Namespace = None,
    context: options.Context = None,
    kubeconfig: options.Kubeconfig = None,
) -> None:
    """Check the cluster, a run or an image, and report all problems at once."""
    from kubectl_nrl.doctor.checkup import run_checks
    from kubectl_nrl.doctor.finding import Verdict, format_findings
    from kubectl_nrl.doctor.image import check_image

    if settings and file is None:
        raise UserError("--set changes a manifest; name one with -f")
    kubectl = Kubectl(namespace, context, kubeconfig)
    if image is None:
        findings = run_checks(kubectl, file, settings, timeout)
    else:
        findings = check_image(kubectl, file, settings, None if image == options.AUTO else image, timeout)
    healthy = all(finding.verdict is not Verdict.PROBLEM for finding in findings)
    if output:
        resources.show({"ok": healthy, "findings": [finding.document() for finding in findings]}, OutputFormat(output))
    else:
        terminal.say(format_findings(findings))
    if not healthy:
        raise typer.Exit(1)
