"""The engines as the loop sees them: there to generate, with weights of a known version."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from ray.exceptions import RayError

from nrl_trainer.actors.calls import LOSS, dead, gather
from nrl_trainer.actors.weight_sync import WeightSynchronizer
from nrl_trainer.rollout.engine_pool import EnginePool
from nrl_trainer.rollout.router import EngineRouter

log = logging.getLogger(__name__)
_PAUSE_SECONDS = 0.2
_NOTICE_SECONDS = 90  # For Ray to give up on a pod that has stopped answering.


class Generators:
    def __init__(
        self,
        rollouts: EngineRouter,
        weights: WeightSynchronizer | None,
        fleet: EnginePool | None,
        say: Callable[[str], None],
        gpu: bool,
    ) -> None:
        """Without a fleet, the engines are in the trainer's pods. Without `weights`, they keep the pretrained ones."""
        self.rollouts = rollouts
        self.weights = weights
        self._fleet = fleet
        self._say = say
        self.version = -1
        self._in_turns = bool(weights and weights.in_turns)
        self._asleep = self._in_turns
        self.hold_the_devices = gpu and self._in_turns  # While they generate, the ranks cannot even save.
        self.syncing = False  # Stays true after a sync that failed.
        self._waiting = False

    def refresh(self, version: int, *, due: bool) -> None:
        """Before a step. An engine that has loaded meanwhile joins now."""
        if self._fleet:
            self._fleet.tend()
        if (
            (self._fleet and self._fleet.admit())
            or (due and version != self.version)
            or self.version < 0
            or self._asleep
        ):
            self._sync(version)

    def replenish(self, version: int) -> None:
        """While replies are awaited. A new engine joins at once only if no other is left."""
        if not self._fleet:
            return
        self._fleet.tend()
        if self.rollouts.replicas:
            return
        if self._fleet.admit():
            self._sync(version)
        elif not self._waiting:
            self._say("Waiting for a rollout pod, since none is left")
        self._waiting = not self.rollouts.replicas
        time.sleep(_PAUSE_SECONDS)

    def make_way(self) -> None:
        """For the ranks, on devices that both use."""
        if self.weights and self._in_turns and not self._asleep:
            self.weights.to_trainer(self.rollouts.replicas)
            self._asleep = True

    def halt(self) -> None:
        """For good, in the middle of any replies."""
        halting = [replica.halt.remote() for replica in self.rollouts.replicas]
        if self.hold_the_devices:
            with suppress(*LOSS):  # A dead engine holds nothing.
                gather(halting)
                self.make_way()

    def _sync(self, version: int) -> None:
        self.version = version
        self.syncing = True
        self._asleep = False
        while self.weights and (replicas := self.rollouts.replicas):
            try:
                self.weights.to_engines(replicas, version)
                break
            except RayError:
                if not self._fleet:
                    raise
                self.weights.abandon()
                if not (lost := dead(replicas, _NOTICE_SECONDS)):
                    raise
                log.warning("The sync lost %d of %d engines, and begins again", len(lost), len(replicas))
                for replica in lost:
                    self.rollouts.drop(replica)
        self.syncing = False
