"""Asks the pods what went wrong, since the first error to reach the driver is often only a consequence."""

from dataclasses import dataclass, field

from nrl_api.causes import Cause
from nrl_api.names import NEEDED_ROLES
from nrl_api.protocol.events import AttemptEnded
from nrl_pod.node_agent.agent_group import NodeAgentGroup
from nrl_trainer.actors.calls import dead_actors
from nrl_trainer.actors.placement import PlacedActor
from nrl_trainer.actors.train_worker import TrainWorker

_SECONDARY_CAUSES = (Cause.CRASHED, Cause.STALLED, Cause.EXCEPTION, Cause.STORAGE)  # A lost process may lead to any.
_KNOWN_FAULTS = {Cause.GPU_FAULT: "GPU fault", Cause.HOST_MEMORY: "Host out of memory"}
_RESPONSE_SECONDS = 2


@dataclass
class RootCauseFinder:
    """Finds a failure's root cause among the GPUs' errors, the pods' health and the processes that died."""

    node_agents: NodeAgentGroup
    train_workers: list[PlacedActor[TrainWorker]] = field(default_factory=list)  # Set as soon as they are placed.
    train_workers_are_alive: bool = True  # As of the last `explain`.

    def explain(self, result: AttemptEnded) -> AttemptEnded:
        """Returns the result with the root cause, or as it is if the pods know of none."""
        actors = [worker.actor for worker in self.train_workers]
        dead_ranks = [actors.index(actor) for actor in dead_actors(actors, _RESPONSE_SECONDS)]
        pods = self.node_agents.health({worker.node for worker in self.train_workers})
        self.train_workers_are_alive = not dead_ranks and all(health for _, health in pods)
        # The run may have long outlived what happened in another rollout or reward pod.
        pods = [(pod, health) for pod, health in pods if pod.role in NEEDED_ROLES or pod.address == result.address]

        for pod, health in pods:
            if health and health.xids:
                return _failed(Cause.GPU_FAULT, f"A GPU reported Xid {health.xids[0]}. {result.message}", pod.address)
        if result.cause not in _SECONDARY_CAUSES:
            return result
        for pod, health in pods:
            if not health:
                return _failed(Cause.POD_LOST, f"The trainer pod at {pod.address} no longer answers", pod.address)
            if health.oom_kills and (dead_ranks or result.cause is Cause.CRASHED):
                message = f"One of the {pod.role} pods ran out of memory; raise spec.cluster.{pod.role}.memory"
                return _failed(Cause.HOST_MEMORY, message, pod.address)
        if dead_ranks:
            return _failed(Cause.CRASHED, f"The process of rank {dead_ranks[0]} died", result.address)
        return result


def _failed(cause: Cause, message: str, address: str | None) -> AttemptEnded:
    signature = _KNOWN_FAULTS.get(cause)
    return AttemptEnded(outcome="Failed", cause=cause, message=message, address=address, signature=signature)
