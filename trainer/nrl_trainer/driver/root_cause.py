"""Asks the pods what went wrong. The first error to reach the driver is often only an echo of it."""

from dataclasses import dataclass, field
from typing import Any

from nrl_api.causes import Cause
from nrl_api.names import NEEDED_ROLES
from nrl_api.protocol.events import AttemptEnded
from nrl_pod.debugger.markers import Pause
from nrl_pod.node_agent.agent_group import NodeAgentGroup
from nrl_trainer.actors.calls import dead
from nrl_trainer.actors.placement import PlacedActor

_ECHOES = (Cause.CRASHED, Cause.STALLED, Cause.EXCEPTION, Cause.STORAGE)
_SIGNATURES = {Cause.GPU_FAULT: "GPU fault", Cause.HOST_MEMORY: "Host out of memory"}
_ANSWER_SECONDS = 2


@dataclass
class RootCauseFinder:
    """The watch's lookout."""

    crew: NodeAgentGroup
    ranks: list[PlacedActor] = field(default_factory=list)
    ranks_live: bool = True  # As far as is known.

    def look(self) -> bool:
        return self.crew.poll_termination()

    def stacks(self) -> str:
        return self.crew.stacks()

    def pauses(self) -> list[tuple[str, Pause]]:
        return self.crew.pauses()

    def release_pauses(self) -> None:
        self.crew.release_pauses()

    def explain(self, ending: AttemptEnded) -> AttemptEnded:
        actors: list[Any] = [rank.actor for rank in self.ranks]
        died = [actors.index(actor) for actor in dead(actors, _ANSWER_SECONDS)]
        pods = self.crew.health({rank.node for rank in self.ranks})
        self.ranks_live = not died and all(health for _, health in pods)
        # The run may have long outlived what happened in another rollout or reward pod.
        pods = [(pod, health) for pod, health in pods if pod.role in NEEDED_ROLES or pod.address == ending.address]

        def found(cause: Cause, message: str, address: str | None) -> AttemptEnded:
            signature = _SIGNATURES.get(cause)
            return AttemptEnded(outcome="Failed", cause=cause, message=message, address=address, signature=signature)

        for pod, health in pods:
            if health and health.xids:
                return found(Cause.GPU_FAULT, f"A GPU reported Xid {health.xids[0]}. {ending.message}", pod.address)
        if ending.cause not in _ECHOES:
            return ending
        for pod, health in pods:
            if not health:
                return found(Cause.POD_LOST, f"The trainer pod at {pod.address} no longer answers", pod.address)
            if health.oom_kills and (died or ending.cause is Cause.CRASHED):
                message = f"One of the {pod.role} pods ran out of memory; raise spec.cluster.{pod.role}.memory"
                return found(Cause.HOST_MEMORY, message, pod.address)
        return found(Cause.CRASHED, f"The process of rank {died[0]} died", ending.address) if died else ending
