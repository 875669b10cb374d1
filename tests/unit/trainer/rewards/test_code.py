"""What the reward `code` does outside of a sandbox: it finds the code, and reads and checks the tests."""

import pytest

from nrl_api.errors import UserError
from nrl_trainer.experience import Episode
from nrl_trainer.rewards.code.blocks import prompt_code, solution_code
from nrl_trainer.rewards.code.row_tests import Case, read_tests
from nrl_trainer.rewards.protocol import RewardFailure, TrlTrainerState
from nrl_trainer.samples import Completion, Sample
from tests.support.trainer.scoring import episode, group, scorer

TEST = "assert f(1) == 2"


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ("```python\nold\n```\nBetter:\n```python\nnew\n```", "new"),
        ("```python\nx\n```\nIt prints:\n```\n3\n```\n```bash\nls\n```", "x"),
        ("```\nx\n```", "x"),
        ("``` Python3 title=a.py\r\nx\r\ny\r\n```\r\n", "x\ny"),
        ("~~~py\nx\n~~~", "x"),
        ("```{.python}\nx\n```", "x"),
        ("1. Do:\n   ```python\n   if x:\n       y\n   ```", "if x:\n    y"),
        ("Use `f`: ```python\nx\n``` and so on", "x"),
        ("So ```python x = 1``` it is", "x = 1"),
        ("```python\nx\ny```\nDone.", "x\ny"),
        ("```python\nx", "x"),
        ("````python\n'''\n```\n'''\n````", "'''\n```\n'''"),
        ("```python\ndef f():\n    '''\n    ```\n    '''\n```", "def f():\n    '''\n    ```\n    '''"),
        ("```python\nfence = '```'\n```", "fence = '```'"),
        ("    return 1\n```", "    return 1\n"),
        ("    return 1\n```\nThat is all.", "    return 1\n"),
        ("def f(): pass", "def f(): pass"),
        ("```cpp\nint x;\n```", ""),
        ("```pycon\n>>> x\n```", ""),
    ],
)
def test_the_last_python_block_is_found(answer, code):
    assert solution_code(answer) == code


@pytest.mark.parametrize("unit", ["`", "``` ", "a`", "```python ", " ", "~", "```py\n", "```python x"])
@pytest.mark.timeout(20)
def test_a_repetitive_completion_takes_no_long_search(unit):
    assert len(solution_code(unit * 50_000)) <= len(unit) * 50_000


@pytest.mark.parametrize("template", ["{}", "Complete this import: {}\nBe brief.", "Task:\n```python\n{}\n```\nGo."])
def test_a_prompts_code_is_found_within_a_template(template):
    code = 'import math\n\ndef g(): pass\n\ndef f(x):\n    """Does it.\nFast.\n    """'
    assert prompt_code(template.format(code), "f").strip() == code


@pytest.mark.parametrize(
    ("unfinished", "reason"),
    [
        (Episode((Sample([0], Completion([1], [0.0], truncated=True)),), "```python\nx\n```"), "it is truncated"),
        (episode("<think>```python\nx\n```"), "its thinking never closes"),
        (episode("```python\nx\n```", starts_in_thinking=True), "its thinking never closes"),
        (episode("<think>```python\nx\n```</think>"), "it has no Python code"),
        (episode("<plan>```python\nx\n```</plan>"), "it has no Python code"),
    ],
)
def test_a_completion_without_final_code_earns_zero_and_takes_no_sandbox(unfinished, reason):
    code_scorer = scorer("code", {"name": "format", "thinkTag": "plan"})
    (_, score), _ = code_scorer.scores({0: group(unfinished, tests=TEST)}, 0, TrlTrainerState())[0][0]
    assert score.value == 0
    assert score.logged == {"code": reason}


@pytest.mark.parametrize(
    "tests",
    [
        [{"input": "1\n2", "output": "3"}],
        '[{"input": "1\\r\\n2", "output": 3}]',
        {"input": [1, 2], "output": 3.0, "fn_name": None},
        ['{"input": "1\\n2", "output": "3"}'],
        {"inputs": ["1\n2"], "outputs": [["3"]]},
    ],
)
def test_cases_are_read_as_any_format_holds_them(tests):
    assert read_tests({"tests": tests}, "") == [Case("1\n2", "3")]


@pytest.mark.parametrize(
    ("tests", "shadowed"),
    [
        ("assert sum(1, 2) == 3", ["sum"]),
        ("assert set(max(1, 2)) == set([min(3, 4)])", ["max"]),
        ("assert sum(f(1)) == 3", []),
        ("from solution import f\nassert sum(f(1)) == 3", []),
    ],
)
def test_a_builtin_is_the_solutions_only_if_the_tests_call_nothing_else(tests, shadowed):
    assert read_tests({"tests": tests}, "").shadowed_builtins == shadowed


@pytest.mark.parametrize(
    ("tests", "problem"),
    [
        (None, "has no tests"),
        ("[]", "has no tests"),
        ([" "], "has no tests"),
        (7, "must be Python source"),
        ([TEST, {"input": "", "output": ""}], "must be Python source"),
        ([{"input": "1"}], "an object with the keys input"),
        ([{"input": {"a": 1}, "output": "1"}], "must be text"),
        ({"inputs": [[1]], "outputs": [[2]], "fn_name": "f"}, "write those tests as assertions"),
        ("assert f(1) = 2", "not valid Python"),
        (f"{TEST}\nreturn", "not valid Python"),
        ("f(1) == 2", "assert nothing"),
        ("f(1)\nassert True\nassert (f(1) == 2, 'why')", "assert nothing"),
        ("assert 1 == 1", "use nothing of the solution"),
        (f"def f(x): return 2\n{TEST}", "use nothing of the solution"),
        (f"def verify():\n    {TEST}", "only in verify, which nothing calls"),
        (f"def check(candidate):\n    {TEST}", "give the row an entry_point"),
        (f"def test_f(tmp_path):\n    {TEST}", "takes tmp_path, and there are no fixtures"),
        (f"import pytest\n@pytest.mark.skip\ndef test_f():\n    {TEST}", "use pytest.mark.skip"),
        (f"class Mine(Base): pass\n{TEST}", "derives from the solution's"),
        ([{"input": "", "output": "x" * (2**20 + 1)}], "longer than spec.sandbox.maxOutput"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_tests_are_refused_by_their_row_and_are_an_error_in_training(tests, problem):
    with pytest.raises(UserError, match=f"rows, row 2: for the reward code, .*{problem}"):
        scorer("code", rows=[{"tests": TEST}, {"tests": tests}])
    ((_, failure),) = scorer("code").scores({0: group("x = 1", tests=tests)}, 0, TrlTrainerState())[0][0]
    assert isinstance(failure, RewardFailure)
    assert problem in failure.summary


def test_a_set_without_tests_is_refused_once():
    with pytest.raises(UserError, match="code needs each row's tests in a column tests") as raised:
        scorer("code", rows=[{"prompt": "q", "checks": TEST}])
    assert len(raised.value.problems) == 1
