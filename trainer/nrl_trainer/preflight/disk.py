"""Estimates the disk that each pod needs where the pods share no cache, so that the operator can request it."""

import math
from collections.abc import Mapping

from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.status import MemoryEstimate
from nrl_trainer.preflight.gpus import GIB

_MARGIN = 1.1


def requests(
    spec: TrainingSpec, *, data: int, policy: int, critic: int, auxiliary: Mapping[str, int]
) -> MemoryEstimate:
    """Returns each role's request, given the bytes of the data sets and of the weights that are to be downloaded."""
    needs = {"head": data, "trainer": policy + critic, "rollout": 0, "auxiliary": 0}
    if spec.cluster.rollout:
        needs["rollout"] = policy
    auxiliary_role = "auxiliary" if spec.cluster.auxiliary else "trainer"
    needs[auxiliary_role] += sum(auxiliary.values())
    return MemoryEstimate(**{role: f"{math.ceil(_MARGIN * size / GIB)}Gi" for role, size in needs.items() if size})
