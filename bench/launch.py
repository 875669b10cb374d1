"""Measures how soon an entrypoint runs, and runs again after a fault, as an RLRun and as a RayJob."""

import json
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import cluster, ray_job
from bench.measurement import Measurement
from e2e.cluster import addons, faults
from e2e.cluster.shell import CHECKOUT, WORKSPACE, kubectl, until
from nrl_api import names
from nrl_api.schema.base import Json
from nrl_api.spec.pods import STORAGE_PATH

_REPEATS = 5
_SETTLE_SECONDS = 3
_FOLDER = WORKSPACE / "bench" / "stamps"
_RUN = cluster.program_run("bench", ["python", f"{STORAGE_PATH}/bench/stamps.py", f"{STORAGE_PATH}/bench/stamps"])


def measure() -> Iterator[Measurement]:
    seconds: dict[str, list[float]] = defaultdict(list)
    with cluster.up():
        ray_job.provide_wget()
        shutil.copy(Path(__file__).with_name("stamps.py"), _FOLDER.parent)
        for _ in range(_REPEATS):
            with _applied(_RUN) as started_at:
                seconds["launch"].append(_wait_for_stamp("began", 1) - started_at)
                seconds["driver"].append(_kill_driver())
                seconds["worker"].append(_kill_worker())
            with _applied(ray_job.equivalent_of(_RUN, tuned=True)) as started_at:
                seconds["tuned"].append(_wait_for_stamp("began", 1) - started_at)
                seconds["retry"].append(_kill_driver())
            with _applied(ray_job.equivalent_of(_RUN, tuned=False)) as started_at:
                seconds["default"].append(_wait_for_stamp("began", 1) - started_at)
    yield Measurement("Launch", "s", seconds["launch"], "RayJob, defaults", seconds["default"], at_most=0.5)
    yield Measurement("Launch", "s", seconds["launch"], "RayJob, tuned", seconds["tuned"], at_most=1)
    peer = "a tuned RayJob's retry"
    yield Measurement("Recovery from a killed driver", "s", seconds["driver"], peer, seconds["retry"], at_most=0.15)
    yield Measurement("Recovery from a killed worker", "s", seconds["worker"], peer, seconds["retry"], at_most=0.5)


def preflight() -> Iterator[Measurement]:
    """Measures the time from applying the quickstart to its RayCluster, which comes at once without a preflight."""
    seconds = []
    file = CHECKOUT / "examples/quickstart.yaml"
    with cluster.up():
        run = json.loads(kubectl("create", "--dry-run=client", "--output=json", "--filename", file))
        for _ in range(3):
            with _applied(run) as started_at:
                kubectl("wait", "--for=create", "raycluster/quickstart", "--timeout=5m")
                seconds.append(time.time() - started_at)
    yield Measurement("What the preflight adds to the quickstart's launch", "s", seconds)


@contextmanager
def _applied(document: Json) -> Iterator[float]:
    """Applies an object, gives the time at which it did, and deletes it afterwards."""
    shutil.rmtree(_FOLDER, ignore_errors=True)
    _FOLDER.mkdir(parents=True)
    _FOLDER.chmod(0o777)
    started_at = time.time()
    try:
        addons.apply(document)
        yield started_at
    finally:
        addons.pipe_to_kubectl([document], "delete")
        until("the pods to go", lambda: not kubectl("get", "pods,rayclusters", "--output=name"), every=1)


def _wait_for_stamp(event: str, number: int) -> float:
    """Returns when an event happened for the nth time. It reads a file, since API requests would slow both sides."""
    file = _FOLDER / event
    until(f"{event} {number}", lambda: file.exists() and file.read_text().count("\n") >= number, 120, 0.1)
    return float(file.read_text().split()[number - 1])


def _kill_driver() -> float:
    """Kills the driver, and returns the seconds until the entrypoint runs again."""
    _wait_for_stamp("working", 1)
    time.sleep(_SETTLE_SECONDS)
    (_FOLDER / "die").touch()
    return _wait_for_stamp("began", 2) - _wait_for_stamp("died", 1)


def _kill_worker() -> float:
    """Destroys the worker's pod, and returns the seconds until the entrypoint runs again."""
    _wait_for_stamp("working", 2)
    time.sleep(_SETTLE_SECONDS)
    (pod,) = cluster.get("pods", f"--selector={names.ROLE_LABEL}=trainer")["items"]
    started_at = time.time()
    faults.destroy_pod("default", pod["metadata"]["name"])
    return _wait_for_stamp("began", 3) - started_at
