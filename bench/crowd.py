"""Measures the operator with thousands of runs, on the real API server. KubeRay is stopped, and pods are simulated."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ipaddress import ip_network
from statistics import quantiles

from prometheus_client.parser import text_string_to_metric_families

from bench import cluster, heads
from bench.measurement import Measurement
from e2e.cluster import addons, lifecycle
from e2e.cluster.control_plane import CONTROL
from e2e.cluster.nodes import NODES
from e2e.cluster.shell import KUBECONFIG, background, kubectl, run, until
from nrl_api import names
from nrl_api.schema.base import Json
from nrl_operator.kube import client
from nrl_operator.manifests.containers import CONTAINER_SECURITY, POD_SECURITY, RAY
from nrl_operator.manifests.inputs import Owner
from nrl_operator.manifests.jobs import job_id

_FEW = 100
_MANY = 1000
_MOST = 5000
_CLIENTS = 4
_REST_SECONDS = 60
_WATCH_SECONDS = 120
_NAMESPACE = "bench-crowd"
_NAMESPACE_FLAG = f"--namespace={_NAMESPACE}"
_ADDRESSES = ip_network("172.30.0.0/16")  # Of the heads. The control plane answers at all of them.
_WRITTEN_RESOURCES = (
    client.RUNS,
    client.CLUSTERS,
    client.SECRETS,
    client.BY_KIND["NetworkPolicy"],
    client.PODS,
    client.EVENTS,
)


def measure() -> Iterator[Measurement]:
    with _own_cluster():
        few_seconds = _time_apply(_FEW)
        _empty_namespace()
        many_seconds = _time_apply(_MANY)
        yield Measurement("1,000 runs get their objects", "s", [many_seconds], at_most=45)
        yield _time_for_each(_MANY, many_seconds, _FEW, few_seconds, at_most=1.2)
        yield Measurement("Writes in a minute at rest", "", [_writes_at_rest()], at_most=0)
        yield Measurement("The operator's peak memory", "MB", [_peak_megabytes()], at_most=300)
        yield Measurement("A restart, until each run has been looked at", "s", [_time_restart()], at_most=15)
        yield from _measure_running()


def five_thousand() -> Iterator[Measurement]:
    with _own_cluster():
        many_seconds = _time_apply(_MANY)
        _empty_namespace()
        most_seconds = _time_apply(_MOST)
        yield _time_for_each(_MOST, most_seconds, _MANY, many_seconds, at_most=1)
        yield Measurement("The operator's peak memory with 5,000 runs", "MB", [_peak_megabytes()])


def _time_for_each(runs: int, seconds: float, fewer_runs: int, fewer_seconds: float, at_most: float) -> Measurement:
    """Returns the time for each run, beside that with fewer runs."""
    return Measurement(
        f"The time for each of {runs:,} runs",
        "ms",
        ours=[1000 * seconds / runs],
        peer=f"with {fewer_runs:,}",
        theirs=[1000 * fewer_seconds / fewer_runs],
        at_most=at_most,
    )


@contextmanager
def _own_cluster() -> Iterator[None]:
    """Brings up a cluster in which only the control plane and our operator react to runs."""
    if lifecycle.running():
        sys.exit("error: crowd fills a cluster of its own, which would take minutes to empty; run make cluster-down")
    with cluster.up():
        _stop_kuberay()
        for node in NODES:
            node.pause_network_policies()  # On a real cluster, that work is done on the nodes' own cores.
        addons.apply(addons.namespace(_NAMESPACE))
        _time_apply(_FEW)  # The API server compiles a kind's rules at its first object.
        _empty_namespace()
        yield


def _stop_kuberay() -> None:
    namespace_flag = "--namespace=kuberay-system"
    kubectl("scale", namespace_flag, "deployment/kuberay-operator", "--replicas=0")
    until("KubeRay to stop", lambda: not kubectl("get", "pods", namespace_flag, "--output=name"))


def _empty_namespace() -> None:
    for resource in _WRITTEN_RESOURCES:
        kubectl("delete", f"--raw={resource.path(_NAMESPACE)}")
    time.sleep(10)  # For the garbage collector to find nothing left.


def _in_parallel(objects: list[Json], *command: str) -> None:
    with ThreadPoolExecutor(_CLIENTS) as pool:
        list(pool.map(lambda index: addons.pipe_to_kubectl(objects[index::_CLIENTS], *command), range(_CLIENTS)))


def _count(resource: client.ApiResource) -> int:
    page = json.loads(kubectl("get", f"--raw={resource.path(_NAMESPACE)}?limit=1"))
    return len(page["items"]) + int(page["metadata"].get("remainingItemCount", 0))


def _time_apply(count: int) -> float:
    """Applies so many runs, and returns the seconds until each has its objects."""
    runs = [cluster.program_run(f"run-{index}", ["echo", str(index)], _NAMESPACE) for index in range(count)]
    started_at = time.monotonic()
    _in_parallel(runs, "apply")
    until("the RayClusters", lambda: _count(client.CLUSTERS) == count, 600, 0.5)  # A run's is the last of the three.
    seconds = time.monotonic() - started_at
    phases = kubectl("get", _NAMESPACE_FLAG, names.PLURAL, "--output=jsonpath={.items[*].status.phase}").split()
    if phases != ["Pending"] * count or _count(client.SECRETS) != count:
        raise RuntimeError("not every run has its Secret and its status")
    return seconds


def _metric_samples(path: str) -> list[tuple[str, dict[str, str], float]]:
    families = text_string_to_metric_families(kubectl("get", f"--raw={path}"))
    return [(sample.name, sample.labels, sample.value) for family in families for sample in family.samples]


def _operator_metrics() -> dict[str, float]:
    path = f"/api/v1/namespaces/{addons.OPERATOR_NAMESPACE}/services/nrl-operator:metrics/proxy/metrics"
    return {name: value for name, _, value in _metric_samples(path)}


def _writes_at_rest() -> float:
    """Returns a minute's writes as the API server counts them, so also those that are refused or change nothing."""

    def writes() -> float:
        kinds = {resource.plural for resource in _WRITTEN_RESOURCES}
        reads = ("GET", "LIST", "WATCH", "CONNECT")
        requests = (
            (labels, value) for name, labels, value in _metric_samples("/metrics") if name == "apiserver_request_total"
        )
        return sum(value for labels, value in requests if labels["resource"] in kinds and labels["verb"] not in reads)

    messages = ("get", _NAMESPACE_FLAG, names.PLURAL, "--output=jsonpath={.items[*].status.message}")
    until("every run to wait for KubeRay", lambda: kubectl(*messages).count("KubeRay") == _MANY, every=5)
    before = writes()
    time.sleep(_REST_SECONDS)
    return writes() - before


def _peak_megabytes() -> float:
    line = kubectl("exec", *cluster.OPERATOR_DEPLOYMENT, "--", "grep", "VmHWM", "/proc/1/status")
    return int(line.split()[1]) * 1024 / 1e6


def _time_restart() -> float:
    """Restarts the operator, and returns the seconds until it has reconciled every run."""
    started_at = time.time()
    kubectl("delete", "pods", cluster.OPERATOR_DEPLOYMENT[0], "--selector=app.kubernetes.io/name=nrl", "--wait=false")

    def done() -> bool:
        metrics = _operator_metrics()
        is_new_process = metrics["process_start_time_seconds"] > started_at - 2
        return (
            is_new_process and metrics["nrl_reconcile_seconds_count"] >= _MANY and not metrics["nrl_work_queue_depth"]
        )

    until("the new operator", done, every=0.5)
    return time.time() - started_at


def _pod(owner: Owner, role: str, address: str) -> Json:
    """Returns a pod that no scheduler takes, so that no kubelet contradicts its status."""
    metadata = owner.metadata(name=f"{owner.name}-{role}")
    metadata["labels"] |= {names.ROLE_LABEL: role, names.ATTEMPT_LABEL: "1"}
    container = {"name": RAY, "image": "none", "securityContext": CONTAINER_SECURITY}
    spec = {"schedulerName": "none", "securityContext": POD_SECURITY, "containers": [container]}
    status = {"phase": "Running", "podIP": address, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status}


def _measure_running() -> Iterator[Measurement]:
    owners = [Owner.of(rlrun) for rlrun in cluster.get(_NAMESPACE_FLAG, names.PLURAL)["items"]]
    clock = heads.StepClock(time.time())
    addresses = map(str, _ADDRESSES.hosts())
    pods = [_pod(owner, role, next(addresses)) for owner in owners for role in ("head", "trainer")]
    run(*CONTROL.enter("net"), "ip", "route", "replace", "local", str(_ADDRESSES), "dev", "lo")
    with background(CONTROL.home, *CONTROL.enter("net"), sys.executable, heads.__file__, str(clock.epoch)):
        _in_parallel(pods, "create", "--validate=false")
        _in_parallel(pods, "apply", "--server-side", "--subresource=status", "--force-conflicts", "--validate=false")
        phases = ("get", _NAMESPACE_FLAG, names.PLURAL, "--output=jsonpath={.items[*].status.phase}")
        until("every run to run", lambda: kubectl(*phases).split() == ["Running"] * _MANY, 600, 10)
        time.sleep(heads.STEP_SECONDS)
        before = _operator_metrics()["process_cpu_seconds_total"]
        started_at = time.monotonic()
        delays = _status_delays(clock, {owner.name: job_id(owner, 1) for owner in owners})
        cores = (_operator_metrics()["process_cpu_seconds_total"] - before) / (time.monotonic() - started_at)
    yield Measurement(
        "A step shows in the status, at the 99th percentile", "s", [quantiles(delays, n=100)[-1]], at_most=10
    )
    yield Measurement("The operator's load with 1,000 running runs", "cores", [cores], at_most=1)
    yield Measurement("Its peak memory then", "MB", [_peak_megabytes()])


def _status_delays(clock: heads.StepClock, jobs: dict[str, str]) -> list[float]:
    """Returns how long each step takes to show in its status, for the steps that fall into a watch of the runs.

    Those of its last 30 s are left out. One that never shows counts until the end.
    """
    started_at = time.time()
    ends_at = time.time() + _WATCH_SECONDS
    shown: dict[str, list[tuple[int, float]]] = {name: [] for name in jobs}
    path = f"{client.RUNS.path(_NAMESPACE)}?watch=1&timeoutSeconds={_WATCH_SECONDS}"
    with subprocess.Popen(
        ["kubectl", f"--kubeconfig={KUBECONFIG}", "get", f"--raw={path}"], stdout=subprocess.PIPE
    ) as watch:
        for line in watch.stdout or ():
            rlrun = json.loads(line)["object"]
            shown[rlrun["metadata"]["name"]].append((rlrun["status"]["progress"]["step"], time.time()))
    delays = []
    for name, job in jobs.items():
        for step in range(clock.step(job) + 1):
            finished_at = clock.time_of(job, step)
            if started_at < finished_at < ends_at - 30:
                seen_at = min((moment for number, moment in shown[name] if number >= step), default=ends_at)
                delays.append(seen_at - finished_at)
    return delays
