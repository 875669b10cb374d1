"""Measures how much of the time each role's devices had no work, and names the setting that would cut that most."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nrl_api.protocol.progress import step_phases
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.status import IdleTime

# The measure covers the fewest of the latest steps that are at least this many, and took at least this long.
_WINDOW_STEPS = 5
_WINDOW_SECONDS = 30
_NEGLIGIBLE_SHARE = 0.05  # Of all devices' time. A setting that could win back less is not worth naming.


@dataclass(frozen=True)
class _Times:
    """The seconds of one step or of several."""

    phases: Mapping[str, float]  # By the phases of `Stopwatch`, which add up to the time that has passed.
    engine_busy: float  # In which an engine had a request, as the mean over the engines.

    @property
    def total(self) -> float:
        return sum(self.phases.values())

    def of(self, phase: str) -> float:
        return self.phases.get(phase, 0.0)


class IdleMeter:
    """Keeps the times of the latest steps that had the same number of engines."""

    def __init__(self, spec: TrainingSpec) -> None:
        self._spec = spec
        self._steps: deque[_Times] = deque()
        self._num_engines: int | None = None

    def add_step(self, timings: Mapping[str, float], num_engines: int, engine_busy_seconds: float) -> IdleTime | None:
        """Takes a step's `Stopwatch.metrics`, and the sum of all engines' busy time in it.

        Returns None for a run's first step and for one in which the engines changed, since those pay for warming up.
        """
        if num_engines != self._num_engines:
            self._num_engines = num_engines
            self._steps.clear()
            return None
        self._steps.append(_Times(step_phases(timings), engine_busy_seconds / max(1, num_engines)))
        while len(self._steps) > _WINDOW_STEPS and self._sum().total - self._steps[0].total >= _WINDOW_SECONDS:
            self._steps.popleft()

        times = self._sum()
        has_rollout_pods = bool(self._spec.cluster.rollout)
        trainer_busy = times.of("learn") + (0 if has_rollout_pods else times.engine_busy)
        return IdleTime(
            trainer=_share(times.total - trainer_busy, times),
            rollout=_share(times.total - times.engine_busy, times) if has_rollout_pods else None,
            waiting_for_rollouts=_share(times.of("generate"), times),
            advice=self._advice(times, num_engines),
            engines=num_engines,
            steps=len(self._steps),
            seconds=round(times.total, 1),
        )

    def _sum(self) -> _Times:
        phases: dict[str, float] = {}
        for step in self._steps:
            for phase, seconds in step.phases.items():
                phases[phase] = phases.get(phase, 0.0) + seconds
        return _Times(phases, sum(step.engine_busy for step in self._steps))

    def _advice(self, times: _Times, num_engines: int) -> str | None:
        spec = self._spec
        trainer_devices = spec.cluster.trainer.ranks
        rollout_devices = num_engines * spec.rollout.tensor_parallel if spec.cluster.rollout else 0
        device_seconds, advice = max(_remedies(spec, times, trainer_devices, rollout_devices))
        is_worthwhile = device_seconds > _NEGLIGIBLE_SHARE * times.total * (trainer_devices + rollout_devices)
        return advice if is_worthwhile else None


def _remedies(
    spec: TrainingSpec, times: _Times, trainer_devices: int, rollout_devices: int
) -> Iterator[tuple[float, str]]:
    """Yields the idle device-seconds that each setting bears on, with the advice to change it."""
    all_devices = trainer_devices + rollout_devices
    overlaps = bool(spec.rollout.max_staleness)
    held_up_devices = trainer_devices if overlaps else all_devices  # By what the driver does between the phases.
    rollout_pods = spec.cluster.rollout

    yield (
        held_up_devices * times.of("save"),
        "Raise checkpoints.everySteps, since saving holds up steps",
    )
    if spec.has_training_rewards:
        yield held_up_devices * times.of("score"), "Raise cluster.rewards.replicas, since scoring holds up steps"
    if not spec.has_engines:
        return
    syncs_less_often = overlaps and spec.rollout.weight_sync.every_steps <= spec.rollout.max_staleness
    sync_field = "rollout.weightSync.everySteps" if syncs_less_often else "training.batchSize"
    yield all_devices * times.of("sync"), f"Raise {sync_field}, since the weight sync holds up steps"

    generating = min(times.of("generate"), times.engine_busy)
    between_turns = times.of("generate") - generating  # Both sides then wait for the episodes' tools.
    if not rollout_pods:
        if spec.workflows:
            field = "sandbox.size" if spec.sandbox_pool else "cluster.episodes.replicas"
            yield all_devices * between_turns, f"Raise {field}, since the engines wait for the episodes"
        return

    yield trainer_devices * times.of("evaluate"), "Raise evaluation.everySteps, since the trainer waits for evaluations"
    overlappable = between_turns + (0 if overlaps else min(generating, times.of("learn")))
    yield all_devices * overlappable, "Raise rollout.maxStaleness, since the trainer and the engines wait in turn"
    # What is left once the two sides overlap is the wait of the quicker one for the slower.
    trainer_wait = generating if overlaps else generating - times.of("learn")
    field = "maxReplicas" if rollout_pods.max_replicas else "replicas"
    yield trainer_devices * trainer_wait, f"Raise cluster.rollout.{field}, since the trainer waits for the engines"
    change = "Lower cluster.rollout.replicas" if rollout_pods.replicas > 1 else "Raise cluster.trainer.replicas"
    yield rollout_devices * (times.of("learn") - times.engine_busy), f"{change}, since the engines wait for the trainer"


def _share(seconds: float, times: _Times) -> float:
    return round(min(1.0, max(0.0, seconds / times.total)), 3) if times.total else 0.0
