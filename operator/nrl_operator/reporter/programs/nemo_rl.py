"""NeMo-RL as an entrypoint: the overrides that it gets, and what its output and its folders say."""

import math
import re
from pathlib import Path

from nrl_api.causes import Cause
from nrl_api.errors import UserError
from nrl_api.protocol.events import AttemptEnded
from nrl_api.redaction.ansi import strip_ansi
from nrl_api.spec.entrypoint import NEMO_CHECKPOINTS, overrides
from nrl_api.spec.root import Spec
from nrl_api.storage import fs
from nrl_operator.reporter.programs.reports import ProgressReport

_BANNER = re.compile(r"={25} (Epoch|Step) (\d{1,9})/(\d{1,9}) ={25}")
_METRIC_LINE = re.compile(r"\s*[•-] ([\w /()]{1,40}): (-?[\d.]+)s?(?: \(per-MB-mean: .*\))?\s*")
# The single controller runs in an actor, whose lines Ray passes on with a prefix. It prints no banner and no results.
_CONTROLLER_PREFIX = re.compile(r"\A\(SingleControllerActor pid=\d+(, ip=[^)]+)?\) ?")
_CONTROLLER_STEP = re.compile(r"train step \d{1,9}/(\d{1,9}) .*")
_CONTROLLER_METRIC = re.compile(r"'(loss|reward)': (-?\d{1,30}\.\d+(?:e-\d+)?)[,}]")
_METRIC_NAMES = {
    **dict.fromkeys(("Loss", "loss"), "loss"),
    **dict.fromkeys(("Avg Reward", "Avg Total Reward"), "reward"),
    "Mean Generation Length": "replyTokens",
    "Total step time": "stepSeconds",
    "E2E (Tokens/sec/gpu)": "tokensPerSecondPerGpu",
}


def command(spec: Spec, run_directory: str) -> list[str]:
    """Returns the entrypoint with our Hydra overrides, except those that the user has set."""
    assert spec.entrypoint
    defaults = {
        "cluster.num_nodes": spec.cluster.trainer.replicas,
        "cluster.gpus_per_node": spec.cluster.trainer.gpus,
        "checkpointing.enabled": "true",
        NEMO_CHECKPOINTS: _quote_for_hydra(f"{run_directory}/checkpoints"),
        "logger.log_dir": _quote_for_hydra(f"{run_directory}/logs/nemo-rl"),
    }
    user_overrides = overrides(spec.entrypoint)
    return [*spec.entrypoint, *(f"{key}={value}" for key, value in defaults.items() if key not in user_overrides)]


def checkpoint_folder(arguments: list[str]) -> Path:
    folder = Path(overrides(arguments)[NEMO_CHECKPOINTS])
    if not folder.is_absolute():
        raise UserError(f"spec.entrypoint: give {NEMO_CHECKPOINTS} an absolute path, or leave it out")
    return folder


def checkpoints(arguments: list[str]) -> dict[int, str]:
    """Returns the paths of the complete checkpoints, by step. Only a complete one has exactly this name."""
    folder = checkpoint_folder(arguments)
    names = fs.names(folder)
    return {int(match[1]): str(folder / name) for name in names if (match := re.fullmatch(r"step_(\d{1,9})", name))}


class OutputParser:
    """Makes reports of NeMo-RL's output.

    Its banners count within an epoch, so we count finished steps from the checkpoint that it resumes.
    """

    def __init__(self, arguments: list[str], first_step: int) -> None:
        limits = [value for key, value in overrides(arguments).items() if key.endswith(".max_num_steps")]
        self._limit = min([int(value) for value in limits if value.isdecimal()] + [10**9])
        self._first_step = first_step
        self._step = first_step
        self._epochs = 1
        self._total = 0
        self._metrics: dict[str, float] = {}
        self._has_results = False  # Whether a step has been counted since the last banner.
        self._timed_out = False
        self._crashed = False

    def read(self, line: str) -> ProgressReport | None:
        """Returns a report if the line completes one. A step may be reported again, with more metrics."""
        line = _CONTROLLER_PREFIX.sub("", strip_ansi(line)).rstrip()
        self._timed_out |= line.startswith(("Timeout has been reached", "Timeout reached"))
        self._crashed |= line.startswith("❌ Error in async loop")
        if banner := _BANNER.fullmatch(line):
            self._metrics = {}
            self._has_results = False
            if banner[1] == "Epoch":
                self._epochs = int(banner[3])
            else:
                self._total = min(self._epochs * int(banner[3]), self._limit)
        elif line == "📊 Training Results:":
            self._step += 1
            self._metrics = {}
            self._has_results = True
        elif (metric := _METRIC_LINE.fullmatch(line)) and metric[1] in _METRIC_NAMES:
            return self._add_metric(_METRIC_NAMES[metric[1]], _number(metric[2]))
        elif line.startswith("📊 Efficiency Summary") and self._has_results and "stepSeconds" not in self._metrics:
            return self._report()  # Asynchronous PPO prints no step time.
        elif line.startswith("step_metrics={") and self._has_results:
            self._metrics |= {name: float(value) for name, value in _CONTROLLER_METRIC.findall(line)}
        elif (position := _CONTROLLER_STEP.fullmatch(line)) and self._has_results:
            self._total = min(int(position[1]), self._limit)
            return self._report()
        return None

    def _add_metric(self, name: str, value: float) -> ProgressReport | None:
        if name == "stepSeconds" and name in self._metrics:  # A new step, of an entry point that prints no banner.
            self._metrics = {}
            self._has_results = False
        if name == "stepSeconds" and not self._has_results:
            self._step += 1
            self._has_results = True
        if math.isfinite(value):
            self._metrics.setdefault(name, value)
        return self._report() if "stepSeconds" in self._metrics else None

    def _report(self) -> ProgressReport:
        total = max(self._total, self._step) if self._total else None
        return ProgressReport.model_validate({"step": self._step, "totalSteps": total, "metrics": dict(self._metrics)})

    def true_result(self, ended: AttemptEnded, newest_checkpoint: int) -> AttemptEnded:
        """Corrects a success, since NeMo-RL also exits with 0 after its loop has crashed or its time is up."""
        if ended.outcome != "Succeeded":
            return ended
        if self._crashed:
            return AttemptEnded(outcome="Failed", cause=Cause.EXCEPTION, message="NeMo-RL's asynchronous loop crashed")
        has_finished = self._total > 0 and self._step >= self._total
        if not self._timed_out or has_finished:
            return ended
        message = f"NeMo-RL reached checkpoint_must_save_by after step {self._step}"
        if newest_checkpoint <= self._first_step:
            return AttemptEnded(outcome="Failed", cause=Cause.EXCEPTION, message=f"{message}, and saved nothing new")
        return AttemptEnded(outcome="Stopped", cause=Cause.YIELDED, message=message)


def _quote_for_hydra(path: str) -> str:
    return path if re.fullmatch(r"[-\w./]+", path, re.ASCII) else f'"{path}"'


def _number(text: str) -> float:
    return float(text) if re.fullmatch(r"-?\d{1,30}(\.\d+)?", text) else math.nan
