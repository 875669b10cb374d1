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
# The plugin's verbs, each with the RBAC verbs and resources that it uses.
RIGHTS_BY_VERB = {
    "launch": [*_READ, ("create", RESOURCE)],
    "launch with your own code": [*_STORAGE, *_CHANGE, ("delete", RESOURCE)],
    "launch --replace": [*_CHANGE, ("delete", RESOURCE)],
    "list": [("list", RESOURCE)],
    "status": _READ,
    **dict.fromkeys(("stop", "resume", "checkpoint"), _CHANGE),
    "resume --new-code": [*_STORAGE, *_CHANGE],
    "evaluate": [*_READ, ("list", RESOURCE), ("create", RESOURCE)],
    "export": [*_READ, ("create", RESOURCE), ("delete", RESOURCE)],
    "serve": [*_FORWARD, ("create", RESOURCE), ("delete", RESOURCE)],
    "delete": [*_READ, ("delete", RESOURCE)],
    **dict.fromkeys(("logs", "samples", "checkpoints", "download"), _STORAGE),
    "prune": [*_STORAGE, ("list", RESOURCE)],
    "ui": [*_STORAGE, *_CHANGE, ("list", RESOURCE)],
    "report": [*_STORAGE, ("list", "events"), ("get", "pods/log")],
    **dict.fromkeys(("exec", "stacks", "debug"), _EXEC),
    **dict.fromkeys(("debug --ide", "dashboard"), _FORWARD),
}


def check_rights(cluster: ClusterView) -> Iterator[Finding]:
    """Reports the rights that the user lacks, grouped by the verbs that need them.

    Without the rights to launch, nothing can run, which is a problem. Without another, only some verbs fail.
    """
    all_rights = dict.fromkeys(right for rights in RIGHTS_BY_VERB.values() for right in rights)
    denied_by_verbs: dict[tuple[str, ...], list[str]] = {}
    for right in all_rights:
        if not cluster.can_i(*right):
            verbs = tuple(verb for verb, rights in RIGHTS_BY_VERB.items() if right in rights)
            denied_by_verbs.setdefault(verbs, []).append(" ".join(right))
    for verbs, denied_rights in denied_by_verbs.items():
        yield Check.RIGHTS.finding(
            Verdict.PROBLEM if "launch" in verbs else Verdict.WARNING,
            f"you may not {' or '.join(denied_rights)} (for {', '.join(verbs)})",
            f"ask for the role nrl-editor in {cluster.namespace}",
        )
    if not denied_by_verbs:
        yield Check.RIGHTS.ok(f"you have what every verb needs in {cluster.namespace}")
