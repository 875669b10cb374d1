"""How soon an entrypoint runs, and runs again after a fault, as an RLRun and as a RayJob."""

import json
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import cluster, ray_job
from bench.figures import Figure
from e2e.cluster import addons, faults
from e2e.cluster.shell import CHECKOUT, WORKSPACE, kubectl, until
from nrl_api import names
from nrl_api.schema.base import Json
from nrl_api.spec.pods import STORAGE_PATH

_TURNS = 5
_SETTLE_SECONDS = 3
_FOLDER = WORKSPACE / "bench" / "stamps"
_RUN = cluster.program("bench", ["python", f"{STORAGE_PATH}/bench/stamps.py", f"{STORAGE_PATH}/bench/stamps"])


def measure() -> Iterator[Figure]:
    seconds: dict[str, list[float]] = defaultdict(list)
    with cluster.up():
        ray_job.provide_wget()
        shutil.copy(Path(__file__).with_name("stamps.py"), _FOLDER.parent)
        for _ in range(_TURNS):
            with _applied(_RUN) as since:
                seconds["launch"].append(_stamp("began", 1) - since)
                seconds["driver"].append(_kill_driver())
                seconds["worker"].append(_kill_worker())
            with _applied(ray_job.like(_RUN, tuned=True)) as since:
                seconds["tuned"].append(_stamp("began", 1) - since)
                seconds["retry"].append(_kill_driver())
            with _applied(ray_job.like(_RUN, tuned=False)) as since:
                seconds["default"].append(_stamp("began", 1) - since)
    yield Figure("Launch", "s", seconds["launch"], "RayJob, defaults", seconds["default"], at_most=0.5)
    yield Figure("Launch", "s", seconds["launch"], "RayJob, tuned", seconds["tuned"], at_most=1)
    retry = "a tuned RayJob's retry", seconds["retry"]
    yield Figure("Recovery from a killed driver", "s", seconds["driver"], *retry, at_most=0.15)
    yield Figure("Recovery from a killed worker", "s", seconds["worker"], *retry, at_most=0.5)


def preflight() -> Iterator[Figure]:
    """From applying the quickstart to its RayCluster, which a run without a preflight gets at once."""
    seconds = []
    file = CHECKOUT / "examples/quickstart.yaml"
    with cluster.up():
        run = json.loads(kubectl("create", "--dry-run=client", "--output=json", "--filename", file))
        for _ in range(3):
            with _applied(run) as since:
                kubectl("wait", "--for=create", "raycluster/quickstart", "--timeout=5m")
                seconds.append(time.time() - since)
    yield Figure("What the preflight adds to the quickstart's launch", "s", seconds)


@contextmanager
def _applied(document: Json) -> Iterator[float]:
    shutil.rmtree(_FOLDER, ignore_errors=True)
    _FOLDER.mkdir(parents=True)
    _FOLDER.chmod(0o777)
    since = time.time()
    try:
        addons.apply(document)
        yield since
    finally:
        cluster.send([document], "delete")
        until("the pods to go", lambda: not kubectl("get", "pods,rayclusters", "--output=name"), every=1)


def _stamp(what: str, number: int) -> float:
    """From a file, since to ask the API server would take time from both sides."""
    file = _FOLDER / what
    until(f"{what} {number}", lambda: file.exists() and file.read_text().count("\n") >= number, 120, 0.1)
    return float(file.read_text().split()[number - 1])


def _kill_driver() -> float:
    _stamp("working", 1)
    time.sleep(_SETTLE_SECONDS)
    (_FOLDER / "die").touch()
    return _stamp("began", 2) - _stamp("died", 1)


def _kill_worker() -> float:
    _stamp("working", 2)
    time.sleep(_SETTLE_SECONDS)
    (pod,) = cluster.get("pods", f"--selector={names.ROLE_LABEL}=trainer")["items"]
    since = time.time()
    faults.destroy_pod("default", pod["metadata"]["name"])
    return _stamp("began", 3) - since
