"""What a decision is made from, and what it can ask for."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from enum import Enum, auto

from nrl_api import names
from nrl_api.causes import Cause
from nrl_api.protocol.events import AttemptEnded, AttemptSummary
from nrl_api.schema.base import Json
from nrl_api.spec.recovery import Checkpoints, Deadlines, Retries
from nrl_api.spec.root import Spec
from nrl_api.status import Attempt, FrozenProfile, Outcome, Status
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.manifests.objects import RELEASED_ANNOTATION, SIZING_HASH_ANNOTATION, TEMPLATE_HASH_ANNOTATION
from nrl_operator.manifests.scheduling import KUEUE_LABEL
from nrl_operator.policy.node_state import NodeState
from nrl_operator.policy.pod_state import PodState

POLL_SECONDS = 2.0
WAIT_SECONDS = 5.0
QUIET_SECONDS = 10.0  # For a run that trains, since its head tells of any news.


@dataclass(frozen=True)
class ClusterState:
    """The RayCluster that has the run's name."""

    uid: str
    run_uid: str | None
    attempt: str | None
    deleting: bool = False
    refusal: str | None = None  # Why KubeRay could not create a pod.
    rollout_replicas: int | None = None
    shape: str | None = None
    sizing: str | None = None  # Identifies the models that its pods' memory requests are for.
    released_at: datetime | None = None  # By a run that has ended, for the next.
    suspended: bool = False  # By Kueue.
    queue: str | None = None  # Kueue may have given it the namespace's default.
    admitted: bool = False  # By Kueue, which then sets `suspend` to false. Without Kueue that is unset.
    token_secret: str | None = None  # The name of the Secret from which its head takes the token.

    @classmethod
    def of(cls, cluster: Json) -> "ClusterState":
        metadata = cluster["metadata"]
        failures = (
            condition.get("message")
            for condition in cluster.get("status", {}).get("conditions", ())
            if condition["type"] == "ReplicaFailure" and condition["status"] == "True"
        )
        groups = cluster["spec"].get("workerGroupSpecs") or ()
        annotations = metadata.get("annotations", {})
        released_at = None
        with suppress(KeyError, ValueError):
            released_at = datetime.fromisoformat(annotations[RELEASED_ANNOTATION]).astimezone(UTC)
        return cls(
            uid=metadata["uid"],
            run_uid=metadata.get("labels", {}).get(names.UID_LABEL),
            attempt=metadata.get("labels", {}).get(names.ATTEMPT_LABEL),
            deleting="deletionTimestamp" in metadata,
            refusal=next(failures, None),
            rollout_replicas=next((group.get("replicas") for group in groups if group["groupName"] == "rollout"), None),
            shape=annotations.get(TEMPLATE_HASH_ANNOTATION),
            sizing=annotations.get(SIZING_HASH_ANNOTATION),
            released_at=released_at,
            suspended=bool(cluster["spec"].get("suspend")),
            queue=metadata.get("labels", {}).get(KUEUE_LABEL),
            admitted=cluster["spec"].get("suspend") is False,
            token_secret=_token_secret(cluster),
        )


def _token_secret(cluster: Json) -> str | None:
    head = cluster["spec"].get("headGroupSpec", {}).get("template", {}).get("spec", {})
    for container in head.get("containers", ()):
        for variable in container.get("env", ()):
            secret: str = variable.get("valueFrom", {}).get("secretKeyRef", {}).get("name", "")
            if variable["name"] == "RAY_AUTH_TOKEN" and secret.startswith(f"{cluster['metadata']['name']}-token-"):
                return secret
    return None


class JobPhase(Enum):
    UNKNOWN = auto()  # Ray did not answer, which says nothing about the job.
    MISSING = auto()
    ACTIVE = auto()
    ENDED = auto()


@dataclass(frozen=True)
class Job:
    phase: JobPhase = JobPhase.UNKNOWN
    message: str = ""
    ended_at: datetime | None = None

    @property
    def over(self) -> bool:
        return self.phase in (JobPhase.ENDED, JobPhase.MISSING)


@dataclass(frozen=True)
class ActionError:
    """Why the action that was just taken did not work."""

    message: str
    permanent: bool


@dataclass(frozen=True)
class AttemptResult:
    outcome: Outcome
    cause: Cause | None
    message: str
    node: str | None = None
    last_lines: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()
    signature: str | None = None

    @classmethod
    def of(cls, word: AttemptEnded, node: str | None = None) -> "AttemptResult":
        """By the trainer's own word. Unless it was asked to stop, it does so only when a pod must leave."""
        cause = {"Succeeded": None, "Stopped": Cause.PREEMPTED, "Failed": Cause.EXCEPTION}[word.outcome]
        details = tuple(word.last_lines), tuple(word.problems), word.signature
        return cls(word.outcome, cause and (word.cause or cause), word.message, node, *details)


class Action(Enum):
    CREATE_CLUSTER = auto()
    SUBMIT = auto()
    REQUEST_STOP = auto()
    DELETE_CLUSTER = auto()
    CREATE_PREFLIGHT = auto()
    DELETE_PREFLIGHTS = auto()
    STOP_JOB = auto()  # The last attempt's.
    REQUEST_SAVE = auto()
    SCALE = auto()
    REMOVE_STRANDED = auto()
    DELETE_RUN = auto()
    RELEASE_CLUSTER = auto()
    ADOPT_CLUSTER = auto()
    SYNC_SERVICES = auto()
    VACATE_NODES = auto()
    RESTORE_TOKEN = auto()


@dataclass(frozen=True)
class Observed:
    owner: Owner
    generation: int
    spec: Spec | str  # Or why it cannot be read.
    status: Status
    site: Site  # Under the run's profile, which has also filled in the spec.
    now: datetime
    cluster: ClusterState | None = None
    pods: tuple[PodState, ...] = ()  # Ray's, and those of services.
    preflights: tuple[PodState, ...] = ()
    job: Job = Job()  # Of `watched`, as is the summary.
    summary: AttemptSummary | None = None
    warning: str | None = None  # From an Event, for what no status shows.
    refusal: ActionError | None = None
    save_request: str | None = None
    handing_over: bool = False
    checks_image: bool = False  # And does nothing else.
    shape: str | None = None  # Of the pods that the spec needs, if there are any on offer.
    profile: FrozenProfile | None = None
    profile_problem: str | None = None
    queue_reason: str | None = None  # Kueue's.
    nodes: Mapping[str, NodeState] = field(default_factory=dict)  # Only spot nodes, and those that are about to go.
    token_secret: str | None = None  # The name that the run's Secret has under the operator's present key.
    applied_by: str | None = None  # Flux or Argo CD.
    cluster_id: str | None = None

    @property
    def attempt(self) -> Attempt | None:
        """The one that has not ended."""
        return next((attempt for attempt in self.status.attempts if not attempt.outcome), None)

    @property
    def kept_step(self) -> int | None:
        """That a new attempt would go on from. A run that only generates keeps each step, in its buffer."""
        if isinstance(self.spec, Spec) and self.spec.mode == "generate":
            return (self.status.progress and self.status.progress.step) or None
        return self.status.checkpoints[0].step if self.status.checkpoints else None

    @property
    def last_attempt(self) -> Attempt | None:
        return self.status.attempts[-1] if self.status.attempts else None

    @property
    def watched(self) -> Attempt | None:
        """The one whose job matters: it is open, or the next is to follow it."""
        last = self.last_attempt
        return last if last and (not last.outcome or last.retry_at) else None

    def ending_is_in(self, status: Status) -> bool:
        """Whether that status makes the reporter's last words needless, so that a leaving head may go."""
        number = self.watched.number if self.watched and self.summary and self.summary.ended else None
        return any(attempt.number == number and attempt.outcome for attempt in status.attempts)

    @property
    def tear_down(self) -> Action | None:
        cluster = self.own_cluster
        return Action.DELETE_CLUSTER if cluster and not cluster.deleting else None

    @property
    def stranded(self) -> list[PodState]:
        """Pods that no kubelet will ever finish deleting."""
        return [pod for pod in self.pods + self.preflights if pod.stranded(self.now)]

    def notice_to(self, pod: PodState) -> str | None:
        """Why the pod's node is about to go. A pod that came after the notice tolerates it, and so would the next."""
        node = self.nodes.get(pod.node or "")
        if not node or not node.noticed_at or (pod.created_at and pod.created_at > node.noticed_at):
            return None
        return node.notice

    @property
    def pods_under_notice(self) -> list[PodState]:
        """The pods that are still on nodes that are about to go."""
        return [pod for pod in self.pods + self.preflights if not pod.gone and self.notice_to(pod)]

    @property
    def key_was_replaced(self) -> bool:
        """Whether the pods have a token that the operator can no longer derive."""
        cluster = self.own_cluster
        return bool(cluster and cluster.token_secret and cluster.token_secret != self.token_secret)

    @property
    def ray_pods(self) -> list[PodState]:
        return [pod for pod in self.pods if pod.role != names.SERVICE_ROLE]

    @property
    def queue(self) -> str | None:
        asked = self.spec.queue if isinstance(self.spec, Spec) else None
        return asked or (self.own_cluster.queue if self.own_cluster else None)

    @property
    def in_a_queue(self) -> bool:
        """Kueue suspends the cluster, or gates the preflight. A gang scheduler holds all of its pods back."""
        if self.preflight and self.preflight.gated_in:
            return True
        cluster = self.own_cluster
        pods = self.ray_pods
        held_back = self.queue and pods and all(pod.own_scheduler and not pod.scheduled for pod in pods)
        return bool(cluster and not cluster.deleting and (cluster.suspended or held_back))

    @property
    def trainers(self) -> str:
        uids = sorted(pod.uid for pod in self.pods if pod.role == "trainer" and not pod.ended)
        return hashlib.sha256(" ".join(uids).encode()).hexdigest()[:16]

    @property
    def retries(self) -> Retries:
        return self.spec.retries if isinstance(self.spec, Spec) else Retries()

    @property
    def deadlines(self) -> Deadlines:
        return self.spec.deadlines if isinstance(self.spec, Spec) else Deadlines()

    @property
    def grace_period(self) -> timedelta:
        checkpoints = self.spec.checkpoints if isinstance(self.spec, Spec) else Checkpoints()
        return timedelta(seconds=checkpoints.grace_period_seconds)

    @property
    def run_directory(self) -> str:
        return self.owner.run_directory(self.spec.storage if isinstance(self.spec, Spec) else None)

    @property
    def own_cluster(self) -> ClusterState | None:
        return self.cluster if self.cluster and self.cluster.run_uid == self.owner.pod_uid else None

    @property
    def offered(self) -> ClusterState | None:
        """What an earlier run of this name has released."""
        cluster = self.cluster
        return cluster if cluster and cluster.released_at and not cluster.deleting and not self.own_cluster else None

    @property
    def head(self) -> PodState | None:
        """The pod that got the watched attempt's job, even if it is on its way out."""
        wanted = self.watched.head if self.watched else None
        return next((pod for pod in self.pods if wanted and pod.uid == wanted.uid), None)

    @property
    def preflight(self) -> PodState | None:
        number = str(self.attempt.number) if self.attempt else None
        return next((pod for pod in self.preflights if pod.attempt == number), None)


@dataclass(frozen=True)
class Decision:
    """The status is written first, and then the action is taken. Every action is safe to repeat."""

    status: Status
    action: Action | None = None
    requeue_seconds: float | None = None
