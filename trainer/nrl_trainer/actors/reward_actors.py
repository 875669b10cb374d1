"""Starts the actors that rewards need besides the driver: the auxiliary models' engines and the reward workers."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_pod.node_agent.agent_group import NodeAgentGroup
from nrl_trainer.actors import placement
from nrl_trainer.actors.auxiliary_engines import AuxiliaryEngines
from nrl_trainer.actors.calls import Handle, Ref, gather, remote
from nrl_trainer.actors.heartbeat import Address
from nrl_trainer.actors.placement import Slot
from nrl_trainer.actors.reward_pool import RewardPool, RewardWorker
from nrl_trainer.rewards.auxiliary import AuxiliarySettings
from nrl_trainer.rewards.scorer import Scorer
from nrl_trainer.sandboxes.protocol import SandboxPool


def start(
    job_config: TrainingJobConfig,
    scorer: Scorer,
    node_agents: NodeAgentGroup,
    set_message: Callable[[str], None],
    relay: Address | None,
    sandboxes: SandboxPool | None = None,
) -> dict[str, AuxiliaryEngines]:
    """Starts the actors, connects `scorer` to them, and returns each auxiliary model's engines once all have loaded.

    With a `relay` to report their progress to, the pods download the auxiliary models' weights for themselves.
    """
    spec = job_config.spec
    models: dict[str, AuxiliaryEngines] = {}
    loading_refs: list[Ref[None]] = []
    if spec.auxiliary_models:
        set_message("Loading the auxiliary models")
        models, loading_refs = _start_auxiliary_engines(job_config, scorer, node_agents, relay)
    scorer.run_in_process(models, sandboxes)
    if spec.cluster.rewards:

        def start_loading(actor: Handle[RewardWorker]) -> Ref[None]:
            paths = scorer.reward_set.paths
            return remote(actor, RewardWorker.load, spec, paths, models, sandboxes, job_config.pod_folder)

        set_message("Loading the rewards into their pods")
        find_slots = partial(placement.process_slots, "rewards", spec.workers["rewards"], local=job_config.local)
        pool = RewardPool(find_slots, start_loading, node_agents)
        pool.wait_ready()
        scorer.run_remotely(pool.run_jobs)
    gather(loading_refs)
    return models


def _start_auxiliary_engines(
    job_config: TrainingJobConfig, scorer: Scorer, node_agents: NodeAgentGroup, relay: Address | None
) -> tuple[dict[str, AuxiliaryEngines], list[Ref[None]]]:
    """Returns each model's engines by its name, and the refs of the calls in which they load."""
    from nrl_trainer.actors.auxiliary_worker import AuxiliaryModelWorker

    models = {}
    loading_refs = []
    slots = _wait_for_auxiliary_slots(job_config, node_agents)
    prestop_folder = job_config.pod_folder
    for auxiliary in AuxiliarySettings.all_of(job_config.spec):
        name = auxiliary.model.name
        info = scorer.auxiliary_info[name]
        tensor_parallel = auxiliary.model.tensor_parallel
        actors = []
        for slot in slots:
            gpus = tensor_parallel if slot.gpus else 0
            actor = placement.start_in_slot(AuxiliaryModelWorker, replace(slot, gpus=gpus)).actor
            threads = max(1, slot.threads * tensor_parallel // (slot.gpus or tensor_parallel))
            loading_refs.append(
                remote(actor, AuxiliaryModelWorker.serve, auxiliary, info, prestop_folder, relay, bool(gpus), threads)
            )
            actors.append(actor)
        models[name] = AuxiliaryEngines(actors)
    return models, loading_refs


def _wait_for_auxiliary_slots(job_config: TrainingJobConfig, node_agents: NodeAgentGroup) -> list[Slot]:
    """Returns slots that each have room for an engine of every model. The deadline for starting bounds the wait."""
    cluster = job_config.spec.cluster
    role = "auxiliary" if cluster.auxiliary else "trainer"
    pods = cluster.workers[role]
    gpus_per_slot = sum(model.tensor_parallel for model in job_config.spec.auxiliary_models or ())
    if not cluster.auxiliary:
        num_slots = 1
    elif pods.gpus:
        num_slots = pods.ranks // gpus_per_slot
    else:
        num_slots = pods.ranks
    while True:
        ready_slots = [
            slot
            for slot in placement.slots(role, pods, gpus_per_slot)
            if not node_agents.is_leaving(slot.node) and node_agents.has_code(slot.node)
        ]
        if len(ready_slots) >= num_slots:
            return ready_slots[:num_slots]
        time.sleep(0.1)
