"""The monitor for Weights & Biases. The run has our id there, and its summary says how far it has come."""

import math
import os
import ssl
import urllib.error
import urllib.request
from pathlib import Path

from nrl_api.errors import UserError
from nrl_api.status import Outcome
from nrl_api.storage import fs
from nrl_api.storage.ownership import OwnedFiles
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer.monitors.protocol import DEFAULT_PROJECT, MetricsPoint, MonitoredRun

_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false"}
_PRIVACY_SETTINGS = {
    "console": "off",
    "save_code": False,
    "x_save_requirements": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "sagemaker_disable": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
}
# W&B's own step counts rows, and takes no second row for an evaluation. So charts get an axis of ours.
_STEP = "step"
_EVALUATED = "evaluatedStep"
_ATTEMPT = "attempt"
_TIMEOUT_SECONDS = 30


class WandbMonitor:
    """A `Monitor` that logs a row to a W&B run for each step and each evaluation."""

    def __init__(self, run_info: MonitoredRun, scratch: Path) -> None:
        settings = run_info.spec["monitors"]["wandb"]
        base_url = {"WANDB_BASE_URL": settings["url"]} if "url" in settings else {}
        os.environ.update(_NO_TELEMETRY | base_url | {"WANDB_CACHE_DIR": str(scratch), "WANDB_DATA_DIR": str(scratch)})
        os.chdir(scratch)  # It would send a config-defaults.yaml from the user's folder.
        import wandb

        resolved = wandb.setup(wandb.Settings(**_PRIVACY_SETTINGS, silent=True, init_timeout=_TIMEOUT_SECONDS)).settings
        self._server = None if resolved.mode in ("offline", "dryrun", "disabled") else resolved.base_url
        self._require_server()
        try:
            self._run = wandb.init(
                id=run_info.id,
                name=settings.get("name", run_info.name),
                tags=settings.get("tags"),
                project=run_info.project or DEFAULT_PROJECT,
                entity=settings.get("entity"),
                config=run_info.spec,
                resume="allow",
                dir=scratch if self._server else _offline_folder(run_info),
            )
        except wandb.errors.UsageError as error:
            if "No API key" in str(error):  # Its own advice is to log in at a prompt.
                raise UserError("it has no key; put WANDB_API_KEY in spec.env") from None
            raise
        self._run.define_metric("*", step_metric=_STEP)
        for axis in (_STEP, _EVALUATED, _ATTEMPT):
            self._run.define_metric(axis, hidden=True)
        summary = dict(self._run.summary)
        valid_until = _valid_until(run_info, summary.get(_ATTEMPT))
        self._attempt = run_info.attempt
        self._last_step = min(summary.get(_STEP, -1), valid_until)
        self._last_evaluated = min(summary.get(_EVALUATED, -1), valid_until)

    def send(self, points: list[MetricsPoint]) -> None:
        """Logs the new points. W&B cannot delete a row, so a repeated step gets another, with its attempt."""
        self._require_server()
        for point in points:
            if point.step <= (self._last_evaluated if point.is_evaluation else self._last_step):
                continue
            if point.is_evaluation:
                self._last_evaluated = point.step
            else:
                self._last_step = point.step
            # Each row has all three, so that the summary never mixes those of two attempts.
            position = {_STEP: point.step, _EVALUATED: self._last_evaluated, _ATTEMPT: self._attempt}
            self._run.log(point.metrics | position)
            if point.step < self._last_step:  # A background evaluation. The next attempt goes on from the summary.
                self._run.summary[_STEP] = self._last_step

    def close(self, outcome: Outcome) -> None:
        self._run.finish(exit_code=int(outcome == "Failed"))

    def _require_server(self) -> None:
        """Raises if the server is down. W&B's client would queue rows in silence for days."""
        if not self._server:
            return
        try:
            urllib.request.urlopen(f"{self._server}/graphql", timeout=_TIMEOUT_SECONDS).close()
        except urllib.error.HTTPError as error:
            if error.code in (502, 503, 504):
                raise UserError(f"{self._server} answers {error.code} {error.reason}") from None
        except OSError as error:
            reason = getattr(error, "reason", error)
            if not isinstance(reason, ssl.SSLError):  # The client has its own settings for certificates.
                raise UserError(f"cannot reach {self._server}: {reason}") from None


def _valid_until(run_info: MonitoredRun, last_logged_attempt: int | None) -> float:
    """Returns the step up to which the rows that W&B has are still those of the current model."""
    if last_logged_attempt == run_info.attempt or run_info.spec.get("mode") == "evaluate":
        return math.inf
    record = RunDirectory(run_info.directory).record()
    if not (record and last_logged_attempt):
        return run_info.step
    # Attempts in between may have gone further back, and sent nothing.
    unlogged_starts = [start.step for start in record.history if start.attempt > last_logged_attempt]
    return min([run_info.step, *unlogged_starts])


def _offline_folder(run_info: MonitoredRun) -> Path:
    """Returns the folder to log into, without earlier attempts' logs, so that there is one folder to sync."""
    directory = fs.to_path(run_info.directory)
    if not fs.on_disk(directory):
        raise UserError("WANDB_MODE=offline needs a run directory on a file system; use storage.claimName")
    owned = OwnedFiles(directory)
    owned.remove_folder(directory / "wandb")
    owned.claim(directory / "wandb", [f"offline-run-*-{run_info.id}/*"])
    return directory
