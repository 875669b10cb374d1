"""Runs on the test cluster that faults are injected into."""

import re
from collections import Counter

from e2e.cluster.faults import destroy_pod, evict
from e2e.cluster.shell import WORKSPACE, until
from e2e.runs import PROJECT, RunHandle
from kubectl_nrl.output.terminal import sanitize
from nrl_api.spec.pods import STORAGE_PATH
from nrl_operator.manifests.merge import merge
from tests.support.common import Orders

STEPS = 150


def preferring(node):
    """Returns the changes to a role that make its pods prefer a node."""
    term = {
        "weight": 100,
        "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]},
    }
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}
    return {"podTemplate": {"spec": {"affinity": affinity}}}


class ChaosRun(RunHandle):
    """A long run whose reward function injects the faults that `orders` asks for."""

    def __init__(self, folder, namespace, document, changes):
        orders = f"{PROJECT}/orders/{document['metadata']['name']}"
        self.orders = Orders(WORKSPACE / orders)
        base = {
            "rewards": [{"name": f"{PROJECT}.saboteur:reward"}],
            "env": [{"name": "ORDERS", "value": f"{STORAGE_PATH}/{orders}"}],
            "training": {"steps": STEPS, "learningRate": 0.0002},
            "checkpoints": {"everySteps": 5},
        }
        super().__init__(folder, namespace, merge(document, {"spec": base}), changes)

    def pods(self, role=None):
        """Returns the pods that are not being deleted, by name."""
        pods = (pod for pod in self.objects("pods") if "deletionTimestamp" not in pod["metadata"])
        return {
            pod["metadata"]["name"]: pod for pod in pods if role in (None, pod["metadata"]["labels"]["nrl.dev/role"])
        }

    def pod(self, role):
        """Returns the name of a role's first pod."""
        return min(self.pods(role))

    def evict(self, pod):
        evict(self.namespace, pod)

    def destroy(self, pod):
        destroy_pod(self.namespace, pod)

    def wait_for_training(self, attempt=1, steps=2, seconds=400):
        """Waits until that attempt, or a later one, has taken so many steps of its own."""

        def trains(status):
            last_attempt = status.get("attempts", [{}])[-1]
            far_enough = last_attempt.get("step", -1) >= last_attempt.get("resumedFrom", 0) + steps
            return status.get("phase") == "Running" and last_attempt["number"] >= attempt and far_enough

        return self.wait(f"attempt {attempt} to train", trains, seconds)

    def wait_for_more_steps(self, count=2):
        return self.wait_for_step(self.status["progress"]["step"] + count)

    def wait_for_log(self, words, times=1, attempt=1):
        until(f"{words!r} in the log", lambda: self.directory.log(attempt).read_text().count(words) >= times, 200)

    def wait_for_condition(self, kind, value="True"):
        """Waits until a condition has the value, and returns its message."""
        self.kubectl("wait", f"--for=condition={kind}={value}", f"rlrun/{self.name}", "--timeout=200s")
        return next(condition["message"] for condition in self.status["conditions"] if condition["type"] == kind)

    def finish(self):
        """Lets the run end quickly, asserts that it recorded each step once, and returns its status."""
        self.orders.hurry()
        status = self.wait_for_phase("Succeeded")
        assert [row["step"] for row in self.directory.metrics()] == list(range(1, status["progress"]["totalSteps"] + 1))
        self.wait_until_pods_are_gone()
        return status

    def full_log(self):
        """Returns the log of all attempts as the plugin shows it, without the colours of Ray's tracebacks."""
        directory = self.directory
        return sanitize("".join(directory.log(attempt["number"]).read_text() for attempt in self.status["attempts"]))

    def repeated_steps(self):
        """Returns the steps that the logs show more than once."""
        logs = "".join(log.read_text() for log in (self.directory.path / "logs").glob("*.log"))
        return sorted(int(step) for step, count in Counter(re.findall(r"Step (\d+)/", logs)).items() if count > 1)


def causes(status):
    return [attempt.get("cause") for attempt in status["attempts"]]
