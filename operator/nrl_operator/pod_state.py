"""The little that we need to know of a pod."""

from dataclasses import dataclass

from nrl_api import names
from nrl_api.base import Json
from nrl_operator.manifests.pods import RAY

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class Exit:
    code: int | None
    reason: str
    message: str

    @property
    def reported(self) -> bool:
        """Whether the trainer itself has said what went wrong."""
        return self.code == 1 and bool(self.message)


@dataclass(frozen=True)
class PodState:
    name: str
    uid: str
    role: str
    ip: str | None = None
    scheduled: bool = False
    started: bool = False  # Whether any container has run.
    ready: bool = False
    gone: bool = False  # Being deleted, or ended for good.
    restarts: int = 0
    problem: str | None = None
    attempt: str | None = None
    deleting: bool = False
    exit: Exit | None = None  # Unless the cluster ended it, for no fault of its own.

    @classmethod
    def of(cls, pod: Json) -> "PodState":
        metadata, status = pod["metadata"], pod.get("status", {})
        conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
        containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
        deleting = "deletionTimestamp" in metadata
        gone = deleting or status.get("phase") in ("Failed", "Succeeded")
        crowded_out = status.get("reason", "").startswith("OutOf")
        disrupted = deleting or crowded_out or conditions.get("DisruptionTarget", {}).get("status") == "True"
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            role=metadata.get("labels", {}).get(names.ROLE_LABEL, ""),
            ip=status.get("podIP"),
            scheduled=bool(pod["spec"].get("nodeName")),
            started=any("containerID" in container for container in containers),
            ready=not gone and conditions.get("Ready", {}).get("status") == "True",
            gone=gone,
            restarts=sum(container["restartCount"] for container in containers if container["name"] == RAY),
            problem=_problem(status, conditions, containers),
            attempt=metadata.get("labels", {}).get(names.ATTEMPT_LABEL),
            deleting=deleting,
            exit=None if disrupted else _exit(status, containers),
        )


def _exit(status: Json, containers: list[Json]) -> Exit | None:
    """A pod can also fail by a limit of its own, or by an init container."""
    pod_failed = status.get("phase") == "Failed"
    if pod_failed and "reason" in status:
        return Exit(None, status["reason"], status.get("message", ""))
    ends = [(each["name"], end) for each in containers if (end := each.get("state", {}).get("terminated"))]
    main = [end for name, end in ends if name == RAY]
    for end in main or [end for _, end in ends if pod_failed and end["exitCode"]]:
        return Exit(end["exitCode"], end.get("reason", ""), end.get("message", ""))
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
    return ": ".join(filter(None, [state.get("reason"), state.get("message")]))
