"""All that the operator can do to a run. Each action carries what the executor needs, and is safe to repeat."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from nrl_api.protocol.job_config import Purpose
from nrl_api.protocol.sandbox_pods import SandboxRoster
from nrl_api.schema.base import Json
from nrl_api.spec.root import Spec
from nrl_api.status import MemoryEstimate
from nrl_operator.manifests.inputs import Site
from nrl_operator.policy.pod_state import PodState


@dataclass(frozen=True)
class JobAddress:
    """Where an attempt's Ray job is."""

    job_id: str
    head_ip: str | None  # None if the head pod is gone, has no address, or is on a lost node.


@dataclass(frozen=True)
class CreatePreflight:
    """Creates the pod that checks the run before it takes any other."""

    spec: Spec
    site: Site
    attempt: int
    purpose: Purpose


@dataclass(frozen=True)
class DeletePreflights:
    """Deletes preflight pods that have served their purpose or were evicted."""

    pods: tuple[PodState, ...]


@dataclass(frozen=True)
class CreateCluster:
    """Creates the RayCluster, and the Secret, NetworkPolicies and ComputeDomain that it needs."""

    spec: Spec
    site: Site
    attempt: int  # The attempt that it is labelled with.
    avoided_nodes: tuple[str, ...]
    memory_estimate: MemoryEstimate | None
    disk_estimate: MemoryEstimate | None


@dataclass(frozen=True)
class DeleteCluster:
    """Deletes the RayCluster, and with it all of its pods."""

    cluster_uid: str


@dataclass(frozen=True)
class ReleaseCluster:
    """Detaches the RayCluster from this run, so that it outlasts the run and the next one can adopt it."""

    cluster_uid: str
    site: Site
    released_at: datetime


@dataclass(frozen=True)
class AdoptCluster:
    """Makes this run the owner of a released RayCluster."""

    cluster_uid: str
    spec: Spec
    site: Site


@dataclass(frozen=True)
class ScaleRollout:
    """Changes the number of rollout pods in place."""

    cluster_uid: str
    replicas: int
    surplus_pods: tuple[str, ...]  # The names of those that are to go.
    group: str = "rollout"
    group_index: int = 1  # Among the RayCluster's worker groups.


@dataclass(frozen=True)
class SyncServices:
    """Creates the missing pods of `spec.services`, and deletes the surplus ones."""

    cluster_uid: str
    spec: Spec
    site: Site
    missing_pods: tuple[str, ...]
    surplus_pods: tuple[PodState, ...]


@dataclass(frozen=True)
class SyncSandboxes:
    """Creates the missing sandbox pods, deletes the surplus ones, and tells the job which are ready."""

    cluster_uid: str
    spec: Spec
    site: Site
    admitted_placement: Json
    missing_pods: Mapping[int, str | None]  # By slot, the image of a row, or None for the pool's.
    surplus_pods: tuple[PodState, ...]
    job: JobAddress | None  # None if the attempt has no head yet.
    roster: SandboxRoster


@dataclass(frozen=True)
class ForceDeletePods:
    """Deletes, with no grace period, pods that no kubelet will ever finish deleting."""

    pods: tuple[PodState, ...]


@dataclass(frozen=True)
class VacateNodes:
    """Gracefully deletes the pods on nodes that are about to go."""

    pods: tuple[PodState, ...]


@dataclass(frozen=True)
class RestoreToken:
    """Creates the run's token Secret again, after someone has deleted it."""


@dataclass(frozen=True)
class DeleteRun:
    """Deletes the RLRun, whose TTL has passed."""


@dataclass(frozen=True)
class SubmitJob:
    """Gives the job config to the reporter, and the job to Ray."""

    job: JobAddress
    spec: Spec
    attempt: int
    cluster_id: str | None


@dataclass(frozen=True)
class RequestStop:
    """Asks the job to save a checkpoint and stop."""

    job: JobAddress


@dataclass(frozen=True)
class RequestSave:
    """Asks the job to save a checkpoint and go on."""

    job: JobAddress
    request: str  # The value of the annotation that asked for it.


@dataclass(frozen=True)
class StopJob:
    """Has Ray kill the job of an attempt that has ended, so that the next attempt can use the cluster."""

    job: JobAddress


# These go to the run's head pod. All others go to the API server.
HeadAction = SubmitJob | RequestStop | RequestSave | StopJob

Action = (
    CreatePreflight
    | DeletePreflights
    | CreateCluster
    | DeleteCluster
    | ReleaseCluster
    | AdoptCluster
    | ScaleRollout
    | SyncServices
    | ForceDeletePods
    | VacateNodes
    | RestoreToken
    | DeleteRun
    | HeadAction
)


@dataclass(frozen=True)
class ActionError:
    """Why the action that was just executed did not work."""

    message: str
    permanent: bool  # Whether another try would fail in the same way.
