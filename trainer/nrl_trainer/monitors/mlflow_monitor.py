"""MLflow: the server names a run, so ours is found again by a tag."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from nrl_api.errors import UserError
from nrl_api.schema.cel import leaves
from nrl_api.status import Outcome
from nrl_trainer.monitors.protocol import DEFAULT_PROJECT, MetricsPoint, MonitoredRun

_SILENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ENABLE_ASYNC_LOGGING": "false"}
# By itself the client tries for minutes before it says that the server is away.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
_STATES: dict[Outcome, str] = {"Succeeded": "FINISHED", "Failed": "FAILED", "Stopped": "KILLED"}
_ID_TAG = "nrl_id"
_LONGEST_NAME = 250
_LONGEST_VALUE = 5000
_METRICS_A_REQUEST = 1000
_PARAMS_A_REQUEST = 100


def allowed_name(name: str) -> str:
    """MLflow takes few signs, and only names that are plain relative paths."""
    signs = re.sub(r"[^\w.\- /]", "_", name.replace("@", "_at_"))[:_LONGEST_NAME]
    return "/".join(re.sub(r"^\.|^$", "_", part) for part in signs.split("/"))[:_LONGEST_NAME].rstrip("/")


class MLflowMonitor:
    def __init__(self, subject: MonitoredRun) -> None:
        url = subject.spec["monitors"]["mlflow"].get("url") or os.environ.get("MLFLOW_TRACKING_URI")
        if not url:
            raise UserError("it has no server; set its url, or MLFLOW_TRACKING_URI in spec.env")
        os.environ.update(_IMPATIENT | dict(os.environ) | _SILENT)
        from mlflow import MlflowClient

        self._client = MlflowClient(url)
        self._kept_until = subject.step
        run = self._find_or_create(subject)
        self._id = run.info.run_id
        self._client.update_run(self._id, status="RUNNING")
        self._describe(subject, run.data.params, run.data.tags)
        # `data.metrics` lacks the steps.
        self._last_steps: dict[str, int] = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._lost: dict[str, dict[int, float]] = {}

    def send(self, points: list[MetricsPoint]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(key, value, round(point.time * 1000), point.step)
            for point in points
            for key, value in ((allowed_name(name), value) for name, value in point.metrics.items())
            if self._is_news(key, point.step, value)
        ]
        for some in _pieces(metrics, _METRICS_A_REQUEST):
            self._client.log_batch(self._id, metrics=some)

    def close(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._id, _STATES[outcome])

    def _is_news(self, key: str, step: int, value: float) -> bool:
        """MLflow cannot take a value back. So a step that is taken again is sent only where its result differs."""
        if step > self._last_steps.get(key, -1):
            return True
        if step <= self._kept_until or key.endswith("Seconds"):
            return False
        if key not in self._lost:
            history = sorted(self._client.get_metric_history(self._id, key), key=lambda metric: metric.timestamp)
            self._lost[key] = {metric.step: metric.value for metric in history if metric.step > self._kept_until}
        return self._lost[key].get(step) != value

    def _find_or_create(self, subject: MonitoredRun) -> Any:
        name = subject.project or DEFAULT_PROJECT
        found = self._client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self._client.create_experiment(name)
        for run in self._client.search_runs([experiment], f"tags.{_ID_TAG} = '{subject.id}'", max_results=1):
            return self._client.get_run(run.info.run_id)
        return self._client.create_run(experiment, tags={_ID_TAG: subject.id}, run_name=subject.name)

    def _describe(self, subject: MonitoredRun, params: dict[str, str], tags: dict[str, str]) -> None:
        """A parameter cannot change, so the new value of one that did becomes a tag."""
        from mlflow.entities import Param

        texts = {
            allowed_name(field): (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
            for field, value in leaves(subject.spec).items()
        }
        for some in _pieces([Param(*each) for each in texts.items() if each[0] not in params], _PARAMS_A_REQUEST):
            self._client.log_batch(self._id, params=some)
        for field, text in texts.items():
            tag = allowed_name(f"now.{field}")
            if tags.get(tag, params.get(field, text)) != text:
                self._client.set_tag(self._id, tag, text)


def _pieces(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))
