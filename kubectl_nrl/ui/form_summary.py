"""What stands beside the form: its faults, its size, whether it fits, and a preview of its data."""

from dataclasses import dataclass

from kubectl_nrl.doctor.finding import Finding, Verdict, pluralize
from kubectl_nrl.form.cluster_options import ClusterOptions
from kubectl_nrl.form.state import FormResult, FormState
from kubectl_nrl.output.terminal import sanitize
from kubectl_nrl.ui.background import CachedResult
from kubectl_nrl.ui.command import VerbProcess
from kubectl_nrl.ui.context import AppContext
from kubectl_nrl.ui.local_runs import is_run
from kubectl_nrl.ui.pages.plain import Tone
from nrl_api.rlrun import RLRun

_TONES: dict[Verdict, Tone] = {Verdict.PROBLEM: "fault", Verdict.WARNING: "warning", Verdict.UNKNOWN: "quiet"}


@dataclass
class StatusLine:
    text: str
    tone: Tone = ""

    def __post_init__(self) -> None:
        self.text = sanitize(self.text)


@dataclass(frozen=True)
class PreviewOutput:
    output: str
    lines: list[StatusLine]


def notice(result: FormResult) -> str:
    """Names the values that the form keeps and the manifest leaves out."""
    if not result.unused:
        return ""
    paths = ", ".join(field.path for field in result.unused)
    return f"This run does not use these fields, so the manifest leaves them out. The form keeps their values: {paths}"


def status(
    context: AppContext, result: FormResult, offers: CachedResult[ClusterOptions], *, refresh: bool
) -> list[StatusLine]:
    lines = [StatusLine(str(fault), "fault") for fault in result.faults]
    if result.run:
        lines.append(StatusLine(_size(result.run), "heading"))
    if not offers.value:
        no_cluster = f"No cluster, but you can download the run or launch it locally: {offers.error}"
        lines.append(StatusLine(no_cluster if offers.error else "Looking for a cluster…", "quiet"))
    elif result.run:
        lines += _fit(context.fit(result.run, refresh=refresh), offers.value.namespace)
    return lines


def footnotes(context: AppContext, sheet: FormState, result: FormResult) -> list[StatusLine]:
    lines = [StatusLine(f"Relative paths and your own code start from {sheet.folder}", "quiet")]
    if result.run and is_run(directory := context.local.home / result.run.metadata.name):
        lines.append(StatusLine(f"{directory} holds a run, which a local launch would resume.", "warning"))
    return lines


def preview_subject(sheet: FormState, result: FormResult) -> object:
    """What a preview depends on. It is no longer shown once this has changed."""
    spec = result.document.get("spec", {})
    return [sheet.folder, *map(spec.get, ("model", "data", "mode")), spec.get("algorithm", {}).get("name")]


def preview(command: VerbProcess | None) -> PreviewOutput:
    if not command:
        return PreviewOutput("", [])
    if command.running:
        return PreviewOutput(sanitize(command.output), [StatusLine("Reading the data…", "quiet")])
    return PreviewOutput(sanitize(command.output), [StatusLine(problem, "problem") for problem in command.problems])


def _size(run: RLRun) -> str:
    cluster = run.spec.cluster
    roles = [f"{pods.replicas} × {pods.gpus} {role}" for role, pods in cluster.workers.items() if pods.gpus]
    return f"It takes {pluralize(cluster.gpus, 'GPU')} ({', '.join(roles)})" if roles else "It takes no GPU, only CPUs"


def _fit(latest: CachedResult[list[Finding]], namespace: str) -> list[StatusLine]:
    if (findings := latest.value) is None:
        return [
            StatusLine(latest.error, "problem") if latest.error else StatusLine("Checking whether it fits…", "quiet")
        ]
    lines = [StatusLine(f"This may be out of date: {latest.error}", "problem")] if latest.error else []
    verdicts = {finding.verdict for finding in findings}
    if Verdict.PROBLEM in verdicts:
        lines.append(StatusLine(f"It would not start in the namespace {namespace}:", "problem"))
    elif verdicts <= {Verdict.OK}:
        lines.append(StatusLine(f"It should fit in the namespace {namespace} now.", "good"))
    else:
        lines.append(StatusLine(f"It may fit in the namespace {namespace}:"))
    for verdict, tone in _TONES.items():
        opening = "Cannot tell: " if verdict is Verdict.UNKNOWN else ""
        for finding in findings:
            if finding.verdict is verdict:
                lines.append(StatusLine(opening + "; ".join(filter(None, [finding.message, finding.fix])), tone))
    return lines
