"""How workflows are loaded, run side by side, timed out and retried. The engines are a scripted stand-in."""

import asyncio
import random
import sys
import threading
import time
from collections import Counter
from contextlib import closing

import pytest

from e2e.cluster.shell import until
from nrl_api.causes import RetryableError
from nrl_api.errors import UserError
from nrl_api.spec.workflow import Workflow
from nrl_trainer.rollout.workflows.function import load_user_workflow
from tests.support.trainer.workflow_bench import END, ON_GPUS, WorkflowBench, wait_for_groups


def sizes(groups):
    return [len(group.episodes) for group in groups]


@pytest.mark.parametrize(
    ("source", "args", "words"),
    [
        ("def solve(): ...", None, "must take the episode first"),
        ("def solve(e): yield", None, "is a generator"),
        ("def solve(e, answer, /): ...", None, "remove the /"),
        ("def solve(e, level=1): ...", {"levle": 2}, "spec.workflow.args.levle: .* did you mean level"),
        ("def solve(e, **row): ...", {"answer": 2}, "spec.workflow.args.answer: the data has a column"),
        ("async def solve(e, prompt, anser): ...", None, "takes anser, .* did you mean answer"),
    ],
)
def test_a_function_that_does_not_fit_is_refused(tmp_path, monkeypatch, source, args, words):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / f"{tmp_path.name}.py").write_text(source)
    with pytest.raises(UserError, match=words):
        load_user_workflow(Workflow(name=f"{tmp_path.name}:solve", args=args), tmp_path, tmp_path).require_fit(
            ["answer"]
        )


def test_it_gets_its_own_copy_of_the_row():
    def solve(episode, row, notes, prompt, level):
        notes.append(episode.chat())
        assert (prompt, notes) == (f"question {row}", ["fine"])
        return {"row": row, "level": level}

    groups = WorkflowBench(solve, args={"level": 0.5}).groups(rows=2, size=2)
    assert [group.rewards for group in groups] == [[0.5, 0.5], [1.5, 1.5]]
    assert groups[1].episodes[0].parts == {"row": 1, "level": 0.5}


def test_the_score_in_its_dict_is_the_reward_and_the_other_numbers_are_curves():
    episode = WorkflowBench(lambda episode: {"score": False, "turns": 2, "last": episode.chat()}).episode()
    assert episode.reward == 0
    assert episode.parts == {"score": 0, "turns": 2}


@pytest.mark.parametrize(
    ("solve", "kind", "words"),
    [
        (lambda episode: episode.chat(), UserError, "must return None, a number or a dict of numbers, but gave 'fine'"),
        (lambda episode: {"a b": len(episode.chat())}, UserError, "names a reward 'a b'"),
        (lambda episode: episode.chat() and float("nan"), RetryableError, "it returned nan"),
        (lambda episode: {"score": episode.chat()}, UserError, "but gave 'fine'"),
        (lambda episode: 1, UserError, "got no completion from the model"),
        (lambda episode: episode.chat(tools=[lambda x: x]), UserError, "the tool <lambda> cannot be described"),
        (lambda episode: episode.chat(["hi"]), UserError, "a list of messages"),
        (lambda episode: episode.chat("\ud800"), UserError, "cannot make tokens of the messages"),
        (lambda episode: episode.chat(stop=""), UserError, "stop must be"),
        (lambda episode: episode.chat(max_tokens=0), UserError, "max_tokens must be"),
        (lambda episode: sys.exit(1), RetryableError, r"it raised SystemExit\(1\)"),
    ],
)
def test_a_workflow_that_is_wrong_fails_the_run(solve, kind, words):
    with pytest.raises(kind, match=f"the workflow tasks:solve failed on 1 of 1 episodes: .*{words}"):
        WorkflowBench(solve).episode()


def test_on_cpus_neither_timing_nor_a_retry_changes_what_is_batched():
    def run(seed):
        jitter = random.Random(seed)
        flaky = {seed}

        def solve(episode, row):
            for _ in range(episode.random.randint(1, 3)):
                time.sleep(jitter.random() / 100)
                episode.chat(str(episode.random.random()))
                if row in flaky:
                    flaky.discard(row)
                    raise ConnectionError
            return episode.random.random()

        bench = WorkflowBench(solve, concurrency=5)
        return bench.groups(rows=3, size=3, temperature=0.5), bench.engines.batches

    groups, batches = run(0)
    assert run(1) == run(5) == (groups, batches)
    requests = [request for batch in batches for group in batch for request in group]
    assert len({request.seed for request in requests}) == len(requests)
    assert {request.temperature for request in requests} == {0.5}
    assert len({reward for group in groups for reward in group.rewards}) == 9
    assert max(sum(map(len, batch)) for batch in batches) == 5


def test_on_gpus_no_episode_waits_for_another():
    finished = threading.Event()

    def solve(episode, row):
        assert row != 1 or finished.wait(30)
        episode.chat()
        episode.chat("more")
        finished.set()

    bench = WorkflowBench(solve, changes=ON_GPUS, retries=0)
    bench.engines.is_slow = lambda prompt: "question 0" in prompt and not finished.is_set()
    assert sizes(bench.groups(rows=3)) == [1, 1, 1]


def test_a_later_request_takes_all_its_turns_while_the_trainer_learns():
    def solve(episode, row):
        for _ in range(1 + 50 * row):
            episode.chat([{"role": "user", "content": "hi"}])

    bench = WorkflowBench(solve, changes={"rollout": {"maxStaleness": 1}}, maxTurns=60)
    with closing(bench.sampler) as sampler:
        first = bench.request()
        second = bench.request(rows=2, seed=(0, 2))
        sampler.submit(first)
        sampler.submit(second)
        assert sizes(wait_for_groups(sampler, first)) == [1]
        until("the turns that nobody polls for", lambda: len(bench.engines.requests) == 1 + 1 + 51, 10, every=0.01)
        assert [len(group.episodes[0].samples) for group in wait_for_groups(sampler, second)] == [1, 51]


@pytest.mark.parametrize("changes", [None, ON_GPUS], ids=["lockstep", "free"])
def test_an_error_is_retried_and_then_left_out_and_logged(changes, caplog):
    tries = Counter()

    def solve(episode, row):
        tries[row] += 1
        episode.chat()
        return 1 / (row == 2 or (row, tries[row]) == (1, 2))

    bench = WorkflowBench(solve, changes=changes, retries=2)
    assert sizes(bench.groups(rows=3)) == [0, 1, 1]
    assert (tries, len(bench.engines.requests)) == ({0: 3, 1: 2, 2: 1}, 3)
    assert "An episode of row 0 is left out" in caplog.text
    assert "return 1 / (row" in caplog.text
    assert "needed a retry for 1 of 3 episodes" in caplog.text


def test_past_half_of_a_request_the_run_fails_with_the_error():
    def solve(episode, row):
        return len(episode.chat()) / (row == 0)

    assert sizes(WorkflowBench(solve).groups(rows=2, size=2)) == [2, 0]
    with pytest.raises(RetryableError, match="failed on 2 of 3 episodes: ZeroDivisionError") as failure:
        WorkflowBench(solve).groups(rows=3)
    assert "return len(episode.chat()) / (row == 0)" in str(failure.value.__cause__)


@pytest.mark.parametrize(("changes", "is_async"), [(None, False), (ON_GPUS, True)])
def test_a_hung_episode_times_out_alone_and_is_stopped(changes, is_async, caplog):
    ended = []

    def plain(episode, row):
        episode.chat()
        try:
            while not row:
                time.sleep(0.01)  # for ever
        finally:
            ended.append(row)
        episode.chat("more")

    async def awaited(episode, row):
        await episode.chat()
        try:
            await asyncio.sleep(0 if row else 3600)  # for ever
        finally:
            ended.append(row)
        await episode.chat("more")

    calls = []
    bench = WorkflowBench(awaited if is_async else plain, changes=changes, timeoutSeconds=1)
    assert sizes(bench.groups(calls.append, rows=2)) == [0, 1]
    assert "spec.workflow.timeoutSeconds" in caplog.text
    assert "# for ever" in caplog.text
    assert calls.count(True) >= 2
    until("both tries to end", lambda: sorted(ended) == [0, 0, 1], 10, every=0.01)


def test_waiting_for_the_model_is_not_timed_and_shows_as_no_progress():
    calls = []
    bench = WorkflowBench(lambda episode: len(episode.chat()), changes=ON_GPUS, timeoutSeconds=1, retries=0)
    bench.engines.is_slow = lambda _: len(calls) < 12
    assert sizes(bench.groups(calls.append)) == [1]
    assert calls[8:12] == [False] * 4


def test_a_completion_that_nobody_waits_for_is_fetched_and_not_learned():
    given_up = threading.Event()

    async def solve(episode):
        await episode.chat()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(episode.chat("slowly"), 0.1)
        given_up.set()

    bench = WorkflowBench(solve, changes=ON_GPUS)
    bench.engines.is_slow = lambda prompt: "slowly" in prompt and not given_up.is_set()
    assert list(map(bench.marked, bench.episode().samples)) == [f"[fine{END}]"]
    assert bench.engines.owed == {}


def test_a_stop_does_not_wait_for_a_function_that_cannot_be_interrupted():
    never = threading.Event()
    threads = []

    def solve(episode):
        threads.append(threading.current_thread())
        never.wait()

    def stop(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        WorkflowBench(solve).groups(stop)
    assert [(thread.is_alive(), thread.daemon) for thread in threads] == [(True, True)]
    never.set()
