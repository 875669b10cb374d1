"""Reads a run's metrics for two faults that raise no error: it learns nothing, or it loses what it has learned."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.status import HEALTH_WINDOW, LARGE_LOGPROB_GAP
from nrl_api.storage.run_directory import Row

# A fall in the reward is a collapse only if it is this many times the usual change from one step to the next.
_NOISE_FACTOR = 3
_LONGEST_WINDOW = 50


@dataclass(frozen=True)
class _Window:
    """Consecutive steps. `window[metric]` is the median, so that one unusual batch does not change it."""

    rows: Sequence[Row]

    def __getitem__(self, metric: str) -> float:
        return median(row.get(metric, 0) for row in self.rows)

    def __str__(self) -> str:
        first = int(self.rows[0]["step"])
        last = int(self.rows[-1]["step"])
        return f"step {last}" if first == last else f"steps {first} to {last}"


@dataclass(frozen=True)
class HealthChecker:
    """Detects those faults. Each check takes the metrics of all steps so far, and returns a warning or None."""

    spec: TrainingSpec
    total_steps: int

    def missing_signal(self, rows: Sequence[Row]) -> str | None:
        """Warns if the last steps had no learning signal. A run of fewer steps is judged at its end."""
        recent = self._rows_of_current_objective(rows)[-HEALTH_WINDOW:]
        has_enough = recent and (len(recent) == HEALTH_WINDOW or recent[-1]["step"] == self.total_steps)
        if not has_enough or not all(map(_lacks_signal, recent)):
            return None
        window = _Window(recent)
        return f"Nothing was learned in {window}: {self._cause_of_missing_signal(window)}"

    def collapse(self, rows: Sequence[Row]) -> str | None:
        """Warns if the last steps have lost over half of what the best had gained, and far more than noise would."""
        rows = self._rows_of_current_objective(rows)
        metric = "reward" if rows and "reward" in rows[-1] else "loss"
        sign = 1 if metric == "reward" else -1
        rows = [row for row in rows if metric in row]
        if len(rows) <= HEALTH_WINDOW:
            return None
        first = _Window(rows[:HEALTH_WINDOW])
        last = _Window(rows[-HEALTH_WINDOW:])
        best = max(_windows(rows), key=lambda window: sign * window[metric])
        gain = sign * (best[metric] - first[metric])
        setback = sign * (best[metric] - last[metric])
        if metric == "reward":
            tolerated = max(abs(best[metric]) / 4, _NOISE_FACTOR * _noise([row[metric] for row in rows]))
        else:  # A loss that diverges also swings widely, so its own noise is no measure.
            tolerated = abs(best[metric])
        if setback <= max(tolerated, gain / 2):
            return None
        return (
            f"The {metric} was {best[metric]:.3g} in {best}, and is {last[metric]:.3g} in {last}. "
            f"{_cause_of_collapse(best, last)}. launch --from RUN@best goes back to the best checkpoint"
        )

    def _rows_of_current_objective(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Leaves out the warm-up once it is over, since the steps after it have another objective."""
        return [row for row in rows if row["step"] > self.spec.warm_up_steps] or rows

    def _cause_of_missing_signal(self, window: _Window) -> str:
        if all("gradNorm" not in row for row in window.rows):
            return "no gradient was finite; lower training.learningRate, or try model.dtype: float32"
        if window["cutOffShare"] == 1:
            effect = "algorithm.maskCutOff leaves them out" if self.spec.algorithm.mask_cut_off else "all earn the same"
            return f"every completion was truncated, and {effect}; raise rollout.maxNewTokens"
        if window["equalRewardShare"] == 1:
            return (
                f"the completions that are compared all earn the same, {window['reward']:.3g} on average. The prompts "
                "are too easy or too hard by now, or the reward cannot tell completions apart; look at "
                "kubectl nrl samples"
            )
        return "the gradient was 0; check the algorithm's own functions, and look at kubectl nrl samples"


def _windows(rows: Sequence[Row]) -> Iterator[_Window]:
    """Yields the candidates for the best steps. They grow with the run, as some of many short ones would be lucky."""
    size = min(max(len(rows) // 10, HEALTH_WINDOW), _LONGEST_WINDOW)
    for start in range(0, len(rows) - size + 1, size // HEALTH_WINDOW):
        yield _Window(rows[start : start + size])


def _noise(values: Sequence[float]) -> float:
    """Returns the root mean square of the changes between steps, without the largest, which may be the collapse."""
    changes = sorted(abs(after - before) for before, after in pairwise(values))[:-1]
    return math.hypot(*changes) / math.sqrt(len(changes))


def _lacks_signal(row: Row) -> bool:
    if row.get("skippedUpdates") and "gradNorm" not in row:
        return True
    if not row.get("learningRate"):  # No update was meant, as in a critic's warm-up or the mode generate.
        return False
    if "expertLoss" in row or "teacherKl" in row:
        return False
    # With a KL term or an entropy bonus there is a gradient, but none from the reward.
    return row.get("gradNorm") == 0 or row.get("equalRewardShare") == 1


def _cause_of_collapse(best: _Window, last: _Window) -> str:
    if last["logprobGap"] > LARGE_LOGPROB_GAP:
        return "The engine's log-probs are far from the trainer's; lower rollout.maxStaleness or the learning rate"
    if last["cutOffShare"] > best["cutOffShare"] + 0.25:
        return (
            f"{last['cutOffShare']:.0%} of the completions are now truncated; raise rollout.maxNewTokens, set "
            "algorithm.overlongPenalty, or lower the learning rate"
        )
    if "reward" in last.rows[-1] and last["entropy"] < best["entropy"] / 4:
        return (
            f"The entropy fell from {best['entropy']:.3g} to {last['entropy']:.3g}; lower the learning rate, or set "
            "algorithm.kl.coefficient"
        )
    return f"The likely cause is the learning rate of {last['learningRate']:.3g}; lower it"
