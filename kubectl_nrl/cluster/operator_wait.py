"""Waits for the operator to write a run's status, and says so if it does not."""

import time

from kubectl_nrl.cluster.kubectl import Kubectl, Object
from nrl_api.errors import UserError

OPERATOR_TIMEOUT_SECONDS = 30


class OperatorTimeoutError(UserError):
    """The operator did not react in time, so the plugin cannot do `task`."""

    def __init__(self, task: str) -> None:
        super().__init__(f"cannot {task}, since nrl's operator does not answer; is it running?")


def wait_for_reader(kubectl: Kubectl, run: Object, task: str) -> Object:
    """Returns a new run once it has `status.reader`, which names the image that can reach its storage."""
    deadline = time.monotonic() + OPERATOR_TIMEOUT_SECONDS
    for current in kubectl.watch(run):
        if "reader" in current.get("status", {}):
            return current
        if time.monotonic() > deadline:
            break
    raise OperatorTimeoutError(task)
