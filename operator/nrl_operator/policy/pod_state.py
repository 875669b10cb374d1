"""What the operator needs to know of a pod."""

import re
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
from nrl_operator.manifests.disruption import waits_for_dead_node
from nrl_operator.manifests.objects import EXTRA_ROLLOUT_GROUP
from nrl_operator.manifests.scheduling import KUEUE_LABEL

_GROUP_LABEL = "ray.io/group"
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_COMMAND_DID_NOT_RUN = ("StartError", "ContainerCannotRun")
_FIRST_SIGNAL_CODE = 129
_STUCK_AFTER_GRACE = timedelta(seconds=30)
_KUEUE_GATE = {"name": "kueue.x-k8s.io/admission"}
# What `ray start` prints when one of its processes has died: that one's name, the end of its log, and then noise.
_RAY_PROCESS = re.compile(r"\w+ \[exit code=[^\]]+\]")
_RAY_GIVES_UP = "Remaining processes will be killed"
_NOISE = re.compile(r"----- (BEGIN|END) .* tail|GOAWAY")


@dataclass(frozen=True)
class ContainerExit:
    """How a container has terminated."""

    code: int | None  # None if the pod as a whole has failed.
    reason: str
    message: str  # Its termination message: a preflight's summary, or else the end of its output.

    @classmethod
    def of(cls, terminated: Json) -> "ContainerExit":
        """Reads the `terminated` state of a container's status."""
        return cls(terminated["exitCode"], terminated.get("reason", ""), terminated.get("message", ""))

    @property
    def preflight_summary(self) -> AttemptSummary | None:
        """The summary that a preflight has left as its termination message, if it got that far."""
        try:
            summary = AttemptSummary.model_validate_json(self.message)
        except ValidationError:
            return None
        return summary if summary.ended else None

    @property
    def cause(self) -> str:
        """The line of its last output that is most likely to say why it ended."""
        return _likely_cause(self.message)


@dataclass(frozen=True)
class PodState:
    """The facts of a pod that decisions rest on. The cache keeps these in place of whole pods."""

    name: str
    uid: str
    role: str
    ip: str | None = None
    scheduled: bool = False
    started: bool = False  # Whether any container has run.
    ready: bool = False
    ended: bool = False  # Whether its phase is Succeeded or Failed, which is final.
    restarts: int = 0  # Of its Ray container.
    problem: str | None = None  # Why it is not running, in words for a status message.
    attempt: str | None = None  # The number in its label.
    deleting: bool = False
    exit: ContainerExit | None = None  # None if the cluster ended it, for no fault of its own.
    node: str | None = None
    gpus: int = 0
    node_lost: bool = False
    waits_for_dead_node: bool = False  # Whether the user has given it a longer toleration of that.
    grace_ends: datetime | None = None  # Set while it is being deleted, unless that is by force.
    crash: ContainerExit | None = None  # The last exit of its Ray container.
    crashed_at: datetime | None = None
    custom_scheduler: bool = False  # Whether its scheduler is not Kubernetes' default.
    created_at: datetime | None = None
    scheduled_at: datetime | None = None
    gated_in: str | None = None  # The queue in which Kueue holds this very pod back.
    claims: frozenset[str] = frozenset()
    init_failures: int = 0  # Of an init container that has not succeeded yet.
    reporter_crash: ContainerExit | None = None  # Set while the kubelet backs off from starting the reporter again.
    waiting_reason: str | None = None  # The kubelet's word for why a container has not started, unless that is normal.
    is_extra: bool = False  # Whether it is one of the rollout pods that the operator adds.
    slot: int | None = None  # A sandbox's place in its pool.
    row_image: str | None = None  # The image of a sandbox that does not have its pool's.
    failed_start: ContainerExit | None = None  # The exit of a sandbox's agent that was never ready.

    @property
    def unschedulable(self) -> bool:
        """Whether a scheduler has found no node for it, or a gate holds it back."""
        return not self.scheduled and not self.gone and bool(self.problem)

    @property
    def gone(self) -> bool:
        """Whether it has ended or is being deleted."""
        return self.deleting or self.ended

    @property
    def in_grace_period(self) -> bool:
        """Whether it has been told to go, and still has time to save."""
        return bool(self.grace_ends) and not self.ended and not self.node_lost

    def time_on_node(self, now: datetime) -> timedelta:
        return now - (self.scheduled_at or now)

    def is_stuck_terminating(self, now: datetime) -> bool:
        """Whether it is being deleted, and no kubelet will ever finish that."""
        return self.grace_ends is not None and (self.node_lost or now > self.grace_ends + _STUCK_AFTER_GRACE)

    @classmethod
    def of(cls, pod: Json) -> "PodState":
        """Reads a pod as the API server gives it."""
        metadata = pod["metadata"]
        labels = metadata.get("labels", {})
        status = pod.get("status", {})
        conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
        containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
        ray_containers = [container for container in containers if container["name"] == RAY]

        deleting = "deletionTimestamp" in metadata
        is_graceful = deleting and metadata.get("deletionGracePeriodSeconds")
        ended = status.get("phase") in ("Failed", "Succeeded")
        ready = conditions.get("Ready", {}).get("status") == "True"
        scheduling = conditions.get("PodScheduled", {})
        crash = _last_termination(ray_containers)
        slot = labels.get(names.SLOT_LABEL, "")

        disruption = conditions.get("DisruptionTarget", {})
        removed_by = disruption.get("reason") if disruption.get("status") == "True" else None
        # Taints also evict from healthy nodes, but there the pod is still ready.
        node_lost = removed_by == "DeletionByPodGC" or (removed_by == "DeletionByTaintManager" and not ready)
        rejected_by_kubelet = status.get("reason", "").startswith("OutOf")
        disrupted = deleting or rejected_by_kubelet or bool(removed_by)

        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            role=labels.get(names.ROLE_LABEL, ""),
            is_extra=labels.get(_GROUP_LABEL) == EXTRA_ROLLOUT_GROUP,
            ip=status.get("podIP"),
            scheduled=bool(pod["spec"].get("nodeName")),
            started=any("containerID" in container for container in containers),
            ready=ready and not deleting and not ended,
            ended=ended,
            restarts=sum(container["restartCount"] for container in ray_containers),
            problem=_problem(status, conditions, containers),
            attempt=labels.get(names.ATTEMPT_LABEL),
            deleting=deleting,
            exit=None if disrupted else _exit(status, containers),
            node=pod["spec"].get("nodeName"),
            gpus=_gpus(pod),
            node_lost=node_lost,
            waits_for_dead_node=waits_for_dead_node(pod["spec"].get("tolerations", ())),
            grace_ends=datetime.fromisoformat(metadata["deletionTimestamp"]) if is_graceful else None,
            crash=ContainerExit.of(crash) if crash else None,
            crashed_at=_time(crash.get("finishedAt")) if crash else None,
            custom_scheduler=pod["spec"].get("schedulerName", "default-scheduler") != "default-scheduler",
            created_at=_time(metadata.get("creationTimestamp")),
            scheduled_at=_time(scheduling.get("lastTransitionTime")) if scheduling.get("status") == "True" else None,
            gated_in=_gated_in(pod),
            claims=_claims(pod),
            init_failures=_init_failures(status),
            reporter_crash=_reporter_crash(containers),
            waiting_reason=_waiting_reason(containers),
            slot=int(slot) if slot.isdecimal() else None,
            row_image=metadata.get("annotations", {}).get(names.ROW_IMAGE_ANNOTATION),
            failed_start=None if disrupted or not slot else _failed_start(containers, conditions.get("Ready", {})),
        )


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _gpus(pod: Json) -> int:
    total = 0
    for container in pod["spec"].get("containers", ()):
        limit = str(container.get("resources", {}).get("limits", {}).get(GPU, ""))
        if limit.isdigit():
            total += int(limit)
    return total


def _gated_in(pod: Json) -> str | None:
    if _KUEUE_GATE not in pod["spec"].get("schedulingGates", ()):
        return None
    return str(pod["metadata"].get("labels", {}).get(KUEUE_LABEL, "(none)"))


def _claims(pod: Json) -> frozenset[str]:
    sources = (volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", ()))
    return frozenset(source["claimName"] for source in sources if source)


def _last_termination(containers: list[Json]) -> Json | None:
    """Returns the current or else the previous `terminated` state of the first container that has one."""
    for container in containers:
        for key in ("state", "lastState"):
            terminated: Json | None = container.get(key, {}).get("terminated")
            if terminated is not None:
                return terminated
    return None


def _is_crash_looping(container: Json) -> bool:
    return bool(container.get("state", {}).get("waiting", {}).get("reason") == "CrashLoopBackOff")


def _init_failures(status: Json) -> int:
    failing = filter(_is_crash_looping, status.get("initContainerStatuses", ()))
    return max((container["restartCount"] + 1 for container in failing), default=0)


def _reporter_crash(containers: list[Json]) -> ContainerExit | None:
    for container in filter(_is_crash_looping, containers):
        terminated = container.get("lastState", {}).get("terminated")
        if container["name"] == REPORTER and terminated:
            return ContainerExit.of(terminated)
    return None


def _waiting_reason(containers: list[Json]) -> str | None:
    reasons = (container.get("state", {}).get("waiting", {}).get("reason") for container in containers)
    return next((reason for reason in reasons if reason not in (None, *_ORDINARY_WAITS)), None)


def _failed_start(containers: list[Json], readiness: Json) -> ContainerExit | None:
    """Returns the exit of a sandbox's container, if the pod's readiness has not changed since that was started."""
    terminated = _last_termination([container for container in containers if container["name"] == names.SANDBOX_ROLE])
    if not terminated or terminated["exitCode"] >= _FIRST_SIGNAL_CODE:
        return None
    if terminated.get("reason") in _COMMAND_DID_NOT_RUN:
        return ContainerExit.of(terminated)
    started_at = _time(terminated.get("startedAt"))
    changed_at = _time(readiness.get("lastTransitionTime"))
    was_never_ready = readiness.get("status") == "False" and started_at and changed_at and changed_at <= started_at
    return ContainerExit.of(terminated) if was_never_ready else None


def _exit(status: Json, containers: list[Json]) -> ContainerExit | None:
    """Returns the Ray container's exit. A pod can also fail by a limit of its own, or by an init container."""
    pod_failed = status.get("phase") == "Failed"
    if pod_failed and "reason" in status:
        return ContainerExit(None, status["reason"], status.get("message", ""))
    exits = {
        container["name"]: ContainerExit.of(terminated)
        for container in containers
        if (terminated := container.get("state", {}).get("terminated"))
    }
    if RAY in exits:
        return exits[RAY]
    return next((container_exit for container_exit in exits.values() if pod_failed and container_exit.code), None)


def _problem(status: Json, conditions: dict[str, Json], containers: list[Json]) -> str | None:
    scheduling = conditions.get("PodScheduled", {})
    if scheduling.get("status") == "False":
        return f"cannot be scheduled: {scheduling.get('message') or scheduling.get('reason')}"
    if "reason" in status:
        return _describe(status)
    disruption = conditions.get("DisruptionTarget", {})
    if disruption.get("status") == "True":
        return _describe(disruption)
    for container in containers:
        terminated = _last_termination([container])
        if terminated and terminated["exitCode"] and not container["ready"]:
            code = terminated["exitCode"]
            return f"its container {container['name']} exited with code {code} ({_describe(terminated)})"
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") not in (None, *_ORDINARY_WAITS):
            return _describe(waiting)
    return None


def _describe(state: Json) -> str:
    """Returns the reason and the message of a status, a condition or a container's state, as one line."""
    return ": ".join(filter(None, [state.get("reason"), _likely_cause(state.get("message", ""))]))


def _likely_cause(output: str) -> str:
    """Returns the last informative line of a container's output."""
    # The operator knows no Secret's value, so it can blank out only tokens of known forms.
    output = Mask().text(strip_ansi(output))
    lines = takewhile(lambda line: _RAY_GIVES_UP not in line, output.splitlines())
    informative = [line.strip() for line in lines if line.strip() and not _NOISE.search(line)]
    last_line = informative[-1] if informative else ""
    process = _RAY_PROCESS.search(output)
    return f"{process[0]}: {last_line}" if process and process[0] not in last_line else last_line
