"""What the benchmarks on the local cluster share."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from e2e.cluster import addons, lifecycle
from e2e.cluster.shell import kubectl
from nrl_api import names
from nrl_api.schema.base import Json

OPERATOR_DEPLOYMENT = (f"--namespace={addons.OPERATOR_NAMESPACE}", "deployment/nrl-operator")


@contextmanager
def up() -> Iterator[None]:
    """Brings up the cluster with the checkout's operator. It stays up afterwards only if it was up before."""
    was_up = lifecycle.running()
    try:
        lifecycle.up()
        yield
    finally:
        if not was_up:
            lifecycle.down()


def program_run(name: str, command: list[str], namespace: str = "default") -> Json:
    """Returns an RLRun that runs a command, with a head and one worker."""
    spec = {"entrypoint": command, "cluster": {"trainer": {"gpus": 0}}, "storage": {"claimName": addons.CLAIM}}
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "spec": spec}


def get(*arguments: str) -> Json:
    """Returns what `kubectl get` gives, as JSON."""
    return dict(json.loads(kubectl("get", *arguments, "--output=json")))
