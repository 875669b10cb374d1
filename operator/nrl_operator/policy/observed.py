"""Everything that a decision is made from."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import Enum, auto

from nrl_api import names
from nrl_api.protocol.events import AttemptSummary
from nrl_api.spec.root import Spec
from nrl_api.status import Attempt, FrozenProfile, Status
from nrl_operator.manifests import jobs
from nrl_operator.manifests.inputs import Owner, Site
from nrl_operator.policy.actions import ActionError, DeleteCluster, JobAddress
from nrl_operator.policy.cluster_state import ClusterState
from nrl_operator.policy.node_state import NodeState
from nrl_operator.policy.peer_state import PeerState
from nrl_operator.policy.pod_state import PodState
from nrl_operator.policy.stages import AttemptStage, stage_of
from nrl_operator.policy.updates import updated

_DEFAULT_SETTINGS = Spec.model_construct()


class JobPhase(Enum):
    """What Ray's Jobs API says of a job."""

    UNKNOWN = auto()  # Ray did not answer, which says nothing about the job.
    MISSING = auto()
    ACTIVE = auto()
    ENDED = auto()


@dataclass(frozen=True)
class RayJob:
    """An attempt's job, as Ray reports it."""

    phase: JobPhase = JobPhase.UNKNOWN
    message: str = ""
    ended_at: datetime | None = None
    is_strange_answer: bool = False  # Whether the phase is unknown although the head pod has answered.

    @property
    def is_over(self) -> bool:
        """Whether Ray has confirmed that the job is not running."""
        return self.phase in (JobPhase.ENDED, JobPhase.MISSING)


@dataclass(frozen=True)
class Observed:
    """One observation of a run: the RLRun, its cluster, its pods and their nodes, and what its head pod reports."""

    # The RLRun.
    owner: Owner
    generation: int
    spec: Spec | None  # With the profile's values filled in. None if it is invalid; `spec_error` then says why.
    status: Status
    site: Site  # With the run's profile.
    now: datetime
    spec_error: str = ""
    save_request: str | None = None  # From `kubectl nrl checkpoint`.
    handing_over: bool = False  # Whether `launch --replace` has asked for the cluster.
    checks_image: bool = False  # Whether the run only checks its image, for `doctor --image`.
    applied_by: str | None = None  # Flux or Argo CD.
    is_pruned: bool = False  # Whether its run directory has been deleted.
    sweep: str | None = None  # The name of its sweep.
    created_at: str = ""
    profile: FrozenProfile | None = None
    profile_problem: str | None = None

    # The objects around it.
    cluster: ClusterState | None = None
    pods: tuple[PodState, ...] = ()  # Ray's, and those of services and sandboxes.
    preflights: tuple[PodState, ...] = ()
    nodes: Mapping[str, NodeState] = field(default_factory=dict)  # Only spot nodes, and those that are about to go.
    peers: tuple[PeerState, ...] = ()  # Only the other runs that bear on this one.
    warning: str | None = None  # From an Event, for what no status shows.
    queue_reason: str | None = None  # Why Kueue has not admitted the run.
    template_hash: str | None = None  # Of the pods that the spec needs. Set only if a cluster is released or kept.
    token_secret: str | None = None  # The name that the run's Secret has under the operator's present key.
    cluster_id: str | None = None  # Of the Kubernetes cluster.

    # What the head pod says of `watched_attempt`.
    job: RayJob = RayJob()
    summary: AttemptSummary | None = None

    action_error: ActionError | None = None  # Set when the controller decides again after an action has failed.

    def with_status(self, **changes: object) -> "Observed":
        """Returns the same observation, with those fields of the status changed."""
        return replace(self, status=updated(self.status, **changes))

    @property
    def settings(self) -> Spec:
        """The spec to read limits and switches from: the defaults, if it is invalid.

        A live attempt goes on when its spec turns invalid, and still needs deadlines and retries. Build nothing from
        this; use `spec`.
        """
        return self.spec or _DEFAULT_SETTINGS

    @property
    def run_directory(self) -> str:
        return self.owner.run_directory(self.settings.storage)

    @property
    def resume_step(self) -> int | None:
        """The step that a new attempt would resume from. A run that only generates keeps each step, in its buffer."""
        if self.settings.mode == "generate":
            progress = self.status.progress
            return progress.step if progress and progress.step else None
        return self.status.checkpoints[0].step if self.status.checkpoints else None

    @property
    def last_attempt(self) -> Attempt | None:
        return self.status.attempts[-1] if self.status.attempts else None

    @property
    def open_attempt(self) -> Attempt | None:
        """The attempt that has not ended."""
        return next((attempt for attempt in self.status.attempts if stage_of(attempt).is_open), None)

    @property
    def watched_attempt(self) -> Attempt | None:
        """The attempt whose job matters: it is open, or the next one is to follow it."""
        last = self.last_attempt
        return last if last and stage_of(last) is not AttemptStage.ENDED else None

    def reported_result_is_in(self, status: Status) -> bool:
        """Whether that status holds the result that the reporter has given, so that a terminating head pod may go."""
        watched = self.watched_attempt
        if not (watched and self.summary and self.summary.ended):
            return False
        return any(attempt.number == watched.number and attempt.outcome for attempt in status.attempts)

    @property
    def own_cluster(self) -> ClusterState | None:
        """The RayCluster, unless it belongs to another run of this name."""
        return self.cluster if self.cluster and self.cluster.run_uid == self.owner.pod_uid else None

    @property
    def released_cluster(self) -> ClusterState | None:
        """The RayCluster, if an earlier run of this name has released it."""
        cluster = self.cluster
        return cluster if cluster and cluster.released_at and not cluster.deleting and not self.own_cluster else None

    @property
    def holds_pods(self) -> bool:
        """Whether the run's cluster or any of its pods, preflights aside, still exists."""
        return bool(self.own_cluster or self.pods)

    def teardown(self) -> DeleteCluster | None:
        """Returns the action that frees the run's pods, unless that is done or under way."""
        cluster = self.own_cluster
        return DeleteCluster(cluster.uid) if cluster and not cluster.deleting else None

    @property
    def key_was_replaced(self) -> bool:
        """Whether the pods have a token that the operator can no longer derive."""
        cluster = self.own_cluster
        return bool(cluster and cluster.token_secret and cluster.token_secret != self.token_secret)

    @property
    def queue(self) -> str | None:
        """The queue that the spec names, or else the one that Kueue has given the cluster."""
        cluster = self.own_cluster
        return self.settings.queue or (cluster.queue if cluster else None)

    @property
    def in_a_queue(self) -> bool:
        """Whether Kueue suspends the cluster or gates the preflight, or a gang scheduler holds all pods back."""
        if self.preflight_pod and self.preflight_pod.gated_in:
            return True
        cluster = self.own_cluster
        if not cluster or cluster.deleting:
            return False
        pods = self.ray_pods
        all_held_back = bool(self.queue and pods) and all(pod.custom_scheduler and not pod.scheduled for pod in pods)
        return cluster.suspended or all_held_back

    @property
    def ray_pods(self) -> list[PodState]:
        return [pod for pod in self.pods if pod.role not in names.GUEST_ROLES]

    @property
    def sandbox_pods(self) -> list[PodState]:
        return [pod for pod in self.pods if pod.role == names.SANDBOX_ROLE]

    @property
    def preflight_pod(self) -> PodState | None:
        """The open attempt's preflight pod."""
        attempt = self.open_attempt
        number = str(attempt.number) if attempt else None
        return next((pod for pod in self.preflights if pod.attempt == number), None)

    @property
    def head_pod(self) -> PodState | None:
        """The pod that got the watched attempt's job, even if it is terminating."""
        attempt = self.watched_attempt
        return self._head_pod_of(attempt) if attempt else None

    def job_address(self, attempt: Attempt) -> JobAddress:
        """Returns where the attempt's job is, or is to be submitted."""
        head = self._head_pod_of(attempt)
        head_ip = head.ip if head and not head.node_lost else None
        return JobAddress(jobs.job_id(self.owner, attempt.number), head_ip)

    def _head_pod_of(self, attempt: Attempt) -> PodState | None:
        return next((pod for pod in self.pods if attempt.head and pod.uid == attempt.head.uid), None)

    @property
    def trainers_hash(self) -> str:
        """A hash of the live trainer pods' UIDs, which changes when one is replaced."""
        uids = sorted(pod.uid for pod in self.pods if pod.role == "trainer" and not pod.ended)
        return hashlib.sha256(" ".join(uids).encode()).hexdigest()[:16]

    @property
    def needed_spot_nodes(self) -> list[str]:
        """The names of the spot nodes with a pod that the job cannot do without."""
        needed = {pod.node for pod in self.pods if pod.role in names.NEEDED_ROLES}
        return sorted(name for name, node in self.nodes.items() if node.spot and name in needed)

    def node_notice(self, pod: PodState) -> str | None:
        """Returns why the pod's node is about to go, if it is."""
        node = self.nodes.get(pod.node or "")
        if not node or not node.noticed_at:
            return None
        if pod.created_at and pod.created_at > node.noticed_at:
            return None  # A pod that came after the notice tolerates it, and so would its replacement.
        return node.notice
