"""Compares the estimate of host memory with the pods' `memory`, and says what they should request."""

import logging
import math
import os
from collections.abc import Mapping

from nrl_api.errors import UserError
from nrl_api.schema.quantity import in_bytes
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.status import MemoryEstimate
from nrl_trainer.preflight.gpus import GIB, in_gib
from nrl_trainer.preflight.host_footprint import HostNeed

log = logging.getLogger(__name__)
_MARGIN = 1.1


def requests(needs: Mapping[str, HostNeed]) -> MemoryEstimate:
    """Returns the memory that a pod of each role should request."""
    return MemoryEstimate.model_validate({role: _request(need) for role, need in needs.items()})


def require_fit(spec: TrainingSpec, needs: Mapping[str, HostNeed]) -> None:
    """Refuses a pod whose limit cannot hold the run, and warns of one that probably cannot."""
    problems = []
    for role, need in needs.items():
        limit = spec.cluster.head.memory if role == "head" else spec.workers[role].memory
        estimate = f"each {role} pod needs {_describe(need)}"
        if not limit or need.likely <= in_bytes(limit):
            log.info("By estimate, %s", estimate)
            continue
        problem = (
            f"spec.cluster.{role}.memory: {estimate}, but its limit is {in_gib(in_bytes(limit))}; "
            f"set cluster.{role}.memory={_request(need)}"
        )
        if need.least > in_bytes(limit):
            problems.append(problem)
        else:
            log.warning("A pod's memory may run out. %s", problem)
    if problems:
        raise UserError(*problems)


def compare_with_this_machine(spec: TrainingSpec, needs: Mapping[str, HostNeed]) -> None:
    """Warns if a local run may not fit. It refuses none, since there is no limit and the machine may swap."""
    replicas = {role: pods.replicas for role, pods in spec.workers.items()}
    total = sum((need * replicas.get(role, 1) for role, need in needs.items()), HostNeed())
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    estimate = f"the run needs {_describe(total)}; this machine has {in_gib(installed)}"
    if total.likely <= installed:
        log.info("By estimate, %s", estimate)
    else:
        log.warning("The memory may run out: %s. Use a smaller model, or model.lora", estimate)


def _request(need: HostNeed) -> str:
    return f"{math.ceil(_MARGIN * need.likely / GIB)}Gi"


def _describe(need: HostNeed) -> str:
    return f"at least {in_gib(need.least)} of host memory, and probably {in_gib(need.likely)}"
