"""Checks the user's rights in the namespace against what each verb needs."""

from collections.abc import Iterator

from kubectl_nrl.doctor.cluster_view import ClusterView
from kubectl_nrl.doctor.finding import Check, Finding, Verdict
from nrl_api.names import RESOURCE

_READ = [("get", RESOURCE)]
_CHANGE = [*_READ, ("patch", RESOURCE)]
_EXEC = [*_READ, ("get", "pods"), ("list", "pods"), ("create", "pods/exec")]
_STORAGE = [*_EXEC, ("create", "pods"), ("delete", "pods")]
_FORWARD = [*_EXEC, ("create", "pods/portforward")]
RIGHTS_BY_VERB = {
    "launch": [*_READ, ("create", RESOURCE)],
    "launch with your own code": [*_STORAGE, *_CHANGE, ("delete", RESOURCE)],
    "launch --replace": [*_CHANGE, ("delete", RESOURCE)],
    "list": [("list", RESOURCE)],
    "status": _READ,
    **dict.fromkeys(("stop", "resume", "checkpoint"), _CHANGE),
    "delete": [*_READ, ("delete", RESOURCE)],
    **dict.fromkeys(("logs", "samples", "checkpoints", "download"), _STORAGE),
    "prune": [*_STORAGE, ("list", RESOURCE)],
    "ui": [*_STORAGE, *_CHANGE, ("list", RESOURCE)],
    "report": [*_STORAGE, ("list", "events"), ("get", "pods/log")],
    **dict.fromkeys(("exec", "stacks", "debug"), _EXEC),
    **dict.fromkeys(("debug --ide", "dashboard"), _FORWARD),
}


def rights(cluster: ClusterView) -> Iterator[Finding]:
    """Without the rights to launch nothing can run. Without another, only some verbs fail."""
    wanted = dict.fromkeys(right for needs in RIGHTS_BY_VERB.values() for right in needs)
    lacking: dict[tuple[str, ...], list[str]] = {}
    for right in wanted:
        if not cluster.may(*right):
            verbs = tuple(verb for verb, needs in RIGHTS_BY_VERB.items() if right in needs)
            lacking.setdefault(verbs, []).append(" ".join(right))
    for verbs, missing in lacking.items():
        yield Check.RIGHTS.finding(
            Verdict.PROBLEM if "launch" in verbs else Verdict.WARNING,
            f"you may not {' or '.join(missing)} (for {', '.join(verbs)})",
            f"ask for the role nrl-editor in {cluster.namespace}",
        )
    if not lacking:
        yield Check.RIGHTS.ok(f"you have what every verb needs in {cluster.namespace}")
