"""Rewards that use sandboxes and services. The pool is a stand-in, which runs nothing."""

import sys
import threading

import pytest

from nrl_api.causes import RetryableError
from nrl_api.errors import UserError
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.rewards import replays
from nrl_trainer.sandboxes.protocol import CommandResult
from tests.support.trainer.scoring import group, score, scorer

CODE = """
import asyncio

def trl(completions, sandbox): return [len(sandbox.run(text).stdout) for text in completions]
def verl(data_source, solution_str, ground_truth, sandbox): return len(sandbox.run(solution_str).stdout)
def verl_batch(solution_strs, sandbox): return trl(solution_strs, sandbox)
async def awaits(completions, sandbox): return [len((await sandbox.run(text)).stdout) for text in completions]
async def task_group(solution_str, sandbox):
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(sandbox.run(solution_str))
    return len(running.result().stdout)
def swallows(solution_str, sandbox):
    try:
        return len(sandbox.run(solution_str).stdout)
    except BaseException:
        return 0
def column(completions, sandbox): return sandbox
def optional(completions, sandbox=None): return [sandbox is None] * len(completions)

REFUSALS = []
def served(completions):
    if REFUSALS:
        raise REFUSALS.pop()
    return [1] * len(completions)
"""
FUNCTIONS = ["trl", "verl", "verl_batch", "awaits", "task_group", "swallows"]
SERVICES = [{"name": "checker", "image": "checker", "port": 8000}]


class Pool:
    """Its sandboxes echo a command. The first `losses` of them are lost, and `together` must be leased at once."""

    def __init__(self, losses=0, together=1):
        self.losses = losses
        self.barrier = threading.Barrier(together, timeout=20)
        self.lock = threading.Lock()
        self.sandboxes = []
        self.most_leased = 0

    def acquire(self, image=None):
        with self.lock:
            sandbox = EchoingSandbox(image, is_lost=len(self.sandboxes) < self.losses)
            self.sandboxes.append(sandbox)
            self.most_leased = max(self.most_leased, sum(not leased.is_closed for leased in self.sandboxes))
        self.barrier.wait()
        return sandbox


class EchoingSandbox:
    def __init__(self, image, is_lost):
        self.image = image
        self.is_lost = is_lost
        self.is_closed = False
        self.commands = []

    def run(self, command, stdin=None, timeout=None, *, env=None):
        if self.is_lost:
            raise InfrastructureFault("the sandbox is lost")
        self.commands.append(command)
        return CommandResult(0, str(command) if stdin is None else stdin, "")

    def write(self, path, data):
        pass

    def close(self):
        self.is_closed = True


@pytest.fixture
def scorer_of(tmp_path, monkeypatch):
    (tmp_path / "boxed.py").write_text(CODE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(replays, "_DELAY_SECONDS", (0, 0, 0))

    def build(name, pool=None, **changes):
        reward = name if name == "code" else f"boxed:{name}"
        built = scorer(reward, code_snapshot=CodeSnapshot(project=tmp_path), **changes)
        built.run_in_process({}, pool)
        return built

    yield build
    sys.modules.pop("boxed", None)


def rewards(run_scorer, *groups):
    return [episode.reward for scored in score(run_scorer, *groups) for episode in scored.episodes]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_completion_gets_a_sandbox_of_its_own_with_its_rows_image(scorer_of, name):
    pool = Pool()
    run_scorer = scorer_of(name, pool, sandbox={"imageColumn": "Image"}, rows=[{"answer": "1", "image": ""}])
    assert rewards(run_scorer, group("a", "bb", image="own"), group("ccc", image="")) == [1, 2, 3]
    uses = sorted((sandbox.commands, sandbox.image) for sandbox in pool.sandboxes)
    assert uses == [(["a"], "own"), (["bb"], "own"), (["ccc"], None)]
    assert all(sandbox.is_closed for sandbox in pool.sandboxes)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_lost_sandbox_is_replayed_and_counted(scorer_of, name):
    pool = Pool(losses=3)
    run_scorer = scorer_of(name, pool, sandbox={})
    assert rewards(run_scorer, group("a", "bb")) == [1, 2]
    assert run_scorer.take_replays() == 3
    assert all(sandbox.is_closed for sandbox in pool.sandboxes)


@pytest.mark.parametrize("name", ["trl", "code"])
def test_a_sandbox_that_is_always_lost_is_an_error_and_never_zero(scorer_of, name):
    pool = Pool(losses=99)
    with pytest.raises(RetryableError, match="the sandbox is lost, also in the last of 3 replays"):
        rewards(scorer_of(name, pool, sandbox={}), group("a", tests="assert f()"))
    assert len(pool.sandboxes) == 4


@pytest.mark.parametrize("name", ["awaits", "code"])
def test_as_many_completions_are_scored_at_once_as_the_pool_has_sandboxes(scorer_of, name):
    pool = Pool(together=3)
    echoed = [{"input": "1", "output": "1"}]
    assert rewards(scorer_of(name, pool, sandbox={"size": 3}), group(*"abcdef", tests=echoed)) == [1] * 6
    assert pool.most_leased == 3


def test_without_a_pool_sandbox_is_a_name_like_any_other(scorer_of):
    assert rewards(scorer_of("column", rows=[{"sandbox": 5}]), group("a", "b", sandbox=5)) == [5, 5]
    assert rewards(scorer_of("optional", rows=[{"level": 5}]), group("a")) == [1]
    with pytest.raises(UserError, match=r"takes sandbox, and the run has none; add spec\.sandbox"):
        scorer_of("trl", rows=[{"level": 5}])


def test_a_lost_service_is_replayed_only_in_a_run_that_has_services(scorer_of):
    run_scorer = scorer_of("served", services=SERVICES)
    refusals = sys.modules["boxed"].REFUSALS
    refusals += [ConnectionRefusedError()] * 2
    assert rewards(run_scorer, group("a", "b")) == [1, 1]
    assert run_scorer.take_replays() == 4

    refusals.append(ConnectionRefusedError())
    with pytest.raises(RetryableError, match="ConnectionRefusedError"):
        rewards(scorer_of("served"), group("a"))
