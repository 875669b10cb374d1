"""What stands beside the form: its faults, its size, whether it fits, and a preview of its data."""

from dataclasses import dataclass

from kubectl_nrl.doctor.finding import Finding, Verdict, counted
from kubectl_nrl.form.cluster_options import Offers
from kubectl_nrl.form.state import Result, Sheet
from kubectl_nrl.output.terminal import sanitize
from kubectl_nrl.ui.background import Latest
from kubectl_nrl.ui.command import Command
from kubectl_nrl.ui.context import Desk
from kubectl_nrl.ui.local_runs import is_run
from kubectl_nrl.ui.pages.plain import Tone
from nrl_api.rlrun import RLRun

_TONES: dict[Verdict, Tone] = {Verdict.PROBLEM: "fault", Verdict.WARNING: "warning", Verdict.UNKNOWN: "quiet"}


@dataclass
class Line:
    text: str
    tone: Tone = ""

    def __post_init__(self) -> None:
        self.text = sanitize(self.text)


@dataclass(frozen=True)
class Preview:
    output: str
    lines: list[Line]


def notice(result: Result) -> str:
    """Names the values that the form keeps and the manifest leaves out."""
    if not result.unused:
        return ""
    paths = ", ".join(field.path for field in result.unused)
    return f"This run does not use these fields, so the manifest leaves them out. The form keeps their values: {paths}"


def status(desk: Desk, result: Result, offers: Latest[Offers], *, refresh: bool) -> list[Line]:
    lines = [Line(str(fault), "fault") for fault in result.faults]
    if result.run:
        lines.append(Line(_size(result.run), "heading"))
    if not offers.value:
        no_cluster = f"No cluster, but you can download the run or launch it locally: {offers.error}"
        lines.append(Line(no_cluster if offers.error else "Looking for a cluster…", "quiet"))
    elif result.run:
        lines += _fit(desk.fit(result.run, refresh=refresh), offers.value.namespace)
    return lines


def footnotes(desk: Desk, sheet: Sheet, result: Result) -> list[Line]:
    lines = [Line(f"Relative paths and your own code start from {sheet.folder}", "quiet")]
    if result.run and is_run(directory := desk.local.home / result.run.metadata.name):
        lines.append(Line(f"{directory} holds a run, which a local launch would resume.", "warning"))
    return lines


def preview_subject(sheet: Sheet, result: Result) -> object:
    """What a preview depends on. It is no longer shown once this has changed."""
    spec = result.document.get("spec", {})
    return [sheet.folder, *map(spec.get, ("model", "data", "mode")), spec.get("algorithm", {}).get("name")]


def preview(command: Command | None) -> Preview:
    if not command:
        return Preview("", [])
    if command.running:
        return Preview(sanitize(command.output), [Line("Reading the data…", "quiet")])
    return Preview(sanitize(command.output), [Line(problem, "problem") for problem in command.problems])


def _size(run: RLRun) -> str:
    cluster = run.spec.cluster
    roles = [f"{pods.replicas} × {pods.gpus} {role}" for role, pods in cluster.workers.items() if pods.gpus]
    return f"It takes {counted(cluster.gpus, 'GPU')} ({', '.join(roles)})" if roles else "It takes no GPU, only CPUs"


def _fit(latest: Latest[list[Finding]], namespace: str) -> list[Line]:
    if (findings := latest.value) is None:
        return [Line(latest.error, "problem") if latest.error else Line("Checking whether it fits…", "quiet")]
    lines = [Line(f"This may be out of date: {latest.error}", "problem")] if latest.error else []
    verdicts = {finding.verdict for finding in findings}
    if Verdict.PROBLEM in verdicts:
        lines.append(Line(f"It would not start in the namespace {namespace}:", "problem"))
    elif verdicts <= {Verdict.OK}:
        lines.append(Line(f"It should fit in the namespace {namespace} now.", "good"))
    else:
        lines.append(Line(f"It may fit in the namespace {namespace}:"))
    for verdict, tone in _TONES.items():
        opening = "Cannot tell: " if verdict is Verdict.UNKNOWN else ""
        for finding in findings:
            if finding.verdict is verdict:
                lines.append(Line(opening + "; ".join(filter(None, [finding.message, finding.fix])), tone))
    return lines
