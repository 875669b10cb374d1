"""Weights & Biases: the run has our id there, and its summary says how far it has come."""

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

_SILENT = {"WANDB_ERROR_REPORTING": "false"}
_PRIVATE = {
    "console": "off",
    "save_code": False,
    "x_save_requirements": False,
    **dict.fromkeys(("disable_code", "disable_git", "disable_job_creation", "sagemaker_disable"), True),
    **dict.fromkeys(("x_disable_meta", "x_disable_stats", "x_disable_machine_info"), True),
}
# W&B's own step counts rows, and takes no second row for an evaluation. So charts get an axis of ours.
_STEP = "step"
_EVALUATED = "evaluatedStep"
_ATTEMPT = "attempt"
_PATIENCE_SECONDS = 30


class WandbMonitor:
    def __init__(self, subject: MonitoredRun, scratch: Path) -> None:
        wanted = subject.spec["monitors"]["wandb"]
        address = {"WANDB_BASE_URL": wanted["url"]} if "url" in wanted else {}
        os.environ.update(_SILENT | address | {"WANDB_CACHE_DIR": str(scratch), "WANDB_DATA_DIR": str(scratch)})
        os.chdir(scratch)  # It would send a config-defaults.yaml from the user's folder.
        import wandb

        site = wandb.setup(wandb.Settings(**_PRIVATE, silent=True, init_timeout=_PATIENCE_SECONDS)).settings
        self._server = None if site.mode in ("offline", "dryrun", "disabled") else site.base_url
        self._require_server()
        try:
            self._run = wandb.init(
                id=subject.id,
                name=subject.name,
                project=subject.project or DEFAULT_PROJECT,
                entity=wanted.get("entity"),
                config=subject.spec,
                resume="allow",
                dir=scratch if self._server else _offline_folder(subject),
            )
        except wandb.errors.UsageError as error:
            if "No API key" in str(error):  # Its own advice is to log in at a prompt.
                raise UserError("it has no key; put WANDB_API_KEY in spec.env") from None
            raise
        self._run.define_metric("*", step_metric=_STEP)
        for axis in (_STEP, _EVALUATED, _ATTEMPT):
            self._run.define_metric(axis, hidden=True)
        summary = dict(self._run.summary)
        valid_until = _valid_until(subject, summary.get(_ATTEMPT))
        self._attempt = subject.attempt
        self._last_step = min(summary.get(_STEP, -1), valid_until)
        self._last_evaluated = min(summary.get(_EVALUATED, -1), valid_until)

    def send(self, points: list[MetricsPoint]) -> None:
        """W&B cannot take a row back, so a step that is taken again gets another row, with its attempt."""
        self._require_server()
        for point in points:
            if point.step <= (self._last_evaluated if point.is_evaluation else self._last_step):
                continue
            if point.is_evaluation:
                self._last_evaluated = point.step
            # Each row has all three, so that the summary never mixes those of two attempts.
            position = {_STEP: point.step, _EVALUATED: self._last_evaluated, _ATTEMPT: self._attempt}
            self._run.log(point.metrics | position)

    def close(self, outcome: Outcome) -> None:
        self._run.finish(exit_code=int(outcome == "Failed"))

    def _require_server(self) -> None:
        """The client would queue rows in silence for days."""
        if not self._server:
            return
        try:
            urllib.request.urlopen(f"{self._server}/graphql", timeout=_PATIENCE_SECONDS).close()
        except urllib.error.HTTPError as error:
            if error.code in (502, 503, 504):
                raise UserError(f"{self._server} answers {error.code} {error.reason}") from None
        except OSError as error:
            reason = getattr(error, "reason", error)
            if not isinstance(reason, ssl.SSLError):  # The client has its own settings for certificates.
                raise UserError(f"cannot reach {self._server}: {reason}") from None


def _valid_until(subject: MonitoredRun, last_heard: int | None) -> float:
    """The step up to which W&B's rows, the last of them from the attempt `last_heard`, are still the model's."""
    if last_heard == subject.attempt or subject.spec.get("mode") == "evaluate":
        return math.inf
    record = RunDirectory(subject.directory).record()
    # Attempts in between may have gone further back, and sent nothing.
    unheard = [begun.step for begun in record.history if begun.attempt > last_heard] if record and last_heard else []
    return min([subject.step, *unheard])


def _offline_folder(subject: MonitoredRun) -> Path:
    """The whole history is written anew, so that there is one folder to sync."""
    directory = fs.to_path(subject.directory)
    if not fs.on_disk(directory):
        raise UserError("WANDB_MODE=offline needs a run directory on a file system; use storage.claimName")
    owned = OwnedFiles(directory)
    owned.remove_folder(directory / "wandb")
    owned.claim(directory / "wandb", [f"offline-run-*-{subject.id}/*"])
    return directory
