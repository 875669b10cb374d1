"""NeMo-RL as an entrypoint: the overrides that it gets, and what its output and its folders say."""

import math
import re
from pathlib import Path

from nrl_api import places
from nrl_api.causes import Cause
from nrl_api.colour import colourless
from nrl_api.entrypoint import NEMO_CHECKPOINTS, overrides
from nrl_api.errors import UserError
from nrl_api.events import Ended
from nrl_api.spec import Spec
from nrl_operator.programs.reports import Report

_BANNER = re.compile(r"={25} (Epoch|Step) (\d{1,9})/(\d{1,9}) ={25}")
_FIGURE = re.compile(r"\s*[•-] ([\w /()]{1,40}): (-?[\d.]+)s?\s*")
_METRICS = {
    **dict.fromkeys(("Loss", "loss"), "loss"),
    **dict.fromkeys(("Avg Reward", "Avg Total Reward"), "reward"),
    "Mean Generation Length": "replyTokens",
    "Total step time": "stepSeconds",
    "E2E (Tokens/sec/gpu)": "tokensPerSecondPerGpu",
}


def command(spec: Spec, run_directory: str) -> list[str]:
    """What the user has set stays."""
    assert spec.entrypoint
    ours = {
        "cluster.num_nodes": spec.cluster.trainer.replicas,
        "cluster.gpus_per_node": spec.cluster.trainer.gpus,
        "checkpointing.enabled": "true",
        NEMO_CHECKPOINTS: _for_hydra(f"{run_directory}/checkpoints"),
        "logger.log_dir": _for_hydra(f"{run_directory}/logs/nemo-rl"),
    }
    given = overrides(spec.entrypoint)
    return [*spec.entrypoint, *(f"{key}={value}" for key, value in ours.items() if key not in given)]


def checkpoints(arguments: list[str]) -> dict[int, str]:
    """One is whole only under exactly this name."""
    folder = Path(overrides(arguments)[NEMO_CHECKPOINTS])
    if not folder.is_absolute():
        raise UserError(f"spec.entrypoint: give {NEMO_CHECKPOINTS} an absolute path, or leave it out")
    names = places.names(folder)
    return {int(found[1]): str(folder / name) for name in names if (found := re.fullmatch(r"step_(\d{1,9})", name))}


class Output:
    """Its banners count within an epoch, so we count finished steps from the checkpoint that it resumes."""

    def __init__(self, arguments: list[str], first_step: int) -> None:
        limits = [value for key, value in overrides(arguments).items() if key.endswith(".max_num_steps")]
        self._limit = min([int(value) for value in limits if value.isdecimal()] + [10**9])
        self._first_step = self._step = first_step
        self._epochs, self._total = 1, 0
        self._metrics: dict[str, float] | None = None  # Once the step's results have begun.
        self._timed_out = self._crashed = False

    def read(self, line: str) -> Report | None:
        line = colourless(line).rstrip()
        self._timed_out |= line.startswith("Timeout has been reached")
        self._crashed |= line.startswith("❌ Error in async loop")
        if banner := _BANNER.fullmatch(line):
            self._metrics = None
            if banner[1] == "Epoch":
                self._epochs = int(banner[3])
            else:
                self._total = min(self._epochs * int(banner[3]), self._limit)
        elif line == "📊 Training Results:":
            self._step, self._metrics = self._step + 1, {}
        elif self._metrics is not None and (figure := _FIGURE.fullmatch(line)) and figure[1] in _METRICS:
            if math.isfinite(value := _number(figure[2])):
                self._metrics.setdefault(_METRICS[figure[1]], value)
            if "stepSeconds" in self._metrics:
                total = max(self._total, self._step)
                return Report.model_validate({"step": self._step, "totalSteps": total, "metrics": dict(self._metrics)})
        return None

    def verdict(self, ended: Ended, newest_checkpoint: int) -> Ended:
        """It exits with 0 in both of these cases."""
        if ended.outcome != "Succeeded":
            return ended
        if self._crashed:
            return Ended(outcome="Failed", cause=Cause.EXCEPTION, message="NeMo-RL's asynchronous loop crashed")
        if not self._timed_out or self._step >= self._total > 0:
            return ended
        message = f"NeMo-RL reached checkpoint_must_save_by after step {self._step}"
        if newest_checkpoint <= self._first_step:
            return Ended(outcome="Failed", cause=Cause.EXCEPTION, message=f"{message}, and saved nothing new")
        return Ended(outcome="Stopped", cause=Cause.YIELDED, message=message)


def _for_hydra(path: str) -> str:
    return path if re.fullmatch(r"[-\w./]+", path, re.ASCII) else f'"{path}"'


def _number(text: str) -> float:
    return float(text) if re.fullmatch(r"-?\d{1,30}(\.\d+)?", text) else math.nan
