"""A run on the test cluster, handled as a user would."""

import json
import os
import subprocess

from e2e.cluster.demo import on_host
from e2e.cluster.shell import KUBECONFIG, kubectl, until
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.manifests.merge import merge
from tests.support.common import PLUGIN, write_manifest

PROJECT = "test_project"
OPERATOR_NAMESPACE_FLAG = "--namespace=nrl-system"
OPERATOR_PODS = (OPERATOR_NAMESPACE_FLAG, "--selector=app.kubernetes.io/name=nrl")
OPERATOR_DEPLOYMENT = (OPERATOR_NAMESPACE_FLAG, "deployment/nrl-operator")
_ONE_TRAINER_PER_NODE = {
    "topologyKey": "kubernetes.io/hostname",
    "labelSelector": {"matchLabels": {"nrl.dev/role": "trainer"}},
    "matchLabelKeys": ["nrl.dev/uid"],
}
_SPREAD = {
    "spec": {
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [_ONE_TRAINER_PER_NODE]}}
    }
}
TWO_NODES = {"trainer": {"replicas": 2, "podTemplate": _SPREAD}, "rollout": {"cpu": "100m"}}


def operator_image():
    return kubectl("get", *OPERATOR_DEPLOYMENT, "--output=jsonpath={..containers[0].image}")


def wait_for_operator():
    kubectl("rollout", "status", *OPERATOR_DEPLOYMENT)


def object_names(namespace="default"):
    """Returns the names of all objects that a run could leave behind."""
    kinds = "rlruns,rayclusters,pods,services,secrets,configmaps,serviceaccounts,roles,endpointslices"
    return set(kubectl("get", kinds, f"--namespace={namespace}", "--output=name").split())


class RunHandle:
    """A run's manifest file, with the means to launch the run, read its state and wait for it."""

    def __init__(self, folder, namespace, document, changes):
        self.name = document["metadata"]["name"]
        self.namespace = namespace
        self.file = write_manifest(folder / f"{self.name}.yaml", merge(document, {"spec": changes}))

    def kubectl(self, *arguments):
        return kubectl(f"--namespace={self.namespace}", *arguments)

    def apply(self):
        self.kubectl("apply", "--filename", self.file)
        return self

    def start_nrl(self, *arguments):
        """Starts a verb of the plugin through kubectl, which has to find it."""
        environment = os.environ | {"KUBECONFIG": str(KUBECONFIG), "PATH": f"{PLUGIN.parent}:{os.environ['PATH']}"}
        command = ["kubectl", "nrl", "-n", self.namespace, *arguments]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def nrl(self, *arguments, code=0):
        """Runs a verb and asserts its exit code. Returns its output, or its errors if it was meant to fail."""
        process = self.start_nrl(*arguments)
        out, err = process.communicate(timeout=400)
        assert process.returncode == code, out + err
        return err if code else out

    @property
    def status(self):
        return json.loads(self.kubectl("get", "rlrun", self.name, "--output=json")).get("status", {})

    @property
    def directory(self):
        path = self.status["runDirectory"]
        return RunDirectory(path if "://" in path else on_host(path))

    def objects(self, kinds):
        return json.loads(self.kubectl("get", kinds, f"--selector=nrl.dev/run={self.name}", "--output=json"))["items"]

    def wait(self, description, check, seconds=300):
        """Returns the first status that passes `check`. It fails at once if the run does."""

        def poll():
            status = self.status
            assert check(status) or status.get("phase") != "Failed", status["message"]
            return check(status) and status

        return until(f"{self.name}: {description}", poll, seconds, every=0.7)

    def wait_for_message(self, words):
        return self.wait(words, lambda status: words in status.get("message", ""), 120)

    def wait_for_step(self, step):
        return self.wait(f"step {step}", lambda status: status.get("progress", {}).get("step", -1) >= step)

    def wait_for_phase(self, phase):
        return self.wait(phase, lambda status: status.get("phase") == phase)

    def wait_until_pods_are_gone(self):
        until("the pods to go", lambda: not self.objects("pods,rayclusters"), every=0.7)
