"""Engines for the real router that are slow at random, and die."""

from unittest.mock import Mock

from ray.exceptions import RayActorError

from nrl_trainer.actors.engine_worker import EngineReport
from nrl_trainer.rollout import router as router_module
from nrl_trainer.rollout.router import EngineRouter
from nrl_trainer.samples import Completion


class SimulatedEngine:
    """Each call is one tick of its time. A tenth of its batches take many ticks."""

    death_rate = 0.01  # For each call.

    def __init__(self, world):
        self._world = world
        self._ticks_left = {}
        self._completions = {}
        self._num_completions = 0
        self._is_dead = False

    def exchange(self, new_batches, *_):
        rng = self._world.rng
        self._is_dead |= rng.random() < self.death_rate
        if self._is_dead:
            return RayActorError()
        for batch_id, requests in new_batches.items():
            self._ticks_left[batch_id] = rng.randint(20, 60) if rng.random() < 0.1 else rng.randint(1, 3)
            lengths = [rng.randint(1, 2) for _ in requests]
            version = self._world.version
            self._completions[batch_id] = [Completion([5] * n, [-1.0] * n, weight_version=version) for n in lengths]
        self._ticks_left = {batch_id: ticks - 1 for batch_id, ticks in self._ticks_left.items() if ticks}
        ended = {key: self._completions.pop(key) for key, ticks in self._ticks_left.items() if not ticks}
        self._num_completions += len(ended)
        return EngineReport(ended, self._num_completions)


class SimulatedCall:
    def __init__(self, result):
        self.result = result

    def get(self):
        if isinstance(self.result, Exception):
            raise self.result
        return self.result


class World:
    """The engines of one attempt. It stands for their pool, and replaces each that has died."""

    def __init__(self, rng, engine_class=SimulatedEngine):
        self._engine_class = engine_class
        self.rng = rng
        self.router = EngineRouter([engine_class(self) for _ in range(2)], replaceable=True)
        self.router.version = 0  # `Driver` sets it at each sync.
        self.num_deaths = 0

    @property
    def version(self):
        return self.router.version

    def reconcile(self):
        """Does nothing, since `admit_loaded_engines` does it all."""

    def admit_loaded_engines(self):
        num_missing = 2 - len(self.router.engines)
        self.num_deaths += num_missing
        for _ in range(num_missing):
            self.router.add_engine(self._engine_class(self))
        return bool(num_missing)


def simulate_calls(monkeypatch):
    monkeypatch.setattr(router_module, "remote", lambda engine, _, *args: SimulatedCall(engine.exchange(*args)))
    monkeypatch.setattr(router_module, "finished", lambda calls, _: list(calls))
    monkeypatch.setattr(router_module, "result_of", SimulatedCall.get)
    monkeypatch.setattr(router_module, "time", Mock())
    monkeypatch.setattr("nrl_trainer.rollout.manager._NO_ENGINE_PAUSE_SECONDS", 0)
