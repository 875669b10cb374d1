"""Episodes against real OpenEnv servers. The engine is a scripted stand-in."""

import json
import socket

import pytest

from nrl_api.causes import RetryableError
from tests.support.trainer.environment_bench import contents, serving
from tests.support.trainer.workflow_bench import END, call

pytestmark = pytest.mark.slow


def move(direction, steps=1):
    return json.dumps({"direction": direction, "steps": steps}) + END


@pytest.fixture(scope="module")
def corridor():
    environment = {"kind": "openenv", "name": "puzzles:corridor", "maxTurns": 5, "timeoutSeconds": 20}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_SECRET", "of the run")
        with serving(environment | {"env": [{"name": "TEST_GIVEN", "value": "yes"}]}) as bench:
            yield bench


def test_rewards_add_up_and_the_episode_is_one_sample(corridor):
    completions = [f"<think>{{}}</think> I go {move('right', 1)}", move("right", 2)]
    episode = corridor.episode(completions, task=7)
    assert episode.reward == 0.75
    assert corridor.learned_text(episode) == "".join(completions)
    first, second = contents(episode, "user")
    assert first.startswith('{"position": 0, "note": "seed 7"}\n\nAnswer with your action')
    assert "solution" not in first
    assert second == '{"position": 1}'


def test_an_invalid_action_costs_a_turn_and_is_explained(corridor):
    episode = corridor.episode([f"no idea{END}", move("up"), move("right", 3)])
    assert episode.reward == 0.75
    assert episode.parts["invalidActions"] == 2
    _, no_json, no_direction = contents(episode, "user")
    assert no_json == "That is no valid action: it has no JSON object"
    assert no_direction.startswith("That is no valid action: direction: Input should be 'left'")


def test_an_episode_that_runs_out_of_turns_keeps_its_rewards(corridor):
    episode = corridor.episode(lambda _: move("left"))
    assert episode.reward == 1.25
    assert episode.samples[0].completion.truncated


def test_a_full_server_is_waited_for_and_a_group_has_one_task(corridor):
    groups = corridor.groups(lambda _: move("right"), tasks=[1, 2], size=4)
    assert [[episode.reward for episode in group.episodes] for group in groups] == [[0.75] * 4] * 2
    for seed, group in zip((1, 2), groups, strict=True):
        assert all(f"seed {seed}" in contents(episode, "user")[0] for episode in group.episodes)


@pytest.mark.parametrize(("direction", "words"), [("raise", "the corridor is broken"), ("malformed", "position")])
def test_the_environments_own_error_is_no_reward_and_no_text(corridor, direction, words):
    with pytest.raises(RetryableError, match=words):
        corridor.episode([move(direction)])


def test_the_server_sees_no_file_port_or_variable_of_the_run(corridor, tmp_path):
    file = tmp_path / "secret"
    file.touch()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        episode = corridor.episode([move("look"), move("right", 3)], path=str(file), port=listener.getsockname()[1])
    assert "file False, port False, variables ['TEST_GIVEN']" in contents(episode, "user")[1]


def test_a_server_that_dies_is_started_again_and_the_episode_replayed(corridor):
    prompts = []

    def script(prompt):
        prompts.append(prompt)
        return move("right", 3) if "seed 1" in prompt else move("crash")

    # The first episode ends the server in each of its tries, while the second may be waiting or playing.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nrl_trainer.rollout.episodes.runner._REPLAY_DELAY_SECONDS", (0,))
        with pytest.raises(RetryableError, match=r"server of spec\.environment was lost"):
            corridor.episode(script, task=0)
    assert corridor.episode(script, task=1).reward == 0.75


def test_a_servers_tools_are_called_and_their_errors_go_to_the_model():
    completions = [call("peek", drawer=2) + END, call("peek", drawer=1) + END, call("unlock", code=105) + END]
    with serving({"kind": "openenv", "name": "puzzles:safe"}) as bench:
        episode = bench.episode(completions, task=5)
        given_up = bench.episode([f"I cannot.{END}"])
    assert episode.reward == 1
    assert bench.learned_text(episode) == "".join(completions)
    assert contents(episode, "user") == ["Open the safe."]
    error, result = contents(episode, "tool")
    assert "no such drawer" in error
    assert result == "the code is 105"
    assert given_up.reward == 0
