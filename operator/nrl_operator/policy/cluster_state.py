"""What the operator needs to know of a RayCluster."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from nrl_api import names
from nrl_api.schema.base import Json
from nrl_api.status import Attempt
from nrl_operator.manifests.objects import (
    EXTRA_ROLLOUT_GROUP,
    RELEASED_ANNOTATION,
    SIZING_HASH_ANNOTATION,
    TEMPLATE_HASH_ANNOTATION,
)
from nrl_operator.manifests.sandboxes import RESERVATION_GROUP
from nrl_operator.manifests.scheduling import ELASTIC_JOB, KUEUE_LABEL


@dataclass(frozen=True)
class WorkerGroup:
    """A group's place among the RayCluster's worker groups, and its size."""

    index: int
    replicas: int


@dataclass(frozen=True)
class ClusterState:
    """The RayCluster that has the run's name. It may belong to an earlier run of that name."""

    uid: str
    run_uid: str | None
    attempt: str | None  # The number of the attempt that it was created for, as in its label.
    deleting: bool = False
    replica_failure: str | None = None  # Why KubeRay could not create a pod.
    rollout_replicas: int | None = None
    extra_group: WorkerGroup | None = None  # That of the rollout pods which the operator adds.
    is_elastic: bool = False  # Whether Kueue lets it change its size.
    has_episode_pods: bool = True  # An older operator made none, and its trainer runs workflows in the driver.
    template_hash: str | None = None
    sizing_hash: str | None = None  # Identifies the models that its pods' memory requests are for.
    released_at: datetime | None = None  # When a run that had ended left it to the next.
    suspended: bool = False  # By Kueue.
    queue: str | None = None  # Kueue may have given it the namespace's default.
    admitted: bool = False  # By Kueue, which then sets `suspend` to false. Without Kueue that is unset.
    token_secret: str | None = None  # The name of the Secret from which its head takes the token.
    sandbox_placement: Json = field(default_factory=dict)  # Where Kueue has reserved room for the sandboxes.

    @classmethod
    def of(cls, cluster: Json) -> "ClusterState":
        """Reads a RayCluster as the API server gives it."""
        metadata = cluster["metadata"]
        labels = metadata.get("labels", {})
        annotations = metadata.get("annotations", {})
        suspend = cluster["spec"].get("suspend")
        return cls(
            uid=metadata["uid"],
            run_uid=labels.get(names.UID_LABEL),
            attempt=labels.get(names.ATTEMPT_LABEL),
            deleting="deletionTimestamp" in metadata,
            replica_failure=_replica_failure(cluster),
            rollout_replicas=_worker_group(cluster, "rollout").get("replicas"),
            extra_group=_extra_group(cluster),
            is_elastic=_is_elastic(cluster),
            has_episode_pods=bool(_worker_group(cluster, "episodes")),
            template_hash=annotations.get(TEMPLATE_HASH_ANNOTATION),
            sizing_hash=annotations.get(SIZING_HASH_ANNOTATION),
            released_at=_released_at(annotations),
            suspended=bool(suspend),
            queue=labels.get(KUEUE_LABEL),
            admitted=suspend is False,
            token_secret=_token_secret(cluster),
            sandbox_placement=_sandbox_placement(cluster) if suspend is False else {},
        )

    def serves(self, attempt: Attempt) -> bool:
        """Whether this is the cluster that the attempt runs on, and not one left over from an earlier attempt."""
        return self.attempt == str(attempt.cluster)


def _replica_failure(cluster: Json) -> str | None:
    for condition in cluster.get("status", {}).get("conditions", ()):
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            message: str | None = condition.get("message")
            return message
    return None


def _worker_group(cluster: Json, name: str) -> Json:
    """Returns that group of workers, or an empty object if the cluster has none."""
    groups = cluster["spec"].get("workerGroupSpecs") or ()
    return next((group for group in groups if group["groupName"] == name), {})


def _extra_group(cluster: Json) -> WorkerGroup | None:
    for index, group in enumerate(cluster["spec"].get("workerGroupSpecs") or ()):
        if group["groupName"] == EXTRA_ROLLOUT_GROUP:
            return WorkerGroup(index, group.get("replicas", 0))
    return None


def _is_elastic(cluster: Json) -> bool:
    pod = _worker_group(cluster, EXTRA_ROLLOUT_GROUP).get("template", {}).get("spec", {})
    return {"name": ELASTIC_JOB} in pod.get("schedulingGates", ())


def _sandbox_placement(cluster: Json) -> Json:
    pod = _worker_group(cluster, RESERVATION_GROUP).get("template", {}).get("spec", {})
    return {key: pod[key] for key in ("nodeSelector", "tolerations") if key in pod}


def _released_at(annotations: Json) -> datetime | None:
    try:
        return datetime.fromisoformat(annotations[RELEASED_ANNOTATION]).astimezone(UTC)
    except (KeyError, ValueError):
        return None


def _token_secret(cluster: Json) -> str | None:
    head_pod = cluster["spec"].get("headGroupSpec", {}).get("template", {}).get("spec", {})
    for container in head_pod.get("containers", ()):
        for variable in container.get("env", ()):
            secret: str = variable.get("valueFrom", {}).get("secretKeyRef", {}).get("name", "")
            if variable["name"] == "RAY_AUTH_TOKEN" and secret.startswith(f"{cluster['metadata']['name']}-token-"):
                return secret
    return None
