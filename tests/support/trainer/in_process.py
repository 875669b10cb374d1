"""Whole attempts in the test's own process, which take a second where those on Ray take a minute.

The preflight, the loop, one FSDP2 rank, the transformers engine, the weight sync and the checkpoints are the real ones.
Ray is a stand-in: an actor is a plain object, whose calls run at once.
"""

import os
import tempfile
import threading
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from nrl_api.protocol.channel import Channel
from nrl_api.protocol.job_config import TrainingJobConfig
from nrl_api.schema import yaml_text
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage.run_directory import RunDirectory
from nrl_operator.manifests.merge import merge
from nrl_trainer import attempt
from nrl_trainer.actors import placement
from nrl_trainer.actors.worker import Worker
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.driver.watchdog import Interrupted
from nrl_trainer.metrics.reporter import Reporter
from nrl_trainer.preflight.checks import check_run
from tests.support.common import EXAMPLES


@dataclass(eq=False)
class _Result:
    value: object


class _Actor:
    def __init__(self, instance):
        self._instance = instance
        self._lock = threading.Lock()  # An episode worker's thread calls the engine too.

    def __getattr__(self, name):
        method = getattr(self._instance, name)

        def call(*arguments, **keywords):
            values = [argument.value if isinstance(argument, _Result) else argument for argument in arguments]
            with self._lock:
                return _Result(method(*values, **keywords))

        return SimpleNamespace(remote=call)


class _Watchdog:
    """Stops the attempt once `should_stop` says so of the run directory."""

    stop_time = None
    stall = None

    def __init__(self, directory, should_stop):
        self._directory = directory
        self._should_stop = should_stop

    def advance(self, activity=None):
        """Does nothing, since nothing here can stall."""

    def check(self):
        if self._should_stop and self._should_stop(self._directory):
            raise Interrupted

    def interruptible(self):
        return nullcontext()

    def monitoring(self, pods, explain):
        return nullcontext()

    def post_mortem(self, error):
        raise error


def _placed(actor_class, *_, **__):
    return placement.PlacedActor(_Actor(actor_class()), "node", [], 1, None)


@contextmanager
def _without_ray():
    threads = torch.get_num_threads()
    stand_ins = {
        "ray.wait": lambda refs, **_: (list(refs), []),
        "ray.get": lambda refs: [ref.value for ref in refs] if isinstance(refs, list) else refs.value,
        "ray.kill": lambda actor: None,
        "ray.util.get_node_ip_address": lambda: "127.0.0.1",
        "nrl_trainer.devices.keep_freed_memory": lambda: None,
    }
    placing = {
        "connected": lambda _, actor_variables: mock.patch.dict(os.environ, actor_variables),
        "fill_pods": lambda *arguments, **_: [_placed(*arguments)],
        "colocate": lambda *arguments, **_: [_placed(*arguments)],
        "slots": lambda *_, **__: [placement.Slot("node", "127.0.0.1", 0, 0, 1)],
        "start_in_slot": _placed,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(mock.patch.multiple(placement, **placing))
        stack.enter_context(mock.patch.object(Worker, "prepare", autospec=True))
        for target, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(target, stand_in))
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            if dist.is_initialized():
                dist.destroy_process_group()


def train(document, output, project, *, stop_after=None, stop_when=None):
    """Makes the next attempt at the run whose spec is `document`, and returns its run directory.

    It is stopped after the step `stop_after`, or once the function `stop_when` is true of the run directory.
    """
    should_stop = (lambda directory: len(directory.metrics()) >= stop_after) if stop_after else stop_when
    directory = RunDirectory(output)
    output.mkdir(exist_ok=True)
    spec = TrainingSpec.model_validate(document)
    record = directory.record()
    number = len(record.history) + 1 if record else 1
    code_snapshot = CodeSnapshot()
    with tempfile.TemporaryDirectory() as pod, chdir(project), _without_ray():
        job_config = TrainingJobConfig(
            name="demo", attempt=number, spec=spec, run_directory=str(output), channel=pod, door=pod, local=True
        )
        channel = Channel(Path(pod), number)
        inputs = check_run(spec, directory, code_snapshot, lambda _: None, name="demo", uid=None, download_weights=True)
        reporter = Reporter(job_config, channel, inputs.total_steps)
        watchdog = _Watchdog(directory, should_stop)
        result = attempt.run_attempt(job_config, channel, watchdog, reporter, inputs, code_snapshot)
        reporter.end(result.outcome)
    assert result.outcome == ("Stopped" if should_stop else "Succeeded"), result.message
    return directory


def example(name, **changes):
    """Returns an example's spec with the changes, for one CPU and the transformers engine."""
    (parsed,) = yaml_text.parse(EXAMPLES[name].read_text(), name)
    document = parsed.value["spec"]
    local = {"model": {"dtype": "float32"}, "cluster": None, "monitors": None, "env": None, "storage": None}
    if "rollout" in document:
        local["rollout"] = {"engine": "transformers", "engineArgs": None, "tensorParallel": None}
    return merge(merge(document, local), changes)


def column(directory, name):
    return [row[name] for row in directory.metrics()]


def bits(directory):
    """What a resumed run must have in common with an uninterrupted one."""
    rows = [{name: value for name, value in row.items() if "Second" not in name} for row in directory.metrics()]
    return rows, (directory.model / "model.safetensors").read_bytes()
