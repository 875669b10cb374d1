"""What the watches have shown, by run. It may lag, so nothing that matters is done on its word alone."""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from nrl_api import names
from nrl_api.schema.base import Json
from nrl_operator.kube.work_queue import Key
from nrl_operator.policy.node_state import NodeState
from nrl_operator.policy.observed import ClusterState
from nrl_operator.policy.pod_state import PodState

_REMEMBER_REMOVED_NODES = timedelta(hours=1)  # Their pods outlast them by a minute or so.


@dataclass(frozen=True)
class RunObjects:
    run: Json | None = None
    cluster: ClusterState | None = None
    pods: dict[tuple[str, str], PodState] = field(default_factory=dict)  # By the run's UID and their own.

    def own_pods(self, run_uid: str) -> tuple[PodState, ...]:
        return tuple(pod for (owner, _), pod in self.pods.items() if owner == run_uid)


def pod_key(pod: Json) -> tuple[str, str]:
    return pod["metadata"]["labels"].get(names.UID_LABEL, ""), pod["metadata"]["uid"]


class Cache:
    """Each `see_` method takes a watch event, and returns the run's key if the run needs another look."""

    def __init__(self) -> None:
        self._snapshots: dict[Key, RunObjects] = {}
        self.pods_version = 0  # The newest that any pod has been seen at.
        self.nodes: dict[str, NodeState] = {}  # Only spot nodes, and those that are about to go.

    def __getitem__(self, key: Key) -> RunObjects:
        return self._snapshots.get(key, RunObjects())

    def see_run(self, run: Json, deleted: bool = False) -> Key | None:
        metadata = run["metadata"]
        key = metadata["namespace"], metadata["name"]
        old = (self[key].run or {}).get("metadata", {})
        same = old.get("uid") == metadata["uid"]
        if old and int(old["resourceVersion"]) > int(metadata["resourceVersion"]):
            return None  # The echo of an earlier write of ours, or late news of an earlier run of this name.
        slim = run | {"metadata": {name: value for name, value in metadata.items() if name != "managedFields"}}
        self._store(key, replace(self[key], run=None if deleted else slim))
        edited = any(old.get(field) != metadata.get(field) for field in ("generation", "annotations"))
        return key if deleted or not same or edited else None

    def see_cluster(self, cluster: Json, deleted: bool = False) -> Key | None:
        key = cluster["metadata"]["namespace"], cluster["metadata"]["name"]
        if deleted and (known := self[key].cluster) and known.uid != cluster["metadata"]["uid"]:
            return None
        return self._store(key, replace(self[key], cluster=None if deleted else ClusterState.of(cluster)))

    def see_pod(self, pod: Json, deleted: bool = False) -> Key | None:
        key = pod["metadata"]["namespace"], pod["metadata"]["labels"][names.RUN_LABEL]
        self.pods_version = max(self.pods_version, int(pod["metadata"]["resourceVersion"]))
        pods = self[key].pods | {pod_key(pod): PodState.of(pod)}
        if deleted:
            del pods[pod_key(pod)]
        return self._store(key, replace(self[key], pods=pods))

    def see_node(self, node: Json, now: datetime, deleted: bool = False) -> list[Key]:
        """Returns the keys of all runs with pods there, if the node has just been given notice."""
        name = node["metadata"]["name"]
        old = self.nodes.pop(name, NodeState())
        new = old.after(node, now, removed=deleted)
        if new != NodeState():
            self.nodes[name] = new
        if deleted:
            self._forget_nodes_removed_before(now - _REMEMBER_REMOVED_NODES)
        if old.notice or not new.notice:
            return []
        return [key for key, run in self._snapshots.items() if any(pod.node == name for pod in run.pods.values())]

    def _forget_nodes_removed_before(self, time: datetime) -> None:
        self.nodes = {name: node for name, node in self.nodes.items() if not node.removed_at or node.removed_at >= time}

    def forget_missing(self, key: Key, before: RunObjects, live: RunObjects) -> None:
        """Drops what a live read did not find. A deletion in a gap between two watches brings no event."""
        now = self[key]
        vanished = before.pods.keys() - live.pods.keys()
        self._store(
            key,
            RunObjects(
                run=None if now.run is before.run and not live.run else now.run,
                cluster=None if now.cluster is before.cluster and not live.cluster else now.cluster,
                pods={name: pod for name, pod in now.pods.items() if name not in vanished},
            ),
        )

    def runs(self) -> list[Json]:
        return [snapshot.run for snapshot in self._snapshots.values() if snapshot.run]

    def _store(self, key: Key, snapshot: RunObjects) -> Key | None:
        changed = snapshot != self[key]
        self._snapshots[key] = snapshot
        if snapshot == RunObjects():
            del self._snapshots[key]
        return key if changed else None
