"""How long the plugin takes to answer, beside kubectl itself, on the local cluster."""

import os
import time
from collections.abc import Iterator

from bench import cluster
from bench.figures import Figure
from bench.trainers import PLUGIN
from e2e.cluster.shell import KUBECONFIG, run

_TURNS = 15
_PEER = "kubectl get rlruns"


def measure() -> Iterator[Figure]:
    with cluster.up():
        commands = ("kubectl nrl list", "kubectl nrl --help", _PEER)
        *ours, theirs = zip(*([_milliseconds(each) for each in commands] for _ in range(_TURNS)), strict=True)
    for command, times in zip(commands, ours, strict=False):
        yield Figure(command, "ms", list(times), _PEER, list(theirs), at_most=6)


def _milliseconds(command: str) -> float:
    variables = {"KUBECONFIG": str(KUBECONFIG), "PATH": f"{PLUGIN.parent}:{os.environ['PATH']}"}
    started = time.perf_counter()
    run(*command.split(), env=variables)
    return 1000 * (time.perf_counter() - started)
