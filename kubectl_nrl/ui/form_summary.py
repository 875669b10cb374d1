"""Builds what stands beside the form: its faults, its size, whether it fits, and a preview of its data."""

from dataclasses import dataclass

from kubectl_nrl.doctor.finding import Finding, Verdict, pluralize
from kubectl_nrl.form.cluster_options import ClusterOptions
from kubectl_nrl.form.state import FormResult, FormState
from kubectl_nrl.output.terminal import sanitize
from kubectl_nrl.ui.background import CachedResult
from kubectl_nrl.ui.context import AppContext
from kubectl_nrl.ui.local_runs import is_run_directory
from kubectl_nrl.ui.tone import Tone
from kubectl_nrl.ui.verb_process import VerbProcess
from nrl_api.rlrun import RLRun

# Findings are shown in this order, and those that are ok not at all.
_TONES: dict[Verdict, Tone] = {Verdict.PROBLEM: "fault", Verdict.WARNING: "warning", Verdict.UNKNOWN: "quiet"}


@dataclass
class StatusLine:
    """A line of text for the browser, with its control characters made harmless."""

    text: str
    tone: Tone = ""

    def __post_init__(self) -> None:
        self.text = sanitize(self.text)


@dataclass(frozen=True)
class PreviewOutput:
    """What `kubectl nrl data` has printed so far, and lines that say how it is going."""

    output: str
    lines: list[StatusLine]


def unused_fields_notice(result: FormResult) -> str:
    """Names the values that the form keeps and the manifest leaves out."""
    if not result.unused:
        return ""
    paths = ", ".join(field.path for field in result.unused)
    return f"This run does not use these fields, so the manifest leaves them out. The form keeps their values: {paths}"


def status_lines(
    context: AppContext, result: FormResult, options: CachedResult[ClusterOptions], *, refresh: bool
) -> list[StatusLine]:
    """Returns the run's faults, its size, and whether it fits the cluster."""
    lines = [StatusLine(str(fault), "fault") for fault in result.faults]
    if result.run:
        lines.append(StatusLine(_describe_size(result.run), "heading"))
    if options.value:
        if result.run:
            findings = context.placement_findings(result.run, refresh=refresh)
            lines += _placement_lines(findings, options.value.namespace)
    elif options.error:
        message = f"No cluster, but you can download the run or launch it locally: {options.error}"
        lines.append(StatusLine(message, "quiet"))
    else:
        lines.append(StatusLine("Looking for a cluster…", "quiet"))
    return lines


def footnotes(context: AppContext, state: FormState, result: FormResult) -> list[StatusLine]:
    """Returns the lines below the manifest, which say what folders a launch would use."""
    lines = [StatusLine(f"Relative paths and your own code start from {state.folder}", "quiet")]
    if result.run:
        directory = context.local.folder / result.run.metadata.name
        if is_run_directory(directory):
            lines.append(StatusLine(f"{directory} holds a run, which a local launch would resume.", "warning"))
    return lines


def preview_inputs(state: FormState, result: FormResult) -> object:
    """Returns what a preview depends on. It is no longer shown once this has changed."""
    spec = result.document.get("spec", {})
    algorithm = spec.get("algorithm", {}).get("name")
    return [state.folder, spec.get("model"), spec.get("data"), spec.get("mode"), algorithm]


def preview_output(process: VerbProcess | None) -> PreviewOutput:
    if not process:
        return PreviewOutput("", [])
    if process.running:
        lines = [StatusLine("Reading the data…", "quiet")]
    else:
        lines = [StatusLine(problem, "problem") for problem in process.problems]
    return PreviewOutput(sanitize(process.output), lines)


def _describe_size(run: RLRun) -> str:
    cluster = run.spec.cluster
    roles = [f"{pods.replicas} × {pods.gpus} {role}" for role, pods in cluster.workers.items() if pods.gpus]
    if not roles:
        return "It takes no GPU, only CPUs"
    return f"It takes {pluralize(cluster.gpus, 'GPU')} ({', '.join(roles)})"


def _placement_lines(result: CachedResult[list[Finding]], namespace: str) -> list[StatusLine]:
    findings = result.value
    if findings is None:
        if result.error:
            return [StatusLine(result.error, "problem")]
        return [StatusLine("Checking whether it fits…", "quiet")]

    lines = []
    if result.error:
        lines.append(StatusLine(f"This may be out of date: {result.error}", "problem"))
    verdicts = {finding.verdict for finding in findings}
    if Verdict.PROBLEM in verdicts:
        lines.append(StatusLine(f"It would not start in the namespace {namespace}:", "problem"))
    elif verdicts <= {Verdict.OK}:
        lines.append(StatusLine(f"It should fit in the namespace {namespace} now.", "good"))
    else:
        lines.append(StatusLine(f"It may fit in the namespace {namespace}:"))
    for verdict, tone in _TONES.items():
        prefix = "Cannot tell: " if verdict is Verdict.UNKNOWN else ""
        for finding in findings:
            if finding.verdict is verdict:
                lines.append(StatusLine(prefix + finding.message_and_fix, tone))
    return lines
