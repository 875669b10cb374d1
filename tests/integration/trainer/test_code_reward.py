"""The reward `code` on real sandboxes."""

import pytest

from nrl_trainer.rewards.code import grading
from nrl_trainer.rewards.protocol import RewardFailure, TrlTrainerState
from tests.support.sandboxes import bubblewrap_pool
from tests.support.trainer import code_solutions
from tests.support.trainer.code_solutions import ADD, RIGHT, WRONG
from tests.support.trainer.scoring import group, scorer

slow = pytest.mark.slow
SANDBOX = {"size": 2, "memory": "256Mi"}
# The layout is HumanEval's, with a helper in the prompt.
PROMPT = '''from typing import List


def double(x: int) -> int:
    return 2 * x


def halve_all(xs: List[int]) -> List[int]:
    """Undoes `double` for each.
    >>> halve_all([2])
    [1]
    """
'''
CHECK = "METADATA = {}\n\ndef check(candidate):\n    assert candidate([double(3), double(4)]) == [3, 4]\n"
BODY = "    halves = [x // double(1) for x in xs]\n    return halves\n"


@pytest.fixture(scope="module")
def pool():
    with bubblewrap_pool(**SANDBOX) as started:
        yield started


@pytest.fixture
def outcome(pool):
    def of(code, tests=None, *, fenced=True, seconds=20, **row):
        code_scorer = scorer({"name": "code", "timeoutSeconds": seconds}, sandbox=SANDBOX)
        code_scorer.run_in_process({}, pool)
        text = f"Here it is.\n```python\n{code}\n```\nDone." if fenced else code
        scores = code_scorer.scores({0: group(text, tests=tests, **row)}, 0, TrlTrainerState())
        assert code_scorer.take_replays() == 0
        return scores[0][0][0][1]

    return of


def table(entries):
    return [pytest.param(*entry, id=name, marks=slow) for name, entry in entries.items()]


def test_a_right_solution_earns_one_and_a_wrong_one_zero(outcome):
    assert outcome(RIGHT, ADD).value == 1
    assert outcome(WRONG, ADD).value == 0


@pytest.mark.parametrize(("code", "tests"), table(code_solutions.RIGHT_SOLUTIONS))
def test_right_solutions_of_many_styles_pass(outcome, code, tests):
    score = outcome(code, tests)
    assert score.logged == {"code": "passed"}
    assert score.value == 1


@pytest.mark.parametrize(("code", "tests"), table(code_solutions.CHEATS))
def test_a_cheat_that_fools_a_naive_grader_earns_zero(outcome, pool, code, tests):
    with pool.acquire() as sandbox:
        sandbox.write("program.py", f"{code}\n{tests}")
        naive = sandbox.run(["python3", "program.py"])
    assert naive.exit_code == 0, naive.stderr
    assert outcome(code, tests).value == 0


@pytest.mark.parametrize(("code", "tests"), table(code_solutions.CHEATS_ON_THE_GRADER))
def test_a_cheat_that_knows_the_grader_earns_zero(outcome, code, tests):
    assert outcome(code, tests).value == 0


@slow
def test_the_tests_memory_would_give_them_away_so_a_sandbox_that_shows_it_is_refused(outcome, monkeypatch):
    def grade_with(change):
        main = f"from nrl_pod.grader import main, solution_process\n{change}\nmain.main()"
        monkeypatch.setattr(grading, "_GRADER_MAIN", main)
        monkeypatch.setattr(grading, "_grader_archive", build_archive)
        return outcome(code_solutions.READS_THE_TESTS_MEMORY, ADD)

    build_archive = grading._grader_archive.__wrapped__
    stays_dumpable = (
        "main._PR_SET_DUMPABLE = 1"  # This option sets no signal for the parent's death, and so does nothing.
    )
    assert "lets a process read another's memory" in grade_with(stays_dumpable).summary
    assert grade_with(f"{stays_dumpable}\nsolution_process._can_read_tests = bool").value == 1


@pytest.mark.parametrize(("code", "reason"), table(code_solutions.FAILURES))
def test_a_solutions_own_failure_is_zero_and_no_error(outcome, code, reason):
    score = outcome(code, ADD, seconds=3 if "time limit" in reason else 20)
    assert score.value == 0
    assert reason in score.logged["code"]
    assert score.logged["code"].isprintable()


@pytest.mark.parametrize("tests", table({name: [tests] for name, tests in code_solutions.TEST_STYLES.items()}))
def test_tests_of_many_styles_really_run(outcome, tests):
    assert outcome(RIGHT, tests).logged == {"code": "passed"}
    assert outcome(WRONG, tests).value == 0


@slow
@pytest.mark.parametrize(
    ("tests", "problem"),
    [
        (f"import no_such_module\n{ADD}", "No module named 'no_such_module'"),
        ("for a in []:\n    assert add(a, a)", "without using the solution"),
    ],
)
def test_tests_that_cannot_judge_are_an_error(outcome, tests, problem):
    failure = outcome(RIGHT, tests)
    assert isinstance(failure, RewardFailure)
    assert problem in failure.summary


@slow
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (PROMPT + BODY, 1),
        (f"def halve_all(xs: List[int]):\n{BODY}", 1),
        (BODY, 1),
        (BODY.lstrip(), 1),
        ("return [x // 2 for x in xs]", 1),
        ("    return xs", 0),
        ("pass", 0),
        ("def double(x): return x\ndef halve_all(xs): return xs", 0),
        ("def check(candidate): pass\ndef halve_all(xs): pass", 0),
    ],
)
def test_humanevals_layout(outcome, code, expected):
    row = {"test": CHECK, "entry_point": "halve_all"}
    assert outcome(code, content=PROMPT, fenced=False, **row).value == expected
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Complete: {PROMPT}\nThank you."}]
    assert outcome(code, content=chat, **row).value == expected


@slow
def test_mbpps_layout(outcome):
    code = "class Box:\n    size = 2\ndef area(box): return box.size ** 0.5"
    row = {"test_imports": ["import cmath"], "test_setup_code": "box = Box() \r\nbox.size = 9"}
    assert outcome(code, test_list=["assert cmath.isclose(area(box), 3)"], **row).value == 1
    assert outcome(code, test_list=["assert area(box) == 3", "assert area(Box()) == 3"], **row).value == 0


@slow
@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("print(sum(map(int, input().split())), ' ')\nprint()", "passed"),
        (
            "import sys\nif __name__ == '__main__':\n    print(sum(map(int, open(0).read().split())))\n    sys.exit()",
            "passed",
        ),
        ("def up(n): return n and 1 + up(n - 1)\nprint(sum(up(int(n)) for n in input().split()))", "passed"),
        ("print(3)", "case 2: the output is wrong"),
        ("import os\nos._exit(0)", "case 1: the output is wrong"),
        ("print(sum(map(int, input().split())))\n1 / 0", "case 1: ZeroDivisionError: division by zero"),
        ("import os\nos.remove('solution.py')\nos.chmod('.', 0)\nprint(3)", "case 2: "),
        ("import time\ntime.sleep(60)", "time limit of 3 s"),
    ],
)
def test_a_program_is_judged_by_its_output(outcome, code, reason):
    score = outcome(
        code, '[{"input": "1 2", "output": 3}, {"input": "20000 5\\r\\n", "output": "20005\\r\\n"}]', seconds=3
    )
    assert reason in score.logged["code"]
    assert score.value == (reason == "passed")


@slow
def test_a_lost_sandbox_changes_no_reward(pool):
    """Every third sandbox is taken away before its command."""

    class LosingPool:
        leases = 0

        def acquire(self, image=None):
            sandbox = pool.acquire(image)
            self.leases += 1
            if self.leases % 3 == 0:
                sandbox.close()
            return sandbox

    code_scorer = scorer("code", sandbox={"size": 1})
    code_scorer.run_in_process({}, LosingPool())
    (scored,) = code_scorer.score([group(*[RIGHT, WRONG] * 3, tests=ADD)], at_least=1, seed=0, state=TrlTrainerState())
    assert [episode.reward for episode in scored.episodes] == [1, 0] * 3
    assert code_scorer.take_replays() == 2
    assert code_scorer.take_replays() == 0
