import pickle
import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nrl_api.causes import RetryableError
from nrl_api.errors import UserError
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.experience import Episode
from nrl_trainer.rewards.protocol import RewardFailure, TrlTrainerState
from nrl_trainer.rewards.time_limit import time_limit
from nrl_trainer.samples import Completion, Sample
from tests.support.bad_specs.rewards import JUDGE, TEACHER
from tests.support.trainer.scoring import episode, group, score, scorer

CODE = """
import asyncio, random, time
import numpy, torch

SEEN = []
def length(completions, **_): return [len(text) for text in completions]
def level(completions, level): return [value or None for value in level]
def spy(completions, **others): SEEN.append(others | {"completions": completions}); return [0] * len(completions)
def picky(completions, level, **_): return [1 / value for value in level]
def fussy(completions, **_): return [1 / (len(text) - 1) for text in completions]
def short(completions, **_): return [1.0]
def nan(completions, **_): return [float("nan")] * len(completions)
def huge(completions, **_): return [1e308] * len(completions)
def scalar(completions, **_): return 1.0
def leaves(completions, **_): raise SystemExit(0)
async def leaves_later(completions, **_): raise SystemExit(0)
def typo(completions, levle, answer): ...
def placed(completions, /): ...
def asks(completions, auxiliary_models): ...
def scaled(completions, factor, seen): seen.append(1); return [len(text) * factor * len(seen) for text in completions]
async def later(completions): SEEN.append(asyncio.get_running_loop()); return [len(text) for text in completions]
def ramp(completions, trainer_state, **_):
    return [trainer_state.global_step / trainer_state.max_steps for _ in completions]
def chatty(completions, log_metric, log_extra):
    log_metric("parse/rate", 1)
    log_metric("parse/rate", numpy.float32(0))
    log_extra("size", numpy.array([len(text) for text in completions]))
    return [1 / (len(text) - 1) for text in completions]
def lopsided(completions, log_extra): log_extra("size", [1]); return [0] * len(completions)
def wrapped(completions): return later(completions)

def compute_score(data_source, solution_str, ground_truth, extra_info=None, **others):
    SEEN.append((data_source, ground_truth, extra_info, others))
    right = solution_str == ground_truth
    return {"score": 2 * right - 1, "acc": numpy.bool_(right), "pred": solution_str, "a/b": 3, "odd": float("nan")}
def bare(solution_str, ground_truth, method="strict"): return float(solution_str == ground_truth)
def batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [{"score": a == b, "index": c["index"]} for a, b, c in zip(solution_strs, ground_truths, extra_infos)]
def unscored(solution_str): return {"acc": 1}
def lucky(solution_str): return random.random() + numpy.random.rand() + torch.rand(1).item()

MEETING = asyncio.Barrier(3)
async def together(solution_str): await MEETING.wait(); return len(solution_str)
def hangs(solution_str):
    try: time.sleep(60 * (solution_str == "a"))
    except: return 0
    return 1
async def hangs_later(solution_str):
    try: await asyncio.sleep(60 * (solution_str == "a"))
    except: return 0
    return 1
"""


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(CODE)
    (tmp_path / "faulty.py").write_text("import not_installed")
    (tmp_path / "unfinished.py").write_text("\ndef f(:")
    (tmp_path / "script.py").write_text("import sys\nsys.exit(2)")
    (tmp_path / "marking").mkdir()
    (tmp_path / "marking/strict.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("mine", "marking"):
        sys.modules.pop(name, None)


def seen():
    return sys.modules["mine"].SEEN


def levels(*values):
    return [group("a", "bcd", where=f"row {index}", level=value) for index, value in enumerate(values)]


@pytest.mark.parametrize(
    ("reward", "answer", "expected"),
    [
        ({"name": "math"}, "7", {"It is 7": 1, "It is 8": 0}),
        ({"name": "exact"}, "Paris", {" Paris\n": 1, "paris": 0, "Paris.": 0}),
        ({"name": "exact", "ignoreCase": True}, ["Rome", "Roma"], {"ROMA": 1, "Paris": 0}),
        ({"name": "exact", "pattern": r"#### (\d+)|=(\d+)"}, 7, {"#### 8 #### 7": 1, "#### 7 =8": 0, "=7": 1, "7": 0}),
        ({"name": "regex", "pattern": "^so\\b"}, None, {"so it is": 1, "So it is": 0, "also": 0}),
        ({"name": "regex", "pattern": "so", "ignoreCase": True}, None, {"ALSO": 1, "no": 0}),
        ({"name": "length"}, None, {"": 0, "abcd": -0.25}),
        ({"name": "length", "targetTokens": 4}, None, {"ab": -0.125, "abcd": 0, "abcdefgh": -0.25}),
        (
            {"name": "format"},
            None,
            {"\n<think>a\nb</think> c": 1, "<think>a</think>": 0, "<think> </think>c": 0, "b<think>a</think>c": 0}
            | {"<think>a</think>c</think>": 0, "a</think>c": 0},
        ),
        (
            {"name": "format", "thinkTag": "t", "answerTag": "a"},
            None,
            {"<t>x</t>\n<a>y</a>\n": 1, "<t>x</t>y": 0, "<t>x</t><a>y</a>z": 0, "<t><a>y</a></t><a>y</a>": 0},
        ),
    ],
)
def test_built_in(reward, answer, expected):
    (scored,) = score(scorer(reward, rollout={"maxNewTokens": 16}), group(*expected, answer=answer))
    assert {scored_episode.text: scored_episode.reward for scored_episode in scored.episodes} == expected


@pytest.mark.parametrize(
    ("reward", "slow"),
    [
        pytest.param({"name": "math"}, r"$\boxed{9^{9^{9^{9}}}}$", marks=pytest.mark.slow),
        pytest.param({"name": "regex", "pattern": "^(a|aa)+\\1$"}, "a" * 200 + "!", marks=pytest.mark.slow),
        ({"name": "mine:hangs"}, "a"),
        ({"name": "mine:hangs_later"}, "a"),
    ],
)
def test_to_run_out_of_time_is_an_error_and_not_a_zero(caplog, reward, slow):
    (scored,) = score(scorer(reward | {"timeoutSeconds": 1}), group(slow, "7", answer="7"))
    assert [scored_episode.text for scored_episode in scored.episodes] == ["7"]
    assert "TimeoutError" in caplog.text


def test_the_time_limit_ends_what_never_lets_another_thread_run():
    with pytest.raises(TimeoutError), time_limit(0.05):
        re.match("(a+)+$", "a" * 60 + "!")


def test_rewards_are_weighted_and_have_their_parts_and_none_adds_nothing():
    rewards = {"name": "mine:length", "weight": 2, "label": "size"}, {"name": "mine:level", "weight": -1}
    first, second = score(scorer(*rewards), *levels(5, 0))
    assert first.rewards == [-3, 1]
    assert second.rewards == [2, 6]
    assert first.episodes[1].parts == {"size": 3, "mine:level": 5}
    assert second.episodes[1].parts == {"size": 3}


def test_each_set_has_its_own_rewards_or_the_runs():
    sources = [{"name": "a", "path": "x/a"}, {"name": "b", "path": "x/b", "rewards": [{"name": "mine:level"}]}]
    run_scorer = scorer("mine:length", data={"train": None, "mixture": sources})
    groups = [
        group("a", field="mixture[0]"),
        group("aa", field="mixture[1]", level=10),
        group("aaa", field="mixture[0]"),
        group("aaaa", field="mixture[1]", level=30),
    ]
    assert [scored_group.rewards for scored_group in score(run_scorer, *groups)] == [[1], [10], [3], [30]]


@pytest.mark.parametrize("tokens", [[], [0], [1023, 1024, 1024], [2**31 - 1]])
def test_completion_ids_are_lists_of_ints(tokens):
    score(scorer("mine:spy"), group(Episode((Sample([0], Completion(tokens, [])),), "a")))
    assert repr(seen()[0]["completion_ids"]) == repr([tokens])


def test_completion_ids_share_their_ints():
    score(scorer("mine:spy"), group(*[Episode((Sample([0], Completion([1000], [])),), "a")] * 2))
    (first,), (second,) = seen()[0]["completion_ids"]
    assert first is second


def test_a_workflows_reward_and_messages_count():
    messages = [{"role": "assistant", "content": "a"}, {"role": "tool", "content": "b"}]
    sample = Sample([0], Completion([1, 2, 3], [0.0] * 3, loss_mask=[True, False, True]))
    workflow_episode = Episode((sample, sample), "c", messages, reward=0.5, parts={"calls": 2})
    workflow = {"workflow": {"name": "flow:play"}, "data": {"maxTokens": 16}}
    ((scored,),) = (
        scored_group.episodes
        for scored_group in score(scorer("length", "mine:spy", **workflow), group(workflow_episode))
    )
    assert scored.reward == 0.25
    assert scored.parts == {"calls": 2, "score": 0.5, "length": -0.25, "mine:spy": 0}
    assert seen()[0]["completions"] == [messages]
    assert seen()[0]["completion_ids"] == [[1, 3, 1, 3]]
    assert score(scorer(**workflow), group(workflow_episode, episode("no reward")))[0].episodes == [workflow_episode]


def test_length_is_divided_by_the_limit_of_each_set():
    sources = [{"name": "a", "path": "x/a"}, {"name": "b", "path": "x/b", "workflow": {"name": "flow:play"}}]
    data = {"train": None, "mixture": sources, "maxTokens": 16}
    run_scorer = scorer("length", data=data, rollout={"maxNewTokens": 4})
    two_tokens = Episode((Sample([0], Completion([1, 2], [0.0] * 2)),), "ab")
    single_turn, several_turns = score(run_scorer, *(group(two_tokens, field=f"mixture[{index}]") for index in (0, 1)))
    assert single_turn.rewards == [-2 / 4]
    assert several_turns.rewards == [-2 / 16]


def test_a_function_is_called_once_as_trl_calls_it():
    chat = [{"role": "user", "content": "qq"}]
    score(scorer("mine:spy"), group("a", content=chat, level=1), group("b", level=2))
    completions = [[{"role": "assistant", "content": "a"}], "b"]
    (arguments,) = seen()
    assert callable(arguments.pop("log_metric"))
    assert callable(arguments.pop("log_extra"))
    assert arguments.pop("trainer_state") == TrlTrainerState()
    assert seen() == [
        {"level": [1, 2], "prompts": [chat, "q"], "completions": completions, "completion_ids": [[97], [98]]}
    ]


def test_a_function_for_trl_gets_the_trainers_state():
    run_scorer = scorer("mine:ramp", rows=[{"prompt": "a"}])
    assert score(run_scorer, group("a"), state=TrlTrainerState(global_step=5, max_steps=20))[0].rewards == [0.25]


def test_what_a_function_logs_stays_with_its_completions_and_a_failed_call_leaves_nothing():
    run_scorer = scorer({"name": "mine:chatty", "label": "c"}, rows=[{"prompt": "a"}])
    episodes = score(run_scorer, group("ab", "a", "abc"))[0].episodes
    assert [episode.extra for episode in episodes] == [{"size": 2}, {"size": 3}]
    assert episodes[1].parts == {"c": 0.5, "c.parse_rate": 0.5}


def test_args_reach_each_call_unchanged():
    run_scorer = scorer({"name": "mine:scaled", "args": {"factor": 3, "seen": []}})
    assert [score(run_scorer, group("ab"))[0].rewards for _ in range(2)] == [[6], [6]]


def test_async_functions_share_one_loop_and_run_together():
    assert score(scorer("mine:later", "mine:wrapped"), group("a", "bc"))[0].rewards == [2, 4]
    assert seen()[0] is seen()[1]
    assert score(scorer({"name": "mine:together", "timeoutSeconds": 30}), group("a", "bc", ""))[0].rewards == [1, 2, 0]


def test_a_function_for_verl_works_unchanged():
    verl_row = {"data_source": "gsm8k", "answer": "7", "extra_info": {"index": 4}}
    run_scorer = scorer({"name": "mine:compute_score", "label": "v"}, "mine:bare", "mine:batch", rows=[verl_row])
    right, wrong = score(run_scorer, group("7", "8", **verl_row))[0].episodes
    assert right.reward == 3
    assert wrong.reward == -1
    assert wrong.parts == {"v": -1, "v.acc": 0, "v.a_b": 3, "mine:bare": 0, "mine:batch": 0, "mine:batch.index": 4}
    score(scorer("mine:compute_score"), group("7", answer="7", level=2))
    assert seen()[0] == ("gsm8k", "7", {"index": 4, "num_turns": None}, {})
    assert seen()[-1] == ("org/data", "7", {"answer": "7", "level": 2, "num_turns": None}, {})


def test_random_numbers_depend_on_the_seed_alone():
    run_scorer = scorer("mine:lucky")
    groups = levels(1, 2)
    first, other, again = (
        [reward for scored_group in score(run_scorer, *groups, seed=seed) for reward in scored_group.rewards]
        for seed in (1, 2, 1)
    )
    assert first == again
    assert len({*first, *other}) == 8


def test_one_completion_that_breaks_a_reward_costs_only_itself():
    (scored,) = score(scorer("mine:fussy"), group("ab", "a", "abc"))
    assert [(scored_episode.text, scored_episode.reward) for scored_episode in scored.episodes] == [
        ("ab", 1),
        ("abc", 0.5),
    ]


def test_a_prompt_whose_reward_fails_is_left_out(caplog):
    scored = score(scorer("mine:picky", "mine:length"), *levels(1, 0, 2))
    assert [(scored_group.prompt.where, scored_group.rewards) for scored_group in scored] == [
        ("row 0", [2, 4]),
        ("row 2", [1.5, 3.5]),
    ]
    assert "ZeroDivisionError" in caplog.text
    assert "the first is to row 1" in caplog.text


def test_exactly_the_sound_completions_of_groups_that_are_large_enough_stay():
    run_scorer = scorer("mine:fussy")

    @settings(max_examples=30)
    @given(st.lists(st.lists(st.sampled_from(["a", "ab", "abc"]), max_size=4), max_size=4), st.integers(1, 3))
    def check(texts, at_least):
        sound = [
            kept for group_texts in texts if len(kept := [text for text in group_texts if text != "a"]) >= at_least
        ]
        groups = [group(*group_texts) for group_texts in texts]
        if 2 * sum(map(len, sound)) < sum(len(group_texts) for group_texts in texts if len(group_texts) >= at_least):
            with pytest.raises(UserError, match="ZeroDivisionError"):
                score(run_scorer, *groups, at_least=at_least)
        elif not sound:
            with pytest.raises(RetryableError, match=f"no prompt with {at_least} completions to compare"):
                score(run_scorer, *groups, at_least=at_least)
        else:
            rewards = [scored_group.rewards for scored_group in score(run_scorer, *groups, at_least=at_least)]
            assert rewards == [[1 / (len(text) - 1) for text in group_texts] for group_texts in sound]

    check()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("picky", "failed on 4 of 6 completions: ZeroDivisionError"),
        ("short", "must return a list of 6 numbers"),
        ("lopsided", "must give log_extra 6 values for size, but gave 1"),
        ("nan", "returned nan"),
        (
            "huge",
            r"huge failed on 6 of 6 completions: .* 1e\+308, which with the weight 1 is past",
        ),
        ("scalar", "but returned 1.0"),
        ("unscored", "a dict with one under score"),
        ("level", "only 2 of 6 completions"),
        ("leaves", "SystemExit"),
        ("leaves_later", "SystemExit"),
    ],
)
def test_past_half_of_the_completions_the_run_fails(name, words):
    with pytest.raises(UserError, match=words):
        score(scorer(f"mine:{name}"), *levels(0, 0, 1))


def test_any_error_can_leave_a_reward_pod_with_its_traceback():
    class Local(Exception):
        pass

    with pytest.raises(Local) as caught:
        raise Local("down")
    arrived = pickle.loads(pickle.dumps(RewardFailure.of(caught.value)))
    assert arrived.summary == "Local: down"
    assert 'raise Local("down")' in str(arrived.error)


@pytest.mark.parametrize(
    ("reward", "rows", "words"),
    [
        ("mine:lenght", [], "no function lenght; did you mean length?"),
        ("absent:f", [], "no module absent; put absent.py in the project's folder, or add its package"),
        ("mien:f", [], "no module mien; did you mean mine?"),
        ("marking.strikt:f", [], "did you mean marking.strict?"),
        ("markin.strict:f", [], "did you mean marking.strict?"),
        ("unfinished:f", [], "; mend unfinished.py:2"),
        ("script:f", [], "SystemExit: 2; mend script.py:2"),
        ("mine:placed", [{"prompt": "a"}], "takes completions only by position"),
        ("mine:typo", [{"prompt": "a"}], "takes answer, which the data does not have; name its column"),
        ("mine:bare", [{"prompt": "a"}], "takes ground_truth, which the data does not have; name its column"),
        ("faulty:f", [], "No module named 'not_installed'; add its package to spec.code.packages"),
        ("mine:typo", [{"prompt": "a", "level": 1}], "takes levle, which the data does not have; did you mean level?"),
        ({"name": "mine:scaled", "args": {"facter": 1}}, [], "argument facter; did you mean factor?"),
        ({"name": "mine:length", "args": {"completions": 1}}, [], "nrl gives it completions"),
        ("mine:asks", [], "add spec.auxiliaryModels"),
        ({"name": "regex", "pattern": "(a"}, [], "spec.rewards: regex: its pattern is not a regular expression"),
        ("math", [{"prompt": "a"}], "columns.answer"),
        ("exact", [{"prompt": "a", "answer": 0}, {"prompt": "b"}], "rows, row 2: the reward exact needs an answer"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_training(reward, rows, words):
    with pytest.raises(UserError) as error:
        scorer(reward, rows=rows)
    assert words in str(error.value)


def test_an_auxiliary_model_that_nothing_asks_is_refused():
    models = [TEACHER, TEACHER | {"name": "idle"}]
    with pytest.raises(UserError, match=r"auxiliaryModels\[1\]: no reward asks idle"):
        scorer(JUDGE, auxiliaryModels=models)
    assert scorer(JUDGE, "mine:asks", auxiliaryModels=models).fingerprint != scorer("math").fingerprint


def test_a_reward_comes_from_the_code_snapshot_and_runs_in_the_working_folder(tmp_path):
    (copy := tmp_path / "copy").mkdir()
    (copy / "mine.py").write_text(
        "FIRST = int(open('bonus').read())\ndef f(completions): return [FIRST, int(open('bonus').read())]"
    )
    (tmp_path / "marking/bonus").write_text("3")
    run_scorer = scorer("mine:f", code_snapshot=CodeSnapshot(project=copy, workdir=tmp_path / "marking"))
    (tmp_path / "marking/bonus").write_text("4")
    assert score(run_scorer, *levels(1))[0].rewards == [3, 4]
