"""The results of checks, and the table that shows them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum

from kubectl_nrl.output import terminal
from nrl_api.errors import one_line, suggestion
from nrl_api.schema.base import Record


class Verdict(StrEnum):
    """How a check came out. Only a problem makes `doctor` exit with an error."""

    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"
    UNKNOWN = "cannot tell"


class Finding(Record):
    """One line of the report. Its fields are the keys of `doctor -o json`."""

    check: str
    verdict: Verdict
    message: str
    fix: str | None = None

    @property
    def message_and_fix(self) -> str:
        return "; ".join(filter(None, [self.message, self.fix]))


class Check(StrEnum):
    """The name of a check, with a constructor for its findings of each verdict."""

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
        """Returns a problem. Leave `fix` out only if the message itself says what to do."""
        return self.finding(Verdict.PROBLEM, message, fix)

    def unknown(self, message: str) -> Finding:
        return self.finding(Verdict.UNKNOWN, message)


def suggest_name(unknown_name: str, existing_names: Iterable[str], fallback: str) -> str:
    """Returns the fix for a name that does not exist: a close match, or else `fallback` and the names that do."""
    names = sorted(set(existing_names))
    hint = suggestion(unknown_name, names)
    if hint.startswith("did you mean"):
        return hint
    return f"{fallback}, or {hint}" if names else fallback


def format_findings(findings: Sequence[Finding]) -> str:
    """Returns a table of the findings, followed by a line that counts them."""
    rows = [[finding.verdict, finding.check, finding.message_and_fix] for finding in findings]
    counts = Counter(finding.verdict for finding in findings)
    totals = [pluralize(counts[Verdict.PROBLEM], "problem"), pluralize(counts[Verdict.WARNING], "warning")]
    if counts[Verdict.UNKNOWN]:
        totals.append(f"{counts[Verdict.UNKNOWN]} not checked")
    return f"{terminal.table(rows)}\n\n{', '.join(totals)}"


def pluralize(count: int, noun: str) -> str:
    """Returns a count with its noun, such as `1 node` or `2 nodes`."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
