"""Local runs whose steps take longer than `stallSeconds` and the grace period."""

import shutil
import signal
import time

import pytest

from e2e.cluster.shell import until
from nrl_api.storage.run_directory import RunDirectory
from tests.support.common import outcome, write_rows
from tests.support.plugin.launching import launch, start

pytestmark = pytest.mark.slow

STALL_SECONDS = 5
GRACE_SECONDS = 10
MICRO_BATCHES = 12  # Of a step on each rank: each sample goes alone.
LOSS = '''
import os, time
from pathlib import Path

import torch.distributed as dist

calls = "MICRO_BATCHES_SO_FAR"  # In the environment, since each pass brings a new copy of this module.

def loss(logprobs):
    """The n-th micro-batch of the last rank sleeps for the n-th of SLEEPS."""
    if dist.is_initialized() and dist.get_rank() == dist.get_world_size() - 1:
        number = int(os.environ.get(calls, 0))
        os.environ[calls] = str(number + 1)
        Path(os.environ["MARKS"], str(number)).touch()
        sleeps = os.environ["SLEEPS"].split()
        time.sleep(float(sleeps[number]) if number < len(sleeps) else 0)
    return -logprobs

def policy_loss(logprobs, advantages):
    return advantages * loss(logprobs)
'''
SETTINGS = (
    "training.steps=3",
    "training.maxTokensPerDevice=1",
    "checkpoints.everySteps=100",
    f"checkpoints.gracePeriodSeconds={GRACE_SECONDS}",
)
# Only where a stall is the subject, since on a busy machine an engine's first completions can take as long.
STALLS_SOON = f"deadlines.stallSeconds={STALL_SECONDS}"
GRPO = ("algorithm.loss=sleepy:policy_loss",)
TWO_UPDATES = (*GRPO, "algorithm.updates.miniBatches=2")
SFT = (
    "algorithm={name: sft, loss: 'sleepy:loss'}",
    "rollout=null",
    "rewards=null",
    "data={train: {path: ./shown.jsonl}, eval: [{name: test, path: ./shown.jsonl}]}",
    "training.batchSize=12",
)
WARNING = f"raise spec.checkpoints.gracePeriodSeconds from {GRACE_SECONDS}"


def on_ranks(count):
    return *GRPO, f"cluster.trainer.replicas={count}", f"training.batchSize={3 * count}"


@pytest.fixture(scope="module")
def folder(project, tmp_path_factory):
    folder = shutil.copytree(project, tmp_path_factory.mktemp("long") / "project")
    (folder / "sleepy.py").write_text(LOSS)
    write_rows(
        folder / "shown.jsonl",
        [{"prompt": f"{number}+{number}?", "completion": f"it is {2 * number}"} for number in range(40)],
    )
    return folder


class Attempts:
    """Launches of one run."""

    def __init__(self, folder, scratch, settings):
        self.directory = RunDirectory(scratch / "run")
        self._folder = folder
        self._marks = scratch / "marks"
        self._settings = (*SETTINGS, *settings)
        self._marks.mkdir(parents=True)

    def finish(self, sleeps=(), code=0):
        return launch(self._folder, self.directory.path, *self._with(sleeps), code=code)

    def stop_in(self, micro_batch, sleeps):
        process = start(self._folder, self.directory.path, *self._with(sleeps))
        mark = self._marks / str(micro_batch)
        try:
            until(f"micro-batch {micro_batch}", lambda: mark.exists() or process.poll() is not None, 600, every=0.05)
        finally:
            process.send_signal(signal.SIGINT)
        self.stop_time = time.time()
        out, err = process.communicate()
        assert "the same command resumes" in err, out + err

    @property
    def checkpoints(self):
        return [checkpoint.step for checkpoint in self.directory.checkpoints.complete()]

    @property
    def micro_batches(self):
        return len(list(self._marks.iterdir()))

    def _with(self, sleeps):
        listed = " ".join(map(str, sleeps))
        return *self._settings, f"env=[{{name: MARKS, value: '{self._marks}'}}, {{name: SLEEPS, value: '{listed} 0'}}]"


def require_the_bits_of_an_undisturbed_run(run, folder, scratch, settings):
    undisturbed = Attempts(folder, scratch / "undisturbed", settings)
    undisturbed.finish()
    assert outcome(run.directory) == outcome(undisturbed.directory)
    assert all(row["gradNorm"] > 0 for row in run.directory.metrics())


@pytest.fixture(scope="module", params=[1, 2])
def ranks(request):
    return request.param


@pytest.fixture(scope="module")
def stopped(folder, ranks, tmp_path_factory):
    """In the second of two steps that each take three times `stallSeconds`."""
    run = Attempts(folder, tmp_path_factory.mktemp("stopped"), (*on_ranks(ranks), STALLS_SOON))
    run.stop_in(MICRO_BATCHES + 1, sleeps=[3 * STALL_SECONDS / MICRO_BATCHES] * 2 * MICRO_BATCHES)
    return run


def test_a_long_step_that_makes_progress_is_no_stall(stopped, ranks):
    (row,) = stopped.directory.metrics()
    assert row["learnSeconds"] > 3 * STALL_SECONDS
    assert row["tokensPerSecondPerGpu"] == pytest.approx(row["tokens"] / row["stepSeconds"] / ranks)


def test_a_stop_within_a_long_step_saves_the_step_before_in_time(stopped):
    assert stopped.checkpoints == [1]
    save_time = (stopped.directory.checkpoints.folder(1) / "manifest.json").stat().st_mtime
    assert 0 < save_time - stopped.stop_time < GRACE_SECONDS
    assert WARNING not in stopped.directory.log(1).read_text()


def test_the_step_that_was_given_up_leaves_no_trace(stopped, folder, ranks, tmp_path):
    resumed = Attempts(folder, tmp_path, on_ranks(ranks))
    shutil.copytree(stopped.directory.path, resumed.directory.path)
    assert "Resuming from the checkpoint of step 1" in resumed.finish()
    require_the_bits_of_an_undisturbed_run(resumed, folder, tmp_path, on_ranks(ranks))


def test_a_stop_lets_a_short_step_finish(folder, tmp_path):
    run = Attempts(folder, tmp_path, (*GRPO, "checkpoints.gracePeriodSeconds=600"))
    run.stop_in(MICRO_BATCHES + 1, sleeps=[0] * MICRO_BATCHES + [0.4] * MICRO_BATCHES)
    assert run.checkpoints == [2]


def test_a_stop_after_one_of_two_updates_keeps_the_checkpoint_made_before_them(folder, tmp_path):
    run = Attempts(folder, tmp_path, TWO_UPDATES)
    half = MICRO_BATCHES // 2
    run.stop_in(MICRO_BATCHES + half, sleeps=[0.3] * MICRO_BATCHES + [0] * half + [2.5] * half)
    assert run.checkpoints == [1]
    assert MICRO_BATCHES + half < run.micro_batches < 2 * MICRO_BATCHES
    run.finish()
    require_the_bits_of_an_undisturbed_run(run, folder, tmp_path, TWO_UPDATES)


def test_without_such_a_checkpoint_the_step_is_finished(folder, tmp_path):
    """The first step is well within a quarter of the grace period, and the second step's last update is not."""
    run = Attempts(folder, tmp_path, (*TWO_UPDATES, "checkpoints.gracePeriodSeconds=60"))
    half = MICRO_BATCHES // 2
    run.stop_in(MICRO_BATCHES + half, sleeps=[0] * (MICRO_BATCHES + half) + [4] * half)
    assert run.checkpoints == [2]
    assert "Gave up" not in run.directory.log(1).read_text()


def test_a_rank_that_hangs_in_a_micro_batch_is_a_stall(folder, tmp_path, ranks):
    run = Attempts(folder, tmp_path, (*on_ranks(ranks), STALLS_SOON))
    assert f"No progress for {STALL_SECONDS} s while learning for step 1" in run.finish([0, 0, 3600], code=1)
    assert "in loss" in run.directory.stacks(1).read_text()


def test_a_long_evaluation_is_no_stall_and_a_stop_gives_it_up(folder, tmp_path):
    run = Attempts(folder, tmp_path, (*SFT, STALLS_SOON))
    run.stop_in(3 * STALL_SECONDS, sleeps=[1] * 40)
    assert run.micro_batches < 3 * STALL_SECONDS + GRACE_SECONDS / 2
    assert run.directory.evaluations() == []


def test_a_micro_batch_of_over_half_the_grace_period_is_warned_of(folder, tmp_path):
    run = Attempts(folder, tmp_path, (*GRPO, "training.maxTokensPerDevice=4096"))
    assert WARNING in run.finish([0, 0, 6])
