"""What a decision is made from, and what it can ask for."""

from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto

from nrl_api import names
from nrl_api.base import Json
from nrl_api.events import Summary
from nrl_api.spec import Spec
from nrl_api.status import Attempt, Reader, Status
from nrl_operator.manifests.inputs import Owner
from nrl_operator.pod_state import PodState


@dataclass(frozen=True)
class ClusterState:
    """The RayCluster that has the run's name."""

    uid: str
    run_uid: str | None
    attempt: str | None
    deleting: bool = False
    refusal: str | None = None  # Why KubeRay could not create a pod.

    @classmethod
    def of(cls, cluster: Json) -> "ClusterState":
        metadata = cluster["metadata"]
        failures = (
            condition.get("message")
            for condition in cluster.get("status", {}).get("conditions", ())
            if condition["type"] == "ReplicaFailure" and condition["status"] == "True"
        )
        return cls(
            uid=metadata["uid"],
            run_uid=metadata.get("labels", {}).get(names.UID_LABEL),
            attempt=metadata.get("labels", {}).get(names.ATTEMPT_LABEL),
            deleting="deletionTimestamp" in metadata,
            refusal=next(failures, None),
        )


class JobPhase(Enum):
    UNKNOWN = auto()  # Ray did not answer, which says nothing about the job.
    MISSING = auto()
    LOCKED_OUT = auto()
    ACTIVE = auto()
    ENDED = auto()


@dataclass(frozen=True)
class Job:
    phase: JobPhase = JobPhase.UNKNOWN
    message: str = ""
    ended_at: datetime | None = None


@dataclass(frozen=True)
class Refusal:
    """Why the action that was just taken did not work."""

    message: str
    permanent: bool


@dataclass(frozen=True)
class Observed:
    owner: Owner
    generation: int
    spec: Spec | str  # Or why it cannot be read.
    status: Status
    reader: Reader
    now: datetime
    cluster: ClusterState | None = None
    pods: tuple[PodState, ...] = ()  # Ray's.
    preflights: tuple[PodState, ...] = ()
    job: Job = Job()
    summary: Summary | None = None
    warning: str | None = None  # From an Event, for what no status shows.
    refusal: Refusal | None = None

    @property
    def attempt(self) -> Attempt | None:
        """The one that has not ended."""
        return next((attempt for attempt in self.status.attempts if not attempt.outcome), None)

    @property
    def own_cluster(self) -> ClusterState | None:
        return self.cluster if self.cluster and self.cluster.run_uid == self.owner.uid else None

    @property
    def head(self) -> PodState | None:
        """The pod that got the attempt's job, even if it is on its way out."""
        wanted = self.attempt.head if self.attempt else None
        return next((pod for pod in self.pods if wanted and pod.uid == wanted.uid), None)

    @property
    def preflight(self) -> PodState | None:
        number = str(self.attempt.number) if self.attempt else None
        return next((pod for pod in self.preflights if pod.attempt == number), None)


class Action(Enum):
    CREATE_CLUSTER = auto()
    SUBMIT = auto()
    REQUEST_STOP = auto()
    DELETE_CLUSTER = auto()
    CREATE_PREFLIGHT = auto()
    DELETE_PREFLIGHTS = auto()


@dataclass(frozen=True)
class Decision:
    """The status is written first, and then the action is taken. Every action is safe to repeat."""

    status: Status
    action: Action | None = None
    requeue_seconds: float | None = None
