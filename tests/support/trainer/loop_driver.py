"""The real loop, learner, rollout manager and checkpointer, with stand-ins for the processes that Ray would start."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer import loop
from nrl_trainer.actors.train_group import ModelPass, TrainGroup, UpdateResult
from nrl_trainer.backends.protocol import BackendConfig, PassAborted, SaveResult
from nrl_trainer.checkpointing.checkpointer import Checkpointer
from nrl_trainer.checkpointing.train_state import TrainState
from nrl_trainer.driver.learner import Learner
from nrl_trainer.driver.run import Run
from nrl_trainer.driver.watchdog import Interrupted
from nrl_trainer.metrics.writer import MetricsWriter
from nrl_trainer.rollout.manager import RolloutManager
from nrl_trainer.rollout.single_turn import SingleTurnSampler
from nrl_trainer.stored_rollouts.writer import RolloutWriter
from tests.support.trainer.checking import checked_inputs
from tests.support.trainer.workflow_bench import ScriptedRouter


class FakeWatchdog:
    stop_time = None

    def advance(self, activity=None):
        """Does nothing, since nothing here can stall."""

    def check(self):
        if self.stop_time is not None:
            self.interrupt()

    def interrupt(self):
        raise Interrupted

    @contextmanager
    def interruptible(self):
        yield


class FakeTrainGroup(TrainGroup):
    """Its one worker is the driver, whose `events` it adds to."""

    def compute_logprobs(self, samples, role, unit_size=1):
        return [sample.completion.rollout_logprobs for sample in samples]

    def train_step(self, samples, objective, lr, role="policy", unit_size=1):
        if self.observer.should_abort(seconds_left=10**6):
            raise PassAborted
        self.workers[0].happen("update" if lr else "measure")
        self.observer.on_wait()
        self.observer.on_pass_end(ModelPass(role, [[samples]], updated=lr is not None, seconds=0))
        return UpdateResult(loss=0.5, means={}, grad_norm=1)

    def reset_optimizer(self):
        self.workers[0].happen("reset optimizer")

    def begin_save(self, folder, contents, commit, copy):
        manifest = commit.args[-1]
        self.workers[0].manifests.append(manifest)
        if self.workers[0].commits_checkpoints:
            commit({})
        self.workers[0].happen(f"save {manifest.step}")

    def save_result(self, wait, deadline=None):
        return SaveResult(seconds=0)


class Driver:
    """A run whose `events` say what the workers were asked to do. `after` has what a test does at an event."""

    def __init__(self, folder, project, state=None, offloads=False, router=None, pool=None, **changes):
        self.events = []
        self.manifests = []
        self.after = {}
        self.commits_checkpoints = False  # If so, each is in the run directory, without any tensors.
        self.channel = SimpleNamespace(save_request=None, send=Mock())
        training = {"steps": 3, "batchSize": 2} | changes.pop("training", {})
        data = {"train": {"path": str(project / "sums.jsonl")}} | changes.pop("data", {})
        defaults = {"rewards": [{"name": "length"}], "algorithm": {"groupSize": 2}, "checkpoints": {"everySteps": 2}}
        inputs = checked_inputs(
            model={"name": str(project / "model")}, training=training, data=data, **defaults | changes
        )
        spec = inputs.spec
        state = state or TrainState()
        directory = RunDirectory(folder)
        directory.take_over(1)
        writer = MetricsWriter(directory, 1, [], [])
        train_group = FakeTrainGroup(BackendConfig("", "float32", False, spec.training), [self], [0])
        self.router = router or self._scripted_router(inputs.model.tokenizer)
        weight_sync = Mock(offloads=offloads, update_engines=self._sync)
        weight_sync.offload_engines = lambda engines: self.happen("offload engines")
        sampler = SingleTurnSampler(self.router, inputs.model.tokenizer, None, inputs.model.stop_tokens)
        rollouts = RolloutManager(
            spec.rollout, self.router, sampler, inputs.scorer, weight_sync=weight_sync, pool=pool, on_gpus=offloads
        )
        self.run = Run(
            inputs,
            directory,
            Mock(),
            writer,
            RolloutWriter(spec, directory, 1),
            FakeWatchdog(),
            state,
            rollouts=rollouts,
            learner=Learner(spec, inputs.algorithm_fns, train_group, inputs.longest_length_limit, inputs.total_steps),
            checkpointer=Checkpointer(
                spec.checkpoints, 1, directory, writer, train_group, Mock(), self.channel, state.step
            ),
        )

    def happen(self, event):
        self.events.append(event)
        self.after.pop(event, lambda: None)()

    def stop(self):
        self.run.watchdog.stop_time = 0

    def train(self):
        loop.train(self.run)
        return self.events

    def column(self, name):
        return [row[name] for row in self.run.metrics_writer.rows]

    def _scripted_router(self, tokenizer):
        router = ScriptedRouter(tokenizer, lambda prompt: "abc")
        router.engines = [Mock()]
        router.flush = lambda: self.happen("submit")
        return router

    def _sync(self, engines, version):
        self.router.version = version
        self.happen(f"sync {version}")
