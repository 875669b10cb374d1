"""Real faults for the namespace cluster: a node or a pod that dies, an API server that hangs, a disk that fills."""

import ctypes
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil

from e2e.cluster import providers, tools
from e2e.cluster.control_plane import ADDRESS, CONTROL
from e2e.cluster.nodes import NODES, ClusterNode
from e2e.cluster.shell import WORKSPACE, ClusterUnavailable, CommandFailed, background, kubectl, run, until

_OUTSIDE_PORT = 8099
# From Linux's headers. mount(8) cannot carry a mount into another namespace, and Python does not wrap these calls.
_OPEN_TREE = 428
_MOVE_MOUNT = 429
_AT_FDCWD = -100
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH = 4


def kill_node(name: str) -> None:
    """Kills a node as a power loss does, so that nothing is notified."""
    _node(name).cut_power()


def begin_to_reclaim(name: str) -> None:
    """Does what Karpenter does on a spot notice: taints the node, and evicts the pods that do not forbid it."""
    kubectl("taint", "node", name, "karpenter.sh/disrupted:NoSchedule")
    pods = json.loads(kubectl("get", "pods", "--all-namespaces", f"--field-selector=spec.nodeName={name}", "-ojson"))
    for metadata in (pod["metadata"] for pod in pods["items"]):
        if metadata.get("annotations", {}).get("karpenter.sh/do-not-disrupt") != "true":
            with suppress(CommandFailed):  # It may have gone by now.
                evict(metadata["namespace"], metadata["name"])


def remove_node(name: str) -> None:
    """Kills a node and deletes its Node, as when a cloud takes the machine. `revive_node` registers it anew."""
    kill_node(name)
    kubectl("delete", "node", name)


def evict(namespace: str, pod: str) -> None:
    """Evicts a pod through the Eviction API, as a drain does."""
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/{namespace}/pods/{pod}/eviction"
    kubectl("create", f"--raw={path}", "--filename=-", data=json.dumps(eviction))


def revive_node(name: str) -> None:
    """Boots a dead node from its disk, and waits until it takes pods."""
    node = _node(name)
    if node.machine.pid():
        return
    tools.clients()
    providers.NamespaceProvider().prepare()  # The node finds its programs on our PATH.
    node.cut_power()  # It may have died some other way, and left its cable and cgroups.
    booted_at = datetime.now(UTC)
    node.boot()
    until(f"{name} to be ready; its logs are in {node.machine.home}", lambda: _ready(name, since=booted_at))
    services = (*node.machine.enter("net"), "iptables", "--table=nat", "--list-rules", "KUBE-SERVICES")
    until(f"kube-proxy on {name}", lambda: "default/kubernetes" in run(*services))
    # The API server may hold a connection to the last boot's kubelet, which fails the first request for a log.
    until(f"the kubelet of {name}", lambda: kubectl("get", f"--raw=/api/v1/nodes/{name}/proxy/healthz"))


def destroy_pod(namespace: str, name: str) -> None:
    """Kills a pod with no warning. Deleting by force is not enough, since the kubelet still runs the hook briefly."""
    pod = json.loads(kubectl("get", "pod", name, f"--namespace={namespace}", "--output=json"))
    running_statuses = (status for status in pod["status"].get("containerStatuses", ()) if "running" in status["state"])
    containers = [status["containerID"].partition("://")[2] for status in running_statuses]

    def signal(signal_name: str) -> None:
        for container in containers:
            with suppress(CommandFailed):  # It may have ended by now.
                _node(pod["spec"]["nodeName"]).signal(container, signal_name)

    signal("SIGSTOP")
    kubectl("delete", "pod", name, f"--namespace={namespace}", "--force", "--grace-period=0")
    signal("SIGKILL")


@contextmanager
def paused_api_server() -> Iterator[None]:
    """Suspends the API server, so that requests hang and are not refused."""
    processes = psutil.Process(_control_pid()).children(recursive=True)
    (server,) = (process for process in processes if process.is_running() and process.name() == "kube-apiserver")
    server.suspend()
    try:
        yield
    finally:
        server.resume()


@contextmanager
def outside_server() -> Iterator[str]:
    """Gives the URL of a web server that is neither a pod nor on a node. It is in the control plane's network."""
    _control_pid()
    with tempfile.TemporaryDirectory() as home:
        server = (sys.executable, "-m", "http.server", f"--bind={ADDRESS}", str(_OUTSIDE_PORT))
        with background(Path(home), *CONTROL.enter("net"), *server):
            yield f"http://{ADDRESS}:{_OUTSIDE_PORT}/"


@contextmanager
def small_disk(folder: Path, size: str) -> Iterator[None]:
    """Makes `folder` a tmpfs of `size`, such as "64m", for us and for pods that start later. Removes it afterwards."""
    _control_pid()
    folder = folder.resolve()
    if WORKSPACE.resolve() not in folder.parents:
        raise ValueError(f"pods cannot see {folder}; choose a new folder below {WORKSPACE}")
    with ExitStack() as cleanup:
        folder.mkdir(parents=True)
        # Removing a mount point also unmounts it in every other namespace, those of running pods included.
        cleanup.callback(shutil.rmtree, folder)
        run("mount", "--types=tmpfs", f"--options=size={size},mode=777", "small-disk", folder)
        cleanup.callback(run, "umount", "--lazy", folder)
        for node in NODES:
            if pid := node.machine.pid():  # A node that boots later starts with our mounts.
                with ThreadPoolExecutor() as thread:
                    thread.submit(_share_mount, folder, pid).result()
        yield


def _control_pid() -> int:
    """Returns the control plane's pid, or raises unless the namespace cluster is up."""
    if isinstance(providers.current(), providers.KindProvider):
        raise ClusterUnavailable(
            "faults need the namespace cluster: in kind, one of the two nodes is the control plane"
        )
    if pid := CONTROL.pid():
        return pid
    raise ClusterUnavailable("the cluster is not up; run `make cluster-up`")


def _node(name: str) -> ClusterNode:
    _control_pid()
    nodes = {node.machine.name: node for node in NODES}
    if name not in nodes:
        raise ValueError(f"there is no node {name!r}; there are {' and '.join(nodes)}")
    return nodes[name]


def _ready(name: str, since: datetime) -> bool:
    """Whether the node is Ready. After a short outage the API still shows the last boot's, which does not count."""
    node = json.loads(kubectl("get", "node", name, "--output=json"))
    (ready,) = (condition for condition in node["status"]["conditions"] if condition["type"] == "Ready")
    is_fresh = datetime.fromisoformat(ready["lastHeartbeatTime"]) >= since.replace(microsecond=0)
    taints = {taint["key"].removeprefix("node.kubernetes.io/") for taint in node["spec"].get("taints", [])}
    return is_fresh and ready["status"] == "True" and not taints & {"not-ready", "unreachable"}


def _share_mount(folder: Path, pid: int) -> None:
    """Copies a mount into the namespace of `pid`. It leaves the calling thread there, so it needs one of its own."""
    with ExitStack() as cleanup:
        mount = _syscall(_OPEN_TREE, _AT_FDCWD, bytes(folder), _OPEN_TREE_CLONE | os.O_CLOEXEC)
        cleanup.callback(os.close, mount)
        os.unshare(os.CLONE_FS)
        os.setns(cleanup.enter_context(Path(f"/proc/{pid}/ns/mnt").open("rb")), os.CLONE_NEWNS)
        _syscall(_MOVE_MOUNT, mount, b"", _AT_FDCWD, bytes(folder), _MOVE_MOUNT_F_EMPTY_PATH)


def _syscall(*arguments: int | bytes) -> int:
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
