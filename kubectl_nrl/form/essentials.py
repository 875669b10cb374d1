"""The fields that a newcomer fills in, and the run that the form begins with."""

from pathlib import Path

from kubectl_nrl.form.fields import FormField, field_at
from kubectl_nrl.form.state import FormState
from nrl_api import names
from nrl_api.spec.data import TASKS

NAME = field_at("metadata.name")
MODEL = field_at("spec.model.name")
DATA = field_at("spec.data.train.path")
SUBSET = field_at("spec.data.train.subset")
ALGORITHM = field_at("spec.algorithm.name")
REWARDS = field_at("spec.rewards")
GPUS = field_at("spec.cluster.trainer.gpus")
PODS = field_at("spec.cluster.trainer.replicas")
GPU_TYPE = field_at("spec.cluster.trainer.gpuType")
CLAIM = field_at("spec.storage.claimName")
URI = field_at("spec.storage.uri")

# Each group's fields, with labels that can stand without the sections around them.
GROUPS: dict[str, dict[FormField, str]] = {
    "Run": {NAME: "Name", ALGORITHM: "Algorithm", MODEL: "Model"},
    "Data": {DATA: "Data set or file", SUBSET: "Subset"},
    "Reward": {REWARDS: "Rewards"},
    "Hardware": {GPUS: "GPUs in each pod", PODS: "Pods", GPU_TYPE: "GPU type"},
    "Storage": {CLAIM: "Claim", URI: "Or a bucket"},
}


def starter_state(folder: Path) -> FormState:
    """Returns the state of a new form: a small, valid run on one GPU."""
    spec = {
        "model": {"name": "Qwen/Qwen2.5-0.5B-Instruct"},
        "data": {"train": {"path": TASKS[0]}},
        "rewards": [{"name": "math"}],
        "cluster": {"trainer": {"gpus": 1}},
    }
    document = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": "my-run"}, "spec": spec}
    return FormState(document, folder)
