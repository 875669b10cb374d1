"""Measures how long the plugin takes to answer, against kubectl itself, on the local cluster."""

import os
import time
from collections.abc import Iterator

from bench import cluster
from bench.measurement import Measurement
from bench.trainers import PLUGIN
from e2e.cluster.shell import KUBECONFIG, run

_REPEATS = 15
_COMMANDS = ("kubectl nrl list", "kubectl nrl --help")
_PEER = "kubectl get rlruns"


def measure() -> Iterator[Measurement]:
    times: dict[str, list[float]] = {command: [] for command in (*_COMMANDS, _PEER)}
    with cluster.up():
        for _ in range(_REPEATS):
            for command in times:
                times[command].append(_milliseconds(command))
    for command in _COMMANDS:
        yield Measurement(command, "ms", times[command], _PEER, times[_PEER], at_most=6)


def _milliseconds(command: str) -> float:
    variables = {"KUBECONFIG": str(KUBECONFIG), "PATH": f"{PLUGIN.parent}:{os.environ['PATH']}"}
    started = time.perf_counter()
    run(*command.split(), env=variables)
    return 1000 * (time.perf_counter() - started)
