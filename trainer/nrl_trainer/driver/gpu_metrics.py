"""The metrics of `monitors.gpus`, which the driver collects from the workers after each step."""

from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean

from ray.exceptions import RayError

from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.actors.calls import Handle, Ref, finished, remote, result_of
from nrl_trainer.actors.gpu_usage import GpuUsage
from nrl_trainer.actors.worker import Worker
from nrl_trainer.rollout.manager import RolloutManager

_WAIT_SECONDS = 2  # A worker that takes longer is left out, so that no step waits for a lost pod.


class GpuMetrics:
    """Asks one worker on each GPU how that was used."""

    def __init__(
        self, spec: TrainingSpec, train_workers: Sequence[Handle[Worker]], rollouts: RolloutManager | None
    ) -> None:
        self._spec = spec
        self._train_workers = train_workers
        self._rollouts = rollouts
        self._ask()  # A worker begins to measure at the first call.

    def take(self) -> dict[str, float]:
        """Returns, for each kind of pod, the mean utilization and the highest use of memory since the last call."""
        metrics = {}
        for role, calls in self._ask().items():
            usages: list[GpuUsage] = []
            for call in finished(calls, _WAIT_SECONDS):
                with suppress(RayError):  # The loop deals with a lost worker when it next needs it.
                    usages += result_of(call)
            if usages:
                metrics[f"gpu/{role}/utilization"] = fmean(usage.utilization for usage in usages)
                metrics[f"gpu/{role}/memoryBytes"] = max(usage.memory_bytes for usage in usages)
        return metrics

    def _ask(self) -> dict[str, list[Ref[list[GpuUsage]]]]:
        spec = self._spec
        if not (spec.monitors and spec.monitors.gpus):
            return {}
        engines: Sequence[Handle[Worker]] = self._rollouts.engines if self._rollouts else []
        workers_by_role = {"trainer": self._train_workers or engines, "rollout": engines}
        return {
            role: [remote(worker, Worker.gpu_usage) for worker in workers_by_role[role]]
            for role, pods in spec.workers.items()
            if role in workers_by_role and pods.gpus
        }
