"""Sets runs side by side: the values that a sweep varies, and how well each run has done."""

from collections import defaultdict

from kubectl_nrl.manifest import differences
from nrl_api.errors import one_line
from nrl_api.names import SWEEP_LABEL
from nrl_api.protocol.progress import best_evaluation
from nrl_api.schema.base import Json
from nrl_api.spec.recovery import Best
from nrl_api.status import BestEvaluation, Status

_NOT_SWEPT = ("resume", "sweep", "code.snapshot")
_MAX_VALUE_CHARACTERS = 40


def comparison_columns(runs: list[Json]) -> list[dict[str, object]]:
    """Returns the same columns for each run: the swept fields, each metric's best value, and the step of that."""
    swept = swept_values(runs)
    bests = [best_of(run) for run in runs]
    fields = dict.fromkeys(field for values in swept for field in values)
    metrics = dict.fromkeys(best.metric for best in bests if best)
    rows = []
    for values, best in zip(swept, bests, strict=True):
        row: dict[str, object] = {}
        for field in fields:
            value = values.get(field)
            row[field] = value and one_line(value, _MAX_VALUE_CHARACTERS)
        for metric in metrics:
            row[f"BEST {metric}"] = f"{best.value:g}" if best and best.metric == metric else None
        if metrics:
            row["AT STEP"] = best.step if best else None
        rows.append(row)
    return rows


def swept_values(runs: list[Json]) -> list[dict[str, str | None]]:
    """Returns, for each run, the fields in which it differs from another of its sweep."""
    indexes_by_sweep = defaultdict(list)
    for index, run in enumerate(runs):
        metadata = run["metadata"]
        if sweep := metadata.get("labels", {}).get(SWEEP_LABEL):
            indexes_by_sweep[metadata["namespace"], sweep].append(index)
    swept: list[dict[str, str | None]] = [{} for _ in runs]
    for indexes in indexes_by_sweep.values():
        for field, values in differences.between([runs[index]["spec"] for index in indexes]).items():
            if not any(f"{field}.".startswith(f"{section}.") for section in _NOT_SWEPT):
                for index, value in zip(indexes, values, strict=True):
                    swept[index][field] = value
    return swept


def best_of(run: Json) -> BestEvaluation | None:
    """Returns the run's best evaluation. An earlier release reports none, so it is then the best that is listed."""
    status = Status.model_validate(run.get("status", {}))
    rows = [{"step": evaluation.step, **evaluation.metrics} for evaluation in status.evaluations]
    return status.best_evaluation or best_evaluation(rows, Best.of_evaluations(run["spec"]))
