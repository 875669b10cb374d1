import sys

import pytest

from nrl_api.data import Columns
from nrl_api.errors import UserError
from nrl_api.rewards import Reward
from nrl_trainer.data import columns, sources
from nrl_trainer.data.prompts import Prompt
from nrl_trainer.rewards import maths
from nrl_trainer.rewards.functions import RewardFunction
from nrl_trainer.rewards.scoring import Group, Scorer
from nrl_trainer.samples import Reply
from tests.support import write_rows

CODE = """
def length(completions, **_): return [len(text) for text in completions]
def level(completions, level): return [value or None for value in level]
def chat(completions, prompts): return [len(c[0]["content"] + p[0]["content"]) for c, p in zip(completions, prompts)]
def picky(completions, level, **_): return [1 / value for value in level]
def fussy(completions, **_): return [1 / (len(text) - 1) for text in completions]
def short(completions, **_): return [1.0]
def nan(completions, **_): return [float("nan")] * len(completions)
def scalar(completions, **_): return 1.0
def leaves(completions, **_): raise SystemExit(0)
def typo(completions, levle, answer): ...
def placed(completions, /): ...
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


def scorer(**weights):
    return Scorer([Reward(name=f"mine:{name}", weight=weight) for name, weight in weights.items()])


def groups(*levels, content="q", texts=("a", "bcd")):
    replies = [Reply([1], [0.0], False, 0)] * len(texts)
    return [
        Group(Prompt(f"row {n}", content, [0], {"level": level}), replies, list(texts))
        for n, level in enumerate(levels)
    ]


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("So she sold 72 clips.", "48/2 = <<48/2=24>>24 clips\n#### 72", 1),
        ("So she sold 24 clips.", "48/2 = <<48/2=24>>24 clips\n#### 72", 0),
        ("The answer is 1080", "#### 1,080", 1),
        ("The answer is -3", "#### -3", 1),
        (r"$\boxed{0.5}$", r"\frac{1}{2}", 1),
        (r"$\boxed{2\sqrt{2}}$", r"So it is $\boxed{\sqrt{8}}$.", 1),
        ("It is 7", 7, 1),
        ("It is 0.00001", 1e-5, 1),
        ("It is 0", 0, 1),
        ("no idea", "7", 0),
        ("", "7", 0),
        (r"$\boxed{\frac{1}{}$", "7", 0),
    ],
)
def test_math(reply, answer, expected):
    assert maths.reward([reply, [{"role": "assistant", "content": reply}]], [answer] * 2) == [expected] * 2


def test_a_grader_that_runs_out_of_time_is_an_error_and_not_a_zero():
    with pytest.raises(TimeoutError):
        maths.reward([r"$\boxed{9^{9^{9^{9}}}}$"], ["7"])


def test_rewards_are_weighted_and_none_adds_nothing():
    assert [each.rewards for each in scorer(length=2, level=-1).score(groups(5, 0))] == [[-3, 1], [2, 6]]


def test_a_chat_prompt_gets_chat_completions():
    (scored,) = scorer(chat=1).score(groups(1, content=[{"role": "user", "content": "qq"}]))
    assert scored.rewards == [3, 5]


def test_one_reply_that_breaks_a_reward_costs_only_itself():
    (scored,) = scorer(fussy=1).score(groups(1, texts=["ab", "a", "abc"]))
    assert (scored.group.texts, scored.rewards) == (["ab", "abc"], [1, 0.5])


def test_a_prompt_whose_reward_fails_is_left_out(caplog):
    scored = scorer(picky=1, length=1).score(groups(1, 0, 2))
    assert [(each.group.prompt.where, each.rewards) for each in scored] == [("row 0", [2, 4]), ("row 2", [1.5, 3.5])]
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("picky", "failed on 4 of 6 replies: ZeroDivisionError"),
        ("short", "must return a list of 6 numbers"),
        ("nan", "returned nan"),
        ("scalar", "but returned 1.0"),
        ("level", "only 2 of 6 replies"),
        ("leaves", "SystemExit"),
    ],
)
def test_past_half_of_the_replies_the_run_fails(name, words):
    with pytest.raises(UserError, match=words):
        scorer(**{name: 1}).score(groups(0, 0, 1))


@pytest.mark.parametrize(
    ("name", "rows", "words"),
    [
        ("mine:lenght", [], "no function lenght; did you mean length?"),
        ("absent:f", [], "no module absent; put absent.py in the project's folder, or add its package"),
        ("mien:f", [], "no module mien; did you mean mine?"),
        ("marking.strikt:f", [], "did you mean marking.strict?"),
        ("markin.strict:f", [], "did you mean marking.strict?"),
        ("unfinished:f", [], "; mend unfinished.py:2"),
        ("script:f", [], "SystemExit: 2; mend script.py:2"),
        ("mine:placed", [], "takes completions only by position"),
        ("mine:typo", [{"prompt": "a"}], "takes answer, which the data does not have; name its column"),
        ("faulty:f", [], "No module named 'not_installed'; add its package to spec.code.packages"),
        ("mine:typo", [{"prompt": "a", "level": 1}], "takes levle, which the data does not have; did you mean level?"),
        ("math", [{"prompt": "a"}], "columns.answer"),
        ("math", [{"prompt": "a", "answer": 0}, {"prompt": "b"}], "rows.jsonl:2: the reward math needs an answer"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_training(tmp_path, name, rows, words):
    table = sources.read_jsonl(str(write_rows(tmp_path / "rows.jsonl", rows)))
    answers = columns.answer_column(Columns(), table.columns)
    with pytest.raises(UserError) as error:
        RewardFunction.load(Reward(name=name), tmp_path).require_fit(table, answers)
    assert words in str(error.value)


def test_a_reward_comes_from_the_frozen_copy_and_runs_in_the_working_folder(tmp_path):
    (copy := tmp_path / "copy").mkdir()
    (copy / "mine.py").write_text(
        "FIRST = int(open('bonus').read())\ndef f(completions): return [FIRST, int(open('bonus').read())]"
    )
    (tmp_path / "marking/bonus").write_text("3")
    frozen = Scorer([Reward(name="mine:f")], copy, tmp_path / "marking")
    (tmp_path / "marking/bonus").write_text("4")
    assert frozen.score(groups(1))[0].rewards == [3, 4]
