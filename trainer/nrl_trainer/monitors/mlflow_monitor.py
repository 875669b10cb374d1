"""The monitor for MLflow. The server chooses a run's id, so ours is found again by a tag."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from nrl_api.errors import UserError
from nrl_api.schema.cel import leaves
from nrl_api.status import Outcome
from nrl_trainer.monitors.protocol import DEFAULT_PROJECT, MetricsPoint, MonitoredRun

_FORCED_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ENABLE_ASYNC_LOGGING": "false"}
# By itself the client tries for minutes before it says that the server is unavailable.
_DEFAULT_ENVIRONMENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
_RUN_STATUSES: dict[Outcome, str] = {"Succeeded": "FINISHED", "Failed": "FAILED", "Stopped": "KILLED"}
_ID_TAG = "nrl_id"
_MAX_NAME_LENGTH = 250
_MAX_VALUE_LENGTH = 5000
_METRICS_PER_REQUEST = 1000
_PARAMS_PER_REQUEST = 100


def allowed_name(name: str) -> str:
    """Returns a name that MLflow accepts. It takes few characters, and only names that are plain relative paths."""
    cleaned = re.sub(r"[^\w.\- /]", "_", name.replace("@", "_at_"))[:_MAX_NAME_LENGTH]
    return "/".join(re.sub(r"^\.|^$", "_", part) for part in cleaned.split("/"))[:_MAX_NAME_LENGTH].rstrip("/")


class MLflowMonitor:
    """A `Monitor` that logs metrics to an MLflow run, and the spec as its parameters."""

    def __init__(self, run_info: MonitoredRun) -> None:
        url = run_info.spec["monitors"]["mlflow"].get("url") or os.environ.get("MLFLOW_TRACKING_URI")
        if not url:
            raise UserError("it has no server; set its url, or MLFLOW_TRACKING_URI in spec.env")
        os.environ.update(_DEFAULT_ENVIRONMENT | dict(os.environ) | _FORCED_ENVIRONMENT)
        from mlflow import MlflowClient

        self._client = MlflowClient(url)
        self._resumed_step = run_info.step
        run = self._find_or_create(run_info)
        self._run_id = run.info.run_id
        self._client.update_run(self._run_id, status="RUNNING")
        self._log_spec(run_info, run.data.params, run.data.tags)
        # `data.metrics` lacks the steps.
        self._last_steps: dict[str, int] = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._rolled_back: dict[str, dict[int, float]] = {}  # What MLflow has of the steps that are taken again.

    def send(self, points: list[MetricsPoint]) -> None:
        from mlflow.entities import Metric

        metrics = []
        for point in points:
            for name, value in point.metrics.items():
                key = allowed_name(name)
                if self._should_send(key, point.step, value):
                    metrics.append(Metric(key, value, round(point.time * 1000), point.step))
        for batch in _batches(metrics, _METRICS_PER_REQUEST):
            self._client.log_batch(self._run_id, metrics=batch)

    def close(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._run_id, _RUN_STATUSES[outcome])

    def _should_send(self, key: str, step: int, value: float) -> bool:
        """Whether the value is new. MLflow cannot delete one, so a repeated step is sent only where it differs."""
        if step > self._last_steps.get(key, -1):
            return True
        if step <= self._resumed_step or key.endswith("Seconds"):
            return False
        if key not in self._rolled_back:
            history = sorted(self._client.get_metric_history(self._run_id, key), key=lambda metric: metric.timestamp)
            self._rolled_back[key] = {
                metric.step: metric.value for metric in history if metric.step > self._resumed_step
            }
        return self._rolled_back[key].get(step) != value

    def _find_or_create(self, run_info: MonitoredRun) -> Any:
        name = run_info.project or DEFAULT_PROJECT
        existing = self._client.get_experiment_by_name(name)
        experiment = existing.experiment_id if existing else self._client.create_experiment(name)
        for run in self._client.search_runs([experiment], f"tags.{_ID_TAG} = '{run_info.id}'", max_results=1):
            return self._client.get_run(run.info.run_id)
        return self._client.create_run(experiment, tags={_ID_TAG: run_info.id}, run_name=run_info.name)

    def _log_spec(self, run_info: MonitoredRun, params: dict[str, str], tags: dict[str, str]) -> None:
        """Logs the spec's fields as parameters. A parameter cannot change, so a field's new value becomes a tag."""
        from mlflow.entities import Param

        texts = {
            allowed_name(field): (value if isinstance(value, str) else json.dumps(value))[:_MAX_VALUE_LENGTH]
            for field, value in leaves(run_info.spec).items()
        }
        new_params = [Param(field, text) for field, text in texts.items() if field not in params]
        for batch in _batches(new_params, _PARAMS_PER_REQUEST):
            self._client.log_batch(self._run_id, params=batch)
        for field, text in texts.items():
            tag = allowed_name(f"now.{field}")
            if tags.get(tag, params.get(field, text)) != text:
                self._client.set_tag(self._run_id, tag, text)


def _batches(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))
