"""What the watches have shown, by run. It may lag, so the reconciler confirms it before it does anything harmful."""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from nrl_api import names
from nrl_api.schema.base import Json
from nrl_operator.kube.work_queue import Key
from nrl_operator.policy.cluster_state import ClusterState
from nrl_operator.policy.node_state import NodeState
from nrl_operator.policy.pod_state import PodState

PodKey = tuple[str, str]  # The UID of the pod's run, and its own.
_REMEMBER_REMOVED_NODES = timedelta(hours=1)  # Their pods outlast them by a minute or so.


@dataclass(frozen=True)
class RunObjects:
    """The objects that go by one run's name. Some may be left over from an earlier run of that name."""

    run: Json | None = None
    cluster: ClusterState | None = None
    pods: dict[PodKey, PodState] = field(default_factory=dict)

    def own_pods(self, run_uid: str) -> tuple[PodState, ...]:
        return tuple(pod for (owner_uid, _), pod in self.pods.items() if owner_uid == run_uid)


def pod_key(pod: Json) -> PodKey:
    return pod["metadata"]["labels"].get(names.UID_LABEL, ""), pod["metadata"]["uid"]


class Cache:
    """The informer cache. Each `on_` method takes a watch event, and returns the runs that need a reconcile."""

    def __init__(self) -> None:
        self._objects: dict[Key, RunObjects] = {}
        self.pods_version = 0  # The newest resourceVersion that any pod has been seen at.
        self.nodes: dict[str, NodeState] = {}  # Only those that are spot nodes, about to go, or unreachable.

    def __getitem__(self, key: Key) -> RunObjects:
        return self._objects.get(key, RunObjects())

    def runs(self) -> list[Json]:
        return [objects.run for objects in self._objects.values() if objects.run]

    def on_run_event(self, run: Json, deleted: bool = False) -> Key | None:
        """Returns the run's key if it is new, edited or deleted. A change of its status alone needs no reconcile."""
        metadata = run["metadata"]
        key = metadata["namespace"], metadata["name"]
        old_metadata = (self[key].run or {}).get("metadata", {})
        if old_metadata and int(old_metadata["resourceVersion"]) > int(metadata["resourceVersion"]):
            return None  # A late event of an earlier write of ours, or of an earlier run of this name.
        slim_run = run | {"metadata": {name: value for name, value in metadata.items() if name != "managedFields"}}
        self._store(key, replace(self[key], run=None if deleted else slim_run))
        changed = any(old_metadata.get(name) != metadata.get(name) for name in ("uid", "generation", "annotations"))
        return key if deleted or changed else None

    def on_cluster_event(self, cluster: Json, deleted: bool = False) -> Key | None:
        key = cluster["metadata"]["namespace"], cluster["metadata"]["name"]
        cached = self[key].cluster
        if deleted and cached and cached.uid != cluster["metadata"]["uid"]:
            return None  # A late event of its predecessor.
        return self._store(key, replace(self[key], cluster=None if deleted else ClusterState.of(cluster)))

    def on_pod_event(self, pod: Json, deleted: bool = False) -> Key | None:
        key = pod["metadata"]["namespace"], pod["metadata"]["labels"][names.RUN_LABEL]
        self.pods_version = max(self.pods_version, int(pod["metadata"]["resourceVersion"]))
        pods = self[key].pods | {pod_key(pod): PodState.of(pod)}
        if deleted:
            del pods[pod_key(pod)]
        return self._store(key, replace(self[key], pods=pods))

    def on_node_event(self, node: Json, now: datetime, deleted: bool = False) -> list[Key]:
        """Returns the keys of all runs with pods there, if the node has just got its notice or become unreachable."""
        name = node["metadata"]["name"]
        old = self.nodes.pop(name, NodeState())
        new = old.after(node, now, removed=deleted)
        if new != NodeState():
            self.nodes[name] = new
        if deleted:
            self._forget_nodes_removed_before(now - _REMEMBER_REMOVED_NODES)
        has_new_notice = new.notice and not old.notice
        has_become_unreachable = new.is_unreachable and not old.is_unreachable
        if not (has_new_notice or has_become_unreachable):
            return []
        return [key for key, objects in self._objects.items() if any(pod.node == name for pod in objects.pods.values())]

    def forget_missing(self, key: Key, before: RunObjects, live: RunObjects) -> None:
        """Drops what a live read did not find, since a deletion in a gap between two watches brings no event.

        `before` is what was cached when the read began. Whatever has arrived since then stays.
        """
        current = self[key]
        run_vanished = current.run is before.run and not live.run
        cluster_vanished = current.cluster is before.cluster and not live.cluster
        vanished_pods = before.pods.keys() - live.pods.keys()
        remaining = RunObjects(
            run=None if run_vanished else current.run,
            cluster=None if cluster_vanished else current.cluster,
            pods={uids: pod for uids, pod in current.pods.items() if uids not in vanished_pods},
        )
        self._store(key, remaining)

    def _forget_nodes_removed_before(self, time: datetime) -> None:
        self.nodes = {name: node for name, node in self.nodes.items() if not node.removed_at or node.removed_at >= time}

    def _store(self, key: Key, objects: RunObjects) -> Key | None:
        """Returns the key if anything has changed."""
        changed = objects != self[key]
        if objects == RunObjects():
            self._objects.pop(key, None)
        else:
            self._objects[key] = objects
        return key if changed else None
