"""The chart's operator with a thousand runs, on the real API server. KubeRay is stopped, and the pods are simulated."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_network
from statistics import quantiles

from prometheus_client.parser import text_string_to_metric_families

from bench import cluster, heads
from bench.figures import Figure
from e2e.cluster import addons, lifecycle
from e2e.cluster.control_plane import CONTROL
from e2e.cluster.shell import KUBECONFIG, background, kubectl, run, until
from nrl_api import names
from nrl_api.schema.base import Json
from nrl_operator.kube import client
from nrl_operator.manifests.containers import CONTAINER_SECURITY, POD_SECURITY, RAY
from nrl_operator.manifests.inputs import Owner
from nrl_operator.manifests.jobs import job_id

_FEW = 100
_MANY = 1000
_CLIENTS = 4
_REST_SECONDS = 60
_WATCH_SECONDS = 120
_NAMESPACE = "bench-crowd"
_HERE = f"--namespace={_NAMESPACE}"
_ADDRESSES = ip_network("172.30.0.0/16")  # Of the heads. The control plane answers at all of them.
_WRITTEN = (client.RUNS, client.CLUSTERS, client.SECRETS, client.BY_KIND["NetworkPolicy"], client.PODS, client.EVENTS)


def measure() -> Iterator[Figure]:
    if lifecycle.running():
        sys.exit("error: crowd fills a cluster of its own, which would take minutes to empty; run make cluster-down")
    with cluster.up():
        _stop_kuberay()
        addons.apply(addons.namespace(_NAMESPACE))
        _apply(_FEW)  # The API server compiles a kind's rules at its first object.
        _empty()
        few = _apply(_FEW)
        _empty()
        many = _apply(_MANY)
        yield Figure("1,000 runs get their objects", "s", [many], at_most=60)
        each = [1000 * many / _MANY], "with 100", [1000 * few / _FEW]
        yield Figure("The time for each of 1,000 runs", "ms", *each, at_most=1.2)
        yield Figure("Writes in a minute at rest", "", [_writes_at_rest()], at_most=0)
        yield Figure("The operator's peak memory", "MB", [_peak_megabytes()], at_most=300)
        yield Figure("A restart, until each run has been looked at", "s", [_restart()], at_most=15)
        yield from _running()


def _stop_kuberay() -> None:
    home = "--namespace=kuberay-system"
    kubectl("scale", home, "deployment/kuberay-operator", "--replicas=0")
    until("KubeRay to stop", lambda: not kubectl("get", "pods", home, "--output=name"))


def _empty() -> None:
    for kind in _WRITTEN:
        kubectl("delete", f"--raw={kind.path(_NAMESPACE)}")
    time.sleep(10)  # For the garbage collector to find nothing left.


def _in_parallel(objects: list[Json], *command: str) -> None:
    with ThreadPoolExecutor(_CLIENTS) as pool:
        list(pool.map(lambda at: cluster.send(objects[at::_CLIENTS], *command), range(_CLIENTS)))


def _count(kind: client.ApiResource) -> int:
    page = json.loads(kubectl("get", f"--raw={kind.path(_NAMESPACE)}?limit=1"))
    return len(page["items"]) + int(page["metadata"].get("remainingItemCount", 0))


def _apply(count: int) -> float:
    runs = [cluster.program(f"run-{at}", ["echo", str(at)], _NAMESPACE) for at in range(count)]
    since = time.monotonic()
    _in_parallel(runs, "apply")
    until("the RayClusters", lambda: _count(client.CLUSTERS) == count, 600, 0.5)  # A run's is the last of the three.
    seconds = time.monotonic() - since
    phases = kubectl("get", _HERE, names.PLURAL, "--output=jsonpath={.items[*].status.phase}").split()
    if phases != ["Pending"] * count or _count(client.SECRETS) != count:
        raise RuntimeError("not every run has its Secret and its status")
    return seconds


def _samples(path: str) -> list[tuple[str, dict[str, str], float]]:
    families = text_string_to_metric_families(kubectl("get", f"--raw={path}"))
    return [(each.name, each.labels, each.value) for family in families for each in family.samples]


def _operator_metrics() -> dict[str, float]:
    path = f"/api/v1/namespaces/{addons.OPERATOR_NAMESPACE}/services/nrl-operator:metrics/proxy/metrics"
    return {name: value for name, _, value in _samples(path)}


def _writes_at_rest() -> float:
    """As the API server counts them, so also those that it refuses or that change nothing."""

    def writes() -> float:
        kinds = {kind.plural for kind in _WRITTEN}
        reads = ("GET", "LIST", "WATCH", "CONNECT")
        requests = (
            (labels, value) for name, labels, value in _samples("/metrics") if name == "apiserver_request_total"
        )
        return sum(value for labels, value in requests if labels["resource"] in kinds and labels["verb"] not in reads)

    messages = ("get", _HERE, names.PLURAL, "--output=jsonpath={.items[*].status.message}")
    until("every run to wait for KubeRay", lambda: kubectl(*messages).count("KubeRay") == _MANY, every=5)
    before = writes()
    time.sleep(_REST_SECONDS)
    return writes() - before


def _peak_megabytes() -> float:
    return int(kubectl("exec", *cluster.OPERATOR, "--", "grep", "VmHWM", "/proc/1/status").split()[1]) * 1024 / 1e6


def _restart() -> float:
    since = time.time()
    kubectl("delete", "pods", cluster.OPERATOR[0], "--selector=app.kubernetes.io/name=nrl", "--wait=false")

    def done() -> bool:
        now = _operator_metrics()
        new = now["process_start_time_seconds"] > since - 2
        return new and now["nrl_reconcile_seconds_count"] >= _MANY and not now["nrl_work_queue_depth"]

    until("the new operator", done, every=0.5)
    return time.time() - since


def _pod(owner: Owner, role: str, address: str) -> Json:
    """No scheduler takes it, so no kubelet contradicts its status."""
    metadata = owner.metadata(name=f"{owner.name}-{role}")
    metadata["labels"] |= {names.ROLE_LABEL: role, names.ATTEMPT_LABEL: "1"}
    container = {"name": RAY, "image": "none", "securityContext": CONTAINER_SECURITY}
    spec = {"schedulerName": "none", "securityContext": POD_SECURITY, "containers": [container]}
    status = {"phase": "Running", "podIP": address, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status}


def _running() -> Iterator[Figure]:
    owners = [Owner.of(each) for each in cluster.get(_HERE, names.PLURAL)["items"]]
    clock = heads.Clock(time.time())
    addresses = map(str, _ADDRESSES.hosts())
    pods = [_pod(owner, role, next(addresses)) for owner in owners for role in ("head", "trainer")]
    run(*CONTROL.enter("net"), "ip", "route", "replace", "local", str(_ADDRESSES), "dev", "lo")
    with background(CONTROL.home, *CONTROL.enter("net"), sys.executable, heads.__file__, str(clock.epoch)):
        _in_parallel(pods, "create", "--validate=false")
        _in_parallel(pods, "apply", "--server-side", "--subresource=status", "--force-conflicts", "--validate=false")
        phases = ("get", _HERE, names.PLURAL, "--output=jsonpath={.items[*].status.phase}")
        until("every run to run", lambda: kubectl(*phases).split() == ["Running"] * _MANY, 600, 10)
        time.sleep(heads.STEP_SECONDS)
        before = _operator_metrics()["process_cpu_seconds_total"]
        since = time.monotonic()
        delays = _delays(clock, {owner.name: job_id(owner, 1) for owner in owners})
        cores = (_operator_metrics()["process_cpu_seconds_total"] - before) / (time.monotonic() - since)
    yield Figure("A step shows in the status, at the 99th percentile", "s", [quantiles(delays, n=100)[-1]], at_most=10)
    yield Figure("The operator's load with 1,000 running runs", "cores", [cores], at_most=1)
    yield Figure("Its peak memory then", "MB", [_peak_megabytes()])


def _delays(clock: heads.Clock, jobs: dict[str, str]) -> list[float]:
    """Of every step that falls into the watch, short of its last 30 s. One that never shows counts until the end."""
    since = time.time()
    until_then = time.time() + _WATCH_SECONDS
    shown: dict[str, list[tuple[int, float]]] = {name: [] for name in jobs}
    path = f"{client.RUNS.path(_NAMESPACE)}?watch=1&timeoutSeconds={_WATCH_SECONDS}"
    with subprocess.Popen(
        ["kubectl", f"--kubeconfig={KUBECONFIG}", "get", f"--raw={path}"], stdout=subprocess.PIPE
    ) as watch:
        for line in watch.stdout or ():
            each = json.loads(line)["object"]
            shown[each["metadata"]["name"]].append((each["status"]["progress"]["step"], time.time()))
    return [
        min((seen for number, seen in shown[name] if number >= step), default=until_then) - clock.time_of(job, step)
        for name, job in jobs.items()
        for step in range(clock.step(job) + 1)
        if since < clock.time_of(job, step) < until_then - 30
    ]
