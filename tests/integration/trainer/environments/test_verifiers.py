"""Episodes against the real verifiers. The engine is a scripted stand-in."""

import json
import subprocess
from unittest import mock

import pytest

from nrl_api.causes import RetryableError
from nrl_api.spec.sandbox import SandboxPoolSpec
from nrl_trainer.rollout.environments import venvs
from nrl_trainer.sandboxes.bubblewrap import BubblewrapPool
from tests.support.common import CHECKOUT
from tests.support.trainer.environment_bench import PROJECT, contents, environment_spec, serving
from tests.support.trainer.workflow_bench import END, call

pytestmark = pytest.mark.slow
QUIZ = {"kind": "verifiers", "name": "quiz"}
TWO_TURNS = [f"hello, 5{END}", f"It is 4.{END}"]


@pytest.fixture(scope="module")
def quiz():
    with serving(QUIZ, data={"systemPrompt": "Be brief."}) as bench:
        yield bench


def test_two_turns_are_one_sample_with_the_environments_reward(quiz):
    episode = quiz.episode(TWO_TURNS)
    assert episode.reward == 2
    assert episode.parts == {"score": 2, "right": 1, "turns": 2}
    assert quiz.learned_text(episode) == "".join(TWO_TURNS)
    assert contents(episode, "user") == ["2+2?", "Sure?"]
    assert "system\nBe brief." in quiz.tokenizer.decode(episode.samples[0].prompt)


def test_many_episodes_of_one_bridge_each_get_their_own_turns(quiz):
    answers = iter(range(10**6))
    (group,) = quiz.groups(lambda _: f"{next(answers) % 5}{END}", size=40)
    assert len(group.episodes) == 40
    assert {(episode.text == "4", episode.reward) for episode in group.episodes} == {(True, 2), (False, 0)}


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (1, "the grader is down"),
        (2, "scoring_timeout"),
        (3, "exactly one run of one agent"),
        (4, "would call a hosted model"),
        (5, "has 5 tasks"),
    ],
)
def test_the_environments_failure_is_no_reward(quiz, task, words):
    with pytest.raises(RetryableError, match=words):
        quiz.episode(lambda _: f"4{END}", task)


def test_with_a_renderer_the_turns_come_in_tokens():
    completions = [f"5{END}", f"It is 4.{END}"]
    with serving(QUIZ | {"renderer": "default", "maxTurns": 2}) as bench:
        episode = bench.episode(completions)
    assert episode.reward == 2
    assert bench.learned_text(episode) == "".join(completions)
    assert "user\n2+2?" in bench.tokenizer.decode(episode.samples[0].prompt)


def test_the_bash_harness_works_in_the_episodes_sandbox():
    completions = [
        call("bash", command="pwd; cat note.txt; ls /tmp") + END,
        call("edit", path="note.txt", old_str="milk", new_str="bread") + END,
        f"Done.{END}",
    ]
    with (
        BubblewrapPool(SandboxPoolSpec(size=2)) as pool,
        serving({"kind": "verifiers", "name": "chores"}, pool, sandbox={"size": 2}) as bench,
    ):
        episode = bench.episode(completions)
        (idle,) = bench.groups(lambda _: f"No.{END}", size=5)
        with pytest.raises(RetryableError, match="works in /usr/bin, where the sandbox cannot write"):
            bench.episode(completions, task=1)
    assert episode.reward == 1
    assert contents(episode, "tool") == ["/sandbox/chore\nbuy milk", "Edited note.txt"]
    assert bench.learned_text(episode) == "".join(completions)
    assert [episode.reward for episode in idle.episodes] == [0] * 5


REFUSALS = [
    ("quiz", {"agent": {"runtime": {"type": "prime"}}}, "args.agent.runtime.type: nrl does not use prime"),
    ("quiz", {"agent": {"client": {"type": "eval"}}}, "args.agent.client: it would call a hosted model"),
    ("quiz", {"taskset": {"task": {"judges": [{"id": "reference"}]}}}, "args.taskset.task.judges[0]: it would call"),
    ("quiz", {"agent": {"harness": {"id": "codex"}}}, "args.agent.harness.id: codex installs its program"),
    ("quiz", {"agnet": {}}, "args: agnet: Extra inputs"),
    ("chores", {"agent": {"harness": {"id": "bash", "search": True}}}, "args.agent.harness.search: it calls a hosted"),
    ("chores", {"agent": {"runtime": {"type": "subprocess"}}}, "args.agent.runtime.type: the harness bash runs"),
    ("chores", {}, "args.agent: with the harness bash it needs a sandbox"),
]
LOAD_EACH = """
import json, sys
from nrl_pod.environments.settings import ServerSettings, SettingsError
from nrl_pod.environments.verifiers_bridge.loading import load_environment
for name, args, _ in json.load(sys.stdin):
    try:
        load_environment(ServerSettings("verifiers", name, args, False, 0, False, None, None))
        print("accepted")
    except SettingsError as error:
        print(error)
"""


def test_hosted_services_and_unconfined_code_are_refused_at_the_start(tmp_path):
    """Loading plays nothing and connects to nothing, so one process can load all."""
    venv = venvs.ensure(environment_spec(QUIZ).environment, "environment", venvs.cache_folder())
    variables = {"PYTHONPATH": f"{CHECKOUT / 'trainer'}:{PROJECT}", "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [venv / "bin/python", "-B", "-c", LOAD_EACH]
    output = subprocess.check_output(command, input=json.dumps(REFUSALS), env=variables, text=True)
    for line, (_, _, expected) in zip(output.splitlines(), REFUSALS, strict=True):
        assert line.startswith(expected)


def test_a_harbor_task_is_scored_by_its_own_tests_in_the_sandbox():
    settings = {"size": 1, "folders": ["/app", "/logs", "/tests"]}
    environment = {"kind": "verifiers", "name": "own-harbor", "packages": ["verifiers[harbor]"]}
    solution = [call("bash", command="cat greeting.txt; ls /tests; echo hello > greeting.txt") + END, f"Done.{END}"]
    with BubblewrapPool(SandboxPoolSpec(**settings)) as pool, serving(environment, pool, sandbox=settings) as bench:
        with mock.patch.object(pool, "acquire", wraps=pool.acquire) as acquire:
            solved = bench.episode(solution)
        unsolved = bench.episode([f"Done.{END}"])
    acquire.assert_called_once_with("example.com/greet:1")
    assert contents(solved, "tool") == ["hi\n"]
    assert solved.reward == 1
    assert unsolved.reward == 0
