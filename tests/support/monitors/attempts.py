"""Attempts that have only monitors."""

from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_trainer.monitors.group import MonitorGroup
from tests.support.common import spec

SECRET = {"name": "MY_SETTING", "value": "hunter2"}


def job_config(directory, monitors, uid=None, attempt=1, purpose="training", **changes):
    run_spec = spec(**{"monitors": monitors, "project": "sums", "env": [SECRET]} | changes)
    folders = {"run_directory": str(directory), "channel": "", "door": ""}
    return TrainingJobConfig(name="demo", uid=uid, attempt=attempt, spec=run_spec, purpose=purpose, **folders)


def row(step, shift=0):
    return {"step": step, "reward": step / 4 + shift, "reward/format": 1.0, "stepSeconds": 1.0 + shift}


def evaluation(step, shift=0):
    return {"step": step, "eval/test/pass@4": step / 8 + shift}


class Attempt:
    """Goes on after `after`, with an evaluation at every second step."""

    def __init__(self, config, after=0):
        self.warnings = []
        self._step = after
        self.monitors = MonitorGroup(config, self.warnings.append)
        evaluations = [evaluation(step) for step in range(0, after + 1, 2)] if after else []
        self.monitors.begin(after, [row(step) for step in range(1, after + 1)], evaluations)
        if not after:
            self.monitors.log(0, evaluation(0))

    def train(self, last, shift=0):
        for step in range(self._step + 1, last + 1):
            self.monitors.log(step, row(step, shift))
            if step % 2 == 0:
                self.monitors.log(step, evaluation(step, shift))
        self._step = last
        return self

    def close(self, outcome="Succeeded"):
        self.monitors.close(outcome)
        return [warning for warning in self.warnings if warning]


def rewards(last):
    return [(step, step / 4) for step in range(1, last + 1)]


def passes(last):
    return [(step, step / 8) for step in range(0, last + 1, 2)]
