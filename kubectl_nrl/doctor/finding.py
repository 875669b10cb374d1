"""What a check has to say."""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum

from kubectl_nrl.output import terminal
from nrl_api.errors import one_line, suggestion
from nrl_api.schema.base import Record


class Verdict(StrEnum):
    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"
    UNKNOWN = "cannot tell"


class Finding(Record):
    check: str
    verdict: Verdict
    message: str
    fix: str | None = None


class Check(StrEnum):
    CLUSTER = "cluster"
    CRD = "crd"
    OPERATOR = "operator"
    KUBERAY = "kuberay"
    RIGHTS = "rights"
    NETWORK = "network"
    STORAGE = "storage"
    GPUS = "gpus"
    MANIFEST = "manifest"
    PROFILE = "profile"
    PODS = "pods"
    QUEUE = "queue"
    DEVICES = "devices"
    FIT = "fit"
    QUOTA = "quota"
    CLAIMS = "claims"
    CONFIG = "config"
    IMAGE = "image"

    def finding(self, verdict: Verdict, message: str, fix: str | None = None) -> Finding:
        return Finding(check=self.value, verdict=verdict, message=one_line(message), fix=fix and one_line(fix, 400))

    def ok(self, message: str) -> Finding:
        return self.finding(Verdict.OK, message)

    def warning(self, message: str, fix: str | None = None) -> Finding:
        return self.finding(Verdict.WARNING, message, fix)

    def problem(self, message: str, fix: str | None = None) -> Finding:
        """Without `fix`, the message holds it."""
        return self.finding(Verdict.PROBLEM, message, fix)

    def unknown(self, message: str) -> Finding:
        return self.finding(Verdict.UNKNOWN, message)


def nearest(word: str, known: Iterable[str], otherwise: str) -> str:
    """A fix for an unknown name."""
    names = sorted(set(known))
    hint = suggestion(word, names)
    if hint.startswith("did you mean"):
        return hint
    return f"{otherwise}, or {hint}" if names else otherwise


def format_findings(findings: Sequence[Finding]) -> str:
    rows = [[each.verdict, each.check, "; ".join(filter(None, [each.message, each.fix]))] for each in findings]
    counts = Counter(finding.verdict for finding in findings)
    problems, warnings, unknown = (counts[verdict] for verdict in (Verdict.PROBLEM, Verdict.WARNING, Verdict.UNKNOWN))
    summary = [counted(problems, "problem"), counted(warnings, "warning")]
    return f"{terminal.table(rows)}\n\n{', '.join(summary)}" + (f", {unknown} not checked" if unknown else "")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
