"""The loop's one interface to generation: it updates the engines' weights, and generates and scores rollouts."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from ray.exceptions import RayError

from nrl_api.spec.rollout import Rollout
from nrl_trainer.actors.calls import ACTOR_LOST, Handle, dead_actors, gather, remote
from nrl_trainer.actors.engine_worker import EngineWorker
from nrl_trainer.actors.weight_sync import WeightSynchronizer
from nrl_trainer.experience import Group
from nrl_trainer.rewards.protocol import TrlTrainerState
from nrl_trainer.rewards.scorer import Scorer
from nrl_trainer.rollout.engine_pool import EnginePool
from nrl_trainer.rollout.router import EngineRouter
from nrl_trainer.rollout.sampler import RolloutProgress, RolloutRequest, Sampler, StreamProgress
from nrl_trainer.samples import derive_seed

log = logging.getLogger(__name__)
_NO_ENGINE_PAUSE_SECONDS = 0.2
_LOSS_NOTICE_SECONDS = 90  # For Ray to give up on a pod that has stopped answering.


class RolloutManager:
    """Generates and scores rollouts, with weights of a known version. A version is a number of finished steps."""

    def __init__(
        self,
        settings: Rollout,
        router: EngineRouter,
        sampler: Sampler,
        scorer: Scorer,
        *,
        weight_sync: WeightSynchronizer | None = None,
        pool: EnginePool | None = None,
        on_gpus: bool = False,
        set_message: Callable[[str], None] = log.info,
    ) -> None:
        """Without `weight_sync`, the engines keep the pretrained weights. Without a `pool`, none can be replaced."""
        self._settings = settings
        self._router = router
        self._sampler = sampler
        self._scorer = scorer
        self._weight_sync = weight_sync
        self._pool = pool
        self._set_message = set_message
        self._engines_are_offloaded = bool(weight_sync and weight_sync.offloads)
        self._is_waiting_for_pod = False
        self._num_replays = 0
        self.weight_version = -1  # That of the engines, or -1 before the first sync.
        self.is_syncing = False  # It stays true after a sync that failed.
        # Whether the trainer is off the GPUs while the engines generate, so that it cannot even save.
        self.offloads_trainer = on_gpus and self._engines_are_offloaded

    @property
    def engines(self) -> list[Handle[EngineWorker]]:
        return self._router.engines

    def update_weights(self, version: int, *, allow_stale: bool = True) -> None:
        """Gives the engines the trainer's weights, of this version, if a sync is due or an engine lacks them."""
        has_new_engine = False
        if self._pool:
            self._pool.reconcile()
            has_new_engine = self._pool.admit_loaded_engines()
        lack_weights = has_new_engine or self._engines_are_offloaded or self.weight_version < 0
        is_too_stale = version - self.weight_version > self._settings.max_staleness
        is_due = not allow_stale or is_too_stale or version % self._settings.weight_sync.every_steps == 0
        if lack_weights or (is_due and version != self.weight_version):
            self._sync(version)

    def submit(self, request: RolloutRequest) -> None:
        """Sets the engines to work on a request, and returns at once."""
        self._sampler.submit(request)
        self._router.flush()

    def poll(self, request: RolloutRequest, version: int) -> RolloutProgress:
        """Waits a fraction of a second for a request's groups. `version` is that of the trainer's weights."""
        progress = self._sampler.poll(request)
        self._num_replays += progress.num_replays
        require_fresh(progress.groups or (), version, max_staleness=0)
        return progress

    def poll_groups(self, requests: Sequence[RolloutRequest], seconds: float) -> StreamProgress:
        """Waits up to about `seconds` for single groups of requests that stream."""
        progress = self._sampler.poll_groups(requests, seconds)
        self._num_replays += progress.num_replays
        return progress

    def score(self, request: RolloutRequest, groups: list[Group], trainer_state: TrlTrainerState) -> list[Group]:
        """Returns the groups with their rewards. A reward that draws random numbers gets the same after a resume."""
        seed = derive_seed(*request.seed, "rewards") % 2**32
        return self._scorer.score(groups, at_least=request.min_group_size, seed=seed, state=trainer_state)

    def take_replays(self) -> int:
        """Returns how often a fault of the infrastructure had an episode or a reward redone, since the last call."""
        num_replays = self._num_replays + self._scorer.take_replays()
        self._num_replays = 0
        return num_replays

    def take_busy_seconds(self) -> float:
        """Returns the sum of the engines' working time since the last call."""
        return self._router.take_busy_seconds()

    def replace_lost_engines(self, version: int) -> None:
        """Looks after the rollout pods while requests are under way.

        A new engine needs a sync, so it joins at once only if no other is left, and otherwise at `update_weights`.
        """
        if not self._pool:
            return
        self._pool.reconcile()
        if self.engines:
            return
        if self._pool.admit_loaded_engines():
            self._sync(version)
        elif not self._is_waiting_for_pod:
            self._set_message("Waiting for a rollout pod, since none is left")
        self._is_waiting_for_pod = not self.engines
        time.sleep(_NO_ENGINE_PAUSE_SECONDS)

    def offload_engines(self) -> None:
        """Frees colocated GPUs for the trainer, until the next `update_weights`."""
        if self._weight_sync and self._weight_sync.offloads and not self._engines_are_offloaded:
            self._weight_sync.offload_engines(self.engines)
            self._engines_are_offloaded = True

    def halt(self) -> None:
        """Stops generation for good, and abandons the requests under way."""
        halting = [remote(engine, EngineWorker.halt) for engine in self.engines]
        if self.offloads_trainer:
            with suppress(*ACTOR_LOST):  # A dead engine holds no memory.
                gather(halting)
                self.offload_engines()

    def close(self) -> None:
        self._sampler.close()

    def _sync(self, version: int) -> None:
        """Updates all engines. If one of a pool dies in the middle, it begins again with the others."""
        self.weight_version = version
        self.is_syncing = True
        self._engines_are_offloaded = False
        while self._weight_sync and (engines := self.engines):
            try:
                self._weight_sync.update_engines(engines, version)
                break
            except RayError:
                if not self._pool:
                    raise
                self._weight_sync.abort()
                lost_engines = dead_actors(engines, _LOSS_NOTICE_SECONDS)
                if not lost_engines:
                    raise
                log.warning("The sync lost %d of %d engines, and begins again", len(lost_engines), len(engines))
                for engine in lost_engines:
                    self._router.remove_engine(engine)
        self.is_syncing = False


def require_fresh(groups: Iterable[Group], version: int, max_staleness: int) -> None:
    """Raises if any token is too old for the trainer's `version` to learn from, which would be a fault of nrl's."""
    oldest_version = min((episode.weight_version for group in groups for episode in group.episodes), default=version)
    if version - oldest_version > max_staleness:
        raise RuntimeError(f"an engine sampled after step {version} with the weights of step {oldest_version}")
