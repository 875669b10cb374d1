"""The little that we need to know of a pod."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import takewhile

from pydantic import ValidationError

from nrl_api import names
from nrl_api.protocol.events import AttemptSummary
from nrl_api.redaction.ansi import strip_ansi
from nrl_api.redaction.masking import Mask
from nrl_api.schema.base import Json
from nrl_operator.manifests.containers import GPU, RAY, REPORTER
from nrl_operator.manifests.scheduling import KUEUE_LABEL

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_OVERDUE = timedelta(seconds=30)
_KUEUE_GATE = {"name": "kueue.x-k8s.io/admission"}
# What `ray start` prints when one of its processes has died: that one's name, the end of its log, and then noise.
_RAY_PROCESS = re.compile(r"\w+ \[exit code=[^\]]+\]")
_RAY_GIVES_UP = "Remaining processes will be killed"
_NOISE = re.compile(r"----- (BEGIN|END) .* tail|GOAWAY")


@dataclass(frozen=True)
class Exit:
    code: int | None
    reason: str
    message: str

    @classmethod
    def of(cls, terminated: Json) -> "Exit":
        return cls(terminated["exitCode"], terminated.get("reason", ""), terminated.get("message", ""))

    @property
    def verdict(self) -> AttemptSummary | None:
        """A preflight's own word. Without it, the message is the end of the container's output."""
        with suppress(ValidationError):
            summary = AttemptSummary.model_validate_json(self.message)
            return summary if summary.ended else None
        return None

    @property
    def cause(self) -> str:
        """The line of its last output that is most likely to say why it ended."""
        return _cause_in(self.message)


@dataclass(frozen=True)
class PodState:
    name: str
    uid: str
    role: str
    ip: str | None = None
    scheduled: bool = False
    started: bool = False  # Whether any container has run.
    ready: bool = False
    ended: bool = False  # For good.
    restarts: int = 0
    problem: str | None = None
    attempt: str | None = None
    deleting: bool = False
    exit: Exit | None = None  # Unless the cluster ended it, for no fault of its own.
    node: str | None = None
    gpus: int = 0
    node_lost: bool = False
    grace_ends: datetime | None = None  # Unless it was deleted by force.
    crash: Exit | None = None  # The last end of its Ray container.
    crashed_at: datetime | None = None
    own_scheduler: bool = False  # Other than Kubernetes'.
    created_at: datetime | None = None
    scheduled_at: datetime | None = None
    gated_in: str | None = None  # The queue in which Kueue holds this very pod back.
    claims: frozenset[str] = frozenset()
    init_failures: int = 0  # Of an init container that has not succeeded yet.
    reporter_crash: Exit | None = None  # While the kubelet backs off from starting the reporter again.

    @property
    def unschedulable(self) -> bool:
        """Whether a scheduler has found no node for it, or a gate holds it back."""
        return not self.scheduled and not self.gone and bool(self.problem)

    @property
    def gone(self) -> bool:
        return self.deleting or self.ended

    @property
    def leaving(self) -> bool:
        """It has been told to go, and has time to save."""
        return bool(self.grace_ends) and not self.ended and not self.node_lost

    def time_on_node(self, now: datetime) -> timedelta:
        return now - (self.scheduled_at or now)

    def stranded(self, now: datetime) -> bool:
        return self.grace_ends is not None and (self.node_lost or now > self.grace_ends + _OVERDUE)

    @classmethod
    def of(cls, pod: Json) -> "PodState":
        metadata = pod["metadata"]
        status = pod.get("status", {})
        conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
        containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
        deleting = "deletionTimestamp" in metadata
        ended = status.get("phase") in ("Failed", "Succeeded")
        ready = conditions.get("Ready", {}).get("status") == "True"
        scheduling = conditions.get("PodScheduled", {})
        disruption = conditions.get("DisruptionTarget", {})
        removed_by = disruption.get("reason") if disruption.get("status") == "True" else None
        # Taints also evict from healthy nodes, but there the pod is still ready.
        node_lost = removed_by == "DeletionByPodGC" or (removed_by == "DeletionByTaintManager" and not ready)
        graceful = deleting and metadata.get("deletionGracePeriodSeconds")
        states = (each.get(key, {}) for each in containers if each["name"] == RAY for key in ("state", "lastState"))
        crash = next((state["terminated"] for state in states if "terminated" in state), None)
        limits = (each.get("resources", {}).get("limits", {}) for each in pod["spec"].get("containers", ()))
        crowded_out = status.get("reason", "").startswith("OutOf")
        disrupted = deleting or crowded_out or bool(removed_by)
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            role=metadata.get("labels", {}).get(names.ROLE_LABEL, ""),
            ip=status.get("podIP"),
            scheduled=bool(pod["spec"].get("nodeName")),
            started=any("containerID" in container for container in containers),
            ready=ready and not deleting and not ended,
            ended=ended,
            restarts=sum(container["restartCount"] for container in containers if container["name"] == RAY),
            problem=_problem(status, conditions, containers),
            attempt=metadata.get("labels", {}).get(names.ATTEMPT_LABEL),
            deleting=deleting,
            exit=None if disrupted else _exit(status, containers),
            node=pod["spec"].get("nodeName"),
            gpus=sum(int(count) for each in limits if (count := str(each.get(GPU, ""))).isdigit()),
            node_lost=node_lost,
            grace_ends=datetime.fromisoformat(metadata["deletionTimestamp"]) if graceful else None,
            crash=Exit.of(crash) if crash else None,
            crashed_at=_time(crash.get("finishedAt")) if crash else None,
            own_scheduler=pod["spec"].get("schedulerName", "default-scheduler") != "default-scheduler",
            created_at=_time(metadata.get("creationTimestamp")),
            scheduled_at=_time(scheduling.get("lastTransitionTime")) if scheduling.get("status") == "True" else None,
            gated_in=_gated_in(pod),
            claims=_claims(pod),
            init_failures=_init_failures(status),
            reporter_crash=_reporter_crash(containers),
        )


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _gated_in(pod: Json) -> str | None:
    if _KUEUE_GATE not in pod["spec"].get("schedulingGates", ()):
        return None
    return str(pod["metadata"].get("labels", {}).get(KUEUE_LABEL, "(none)"))


def _claims(pod: Json) -> frozenset[str]:
    sources = (volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", ()))
    return frozenset(source["claimName"] for source in sources if source)


def _backs_off(container: Json) -> bool:
    return bool(container.get("state", {}).get("waiting", {}).get("reason") == "CrashLoopBackOff")


def _init_failures(status: Json) -> int:
    failing = filter(_backs_off, status.get("initContainerStatuses", ()))
    return max((container["restartCount"] + 1 for container in failing), default=0)


def _reporter_crash(containers: list[Json]) -> Exit | None:
    for container in filter(_backs_off, containers):
        if container["name"] == REPORTER and (end := container.get("lastState", {}).get("terminated")):
            return Exit.of(end)
    return None


def _exit(status: Json, containers: list[Json]) -> Exit | None:
    """A pod can also fail by a limit of its own, or by an init container."""
    pod_failed = status.get("phase") == "Failed"
    if pod_failed and "reason" in status:
        return Exit(None, status["reason"], status.get("message", ""))
    ends = [(each["name"], end) for each in containers if (end := each.get("state", {}).get("terminated"))]
    main = [end for name, end in ends if name == RAY]
    for end in main or [end for _, end in ends if pod_failed and end["exitCode"]]:
        return Exit.of(end)
    return None


def _problem(status: Json, conditions: dict[str, Json], containers: list[Json]) -> str | None:
    if (scheduling := conditions.get("PodScheduled", {})).get("status") == "False":
        return f"cannot be scheduled: {scheduling.get('message') or scheduling.get('reason')}"
    if "reason" in status:
        return _described(status)
    if (disruption := conditions.get("DisruptionTarget", {})).get("status") == "True":
        return _described(disruption)
    for container in containers:
        state = container.get("state", {})
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
        if ended and ended["exitCode"] and not container["ready"]:
            return f"its container {container['name']} exited with code {ended['exitCode']} ({_described(ended)})"
        if state.get("waiting", {}).get("reason") not in (None, *_ORDINARY_WAITS):
            return _described(state["waiting"])
    return None


def _described(state: Json) -> str:
    return ": ".join(filter(None, [state.get("reason"), _cause_in(state.get("message", ""))]))


def _cause_in(output: str) -> str:
    """The operator knows no Secret's value, so it can blank out only tokens of known forms."""
    output = Mask().text(strip_ansi(output))
    lines = takewhile(lambda line: _RAY_GIVES_UP not in line, output.splitlines())
    telling = [line.strip() for line in lines if line.strip() and not _NOISE.search(line)]
    last = telling[-1] if telling else ""
    process = _RAY_PROCESS.search(output)
    return f"{process[0]}: {last}" if process and process[0] not in last else last
