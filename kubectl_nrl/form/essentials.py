"""What a newcomer is asked, and the run that the answers begin from."""

from pathlib import Path

from kubectl_nrl.form.fields import Field, at
from kubectl_nrl.form.state import Sheet
from nrl_api import names
from nrl_api.spec.data import TASKS

NAME = at("metadata.name")
MODEL = at("spec.model.name")
DATA = at("spec.data.train.path")
SUBSET = at("spec.data.train.subset")
ALGORITHM = at("spec.algorithm.name")
REWARDS = at("spec.rewards")
GPUS, PODS, GPU_TYPE = (at(f"spec.cluster.trainer.{key}") for key in ("gpus", "replicas", "gpuType"))
CLAIM = at("spec.storage.claimName")
URI = at("spec.storage.uri")

# Each group's fields, with labels that can stand without the sections around them.
GROUPS: dict[str, dict[Field, str]] = {
    "Run": {NAME: "Name", ALGORITHM: "Algorithm", MODEL: "Model"},
    "Data": {DATA: "Data set or file", SUBSET: "Subset"},
    "Reward": {REWARDS: "Rewards"},
    "Hardware": {GPUS: "GPUs in each pod", PODS: "Pods", GPU_TYPE: "GPU type"},
    "Storage": {CLAIM: "Claim", URI: "Or a bucket"},
}


def starter(folder: Path) -> Sheet:
    spec = {
        "model": {"name": "Qwen/Qwen2.5-0.5B-Instruct"},
        "data": {"train": {"path": TASKS[0]}},
        "rewards": [{"name": "math"}],
        "cluster": {"trainer": {"gpus": 1}},
    }
    document = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": "my-run"}, "spec": spec}
    return Sheet(document, folder)
