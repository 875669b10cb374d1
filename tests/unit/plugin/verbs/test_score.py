"""`kubectl nrl score`."""

import json
import sys

import pytest

from kubectl_nrl.main import run
from tests.support.common import manifest, tiny_tokenizer, write_manifest
from tests.support.sandboxes import install_bubblewrap

CODE = """
def shouts(completions, prompts, **_):
    print("checking")
    return [{"score": text.isupper(), "asked": len(prompt)} for text, prompt in zip(completions, prompts)]
def inverse(completions, level, **_): return [1 / value for value in level]
def compute_score(data_source, solution_str, ground_truth): return solution_str == ground_truth["city"]
def measured(solution_str, sandbox): return int(sandbox.run("wc -c", solution_str).stdout)
"""
JUDGE = {"name": "judge", "prompt": "{reply}"}


@pytest.fixture
def score(tmp_path, monkeypatch, capsys):
    """Gives the exit code, the output and the errors. The project is in another folder than the completions."""
    (project := tmp_path / "project").mkdir()
    (project / "grading.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def scored(rows, rewards, *flags, **changes):
        write_manifest(project / "run.yaml", manifest(rewards=rewards, **changes))
        (tmp_path / "done.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        code = run(["score", "-f", "project/run.yaml", "--completions", "done.jsonl", *flags])
        out, err = capsys.readouterr()
        return code, list(map(json.loads, out.splitlines())) if "json" in flags else out, err

    yield scored
    sys.modules.pop("grading", None)


def test_each_row_gets_its_reward_and_the_parts(score):
    rows = [{"completion": text, "answer": "#### 7"} for text in ("<think>5?</think>7", "8", "")]
    code, results, _ = score(rows, [{"name": "math"}, {"name": "format", "weight": 0.5}], "-o", "json")
    assert code == 0
    assert results == [
        {"reward": 1.5, "parts": {"math": 1, "format": 1}},
        {"reward": 0, "parts": {"math": 0, "format": 0}},
        {"reward": 0, "parts": {"math": 0, "format": 0}},
    ]


def test_the_table_ends_with_the_means(score):
    _, table, _ = score([{"completion": text, "answer": 7} for text in ("7", "8")], [{"name": "math", "weight": 2}])
    lines = [" ".join(line.split()) for line in table.splitlines()]
    assert lines == ["ROW REWARD math", "1 2 1", "2 0 0", "mean 1 0.5"]


def test_a_function_gets_the_prompts_and_its_prints_stay_out_of_the_results(score):
    rewards = [{"name": "grading:shouts", "label": "loud"}]
    _, results, errors = score([{"question": "Why?", "completion": "NO"}], rewards, "-o", "json")
    assert results == [{"reward": 1, "parts": {"loud": 1, "loud.asked": 4}}]
    assert "checking" in errors


@pytest.mark.parametrize("column", ["gold", "answer"])
def test_the_answer_is_in_the_column_that_the_manifest_names_or_where_samples_have_it(score, column):
    data = {"train": {"path": "org/data", "columns": {"prompt": "task", "answer": "gold"}}}
    _, results, _ = score([{"completion": "7", column: "7"}], [{"name": "exact"}], "-o", "json", data=data)
    assert results[0]["reward"] == 1


def test_verls_rows_and_a_completion_in_messages(score):
    row = {"completion": [{"role": "assistant", "content": "Rome"}], "reward_model": {"ground_truth": {"city": "Rome"}}}
    _, results, _ = score([row], [{"name": "grading:compute_score"}], "-o", "json")
    assert results[0]["reward"] == 1


def test_a_set_with_rewards_of_its_own(score):
    data = {"eval": [{"name": "form", "path": "org/test", "rewards": [{"name": "format"}]}]}
    _, results, _ = score([{"completion": "7"}], [{"name": "math"}], "--only", "form", "-o", "json", data=data)
    assert results == [{"reward": 0, "parts": {"format": 0}}]


def test_length_counts_the_given_ids_or_else_those_of_the_models_tokenizer(score, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained(tmp_path / "model")
    changes = {"model": {"name": str(tmp_path / "model")}, "rollout": {"maxNewTokens": 100}}
    _, from_ids, _ = score(
        [{"completion": "a", "completion_ids": [1] * 25}], [{"name": "length"}], "-o", "json", **changes
    )
    _, counted, _ = score([{"completion": "one two"}], [{"name": "length"}], "-o", "json", **changes)
    assert from_ids[0]["reward"] == -0.25
    assert counted[0]["reward"] == -len(tokenizer.encode("one two", add_special_tokens=False)) / 100


@pytest.mark.parametrize("ids", ["1 2", ["a"], [-1], [2**31]])
def test_completion_ids_must_be_token_ids(score, ids):
    code, _, errors = score([{"completion": "a", "completion_ids": ids}], [{"name": "length"}])
    assert code == 1
    assert "completion_ids must be a list of token ids" in errors


def test_a_row_on_which_a_reward_fails_has_no_reward_and_fails_the_command(score):
    rows = [{"completion": "a", "level": level} for level in (0, 2, 0)]
    code, results, errors = score(rows, [{"name": "grading:inverse", "label": "inverse"}], "-o", "json")
    assert code == 1
    assert [result["reward"] for result in results] == [None, 0.5, None]
    assert results[0]["errors"] == {"inverse": "ZeroDivisionError: division by zero"}
    assert "failed on 2 of 3 rows" in errors


@pytest.mark.parametrize(
    ("rows", "reward", "words"),
    [
        ([{"completions": "7", "answer": "7"}], {"name": "math"}, "no column completion; did you mean completions?"),
        ([{"completion": "7"}], {"name": "math"}, "the reward math needs answers"),
        ([{"completion": "7"}], {"name": "grading:shouts"}, "takes prompts"),
        ([{"completion": "7"}], {"name": "grading:inverse"}, "takes level, which the data does not have"),
        ([{"completion": {"a": 1}}], {"name": "format"}, "completion must be text"),
        ([], {"name": "format"}, "has no rows"),
        ([{"completion": "7"}], JUDGE, "asks an auxiliary model"),
    ],
)
def test_what_cannot_be_scored_is_refused(score, rows, reward, words):
    changes = {"auxiliaryModels": [{"name": "teacher", "model": "org/teacher"}]} if reward is JUDGE else {}
    code, out, errors = score(rows, [reward], **changes)
    assert (code, out) == (1, "")
    assert words in errors


def test_a_prompt_template_makes_the_prompt_that_rewards_get(score):
    data = {"train": {"path": "org/data", "promptTemplate": "{body} {question}"}}
    rows = [{"completion": "A", "body": "two jars", "question": "how many?"}]
    _, results, _ = score(rows, [{"name": "grading:shouts", "label": "loud"}], "-o", "json", data=data)
    assert results[0]["parts"]["loud.asked"] == len("two jars how many?")


@pytest.mark.slow
def test_code_and_a_function_with_a_sandbox_run_on_bubblewrap(score):
    install_bubblewrap()
    rows = [{"completion": f"```python\nf = lambda: {value}\n```", "tests": "assert f() == 1"} for value in (1, 22)]
    code, results, _ = score(rows, [{"name": "code"}, {"name": "grading:measured", "label": "bytes"}], "-o", "json")
    assert code == 0
    assert [result["parts"] for result in results] == [{"code": 1, "bytes": 27}, {"code": 0, "bytes": 28}]
    assert results[1]["extra"] == {"code": "AssertionError, in line 1 of a test"}


def test_without_bubblewrap_code_is_refused_with_the_remedy(score, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    code, _, err = score([{"completion": "f = 1", "tests": "assert f"}], [{"name": "code"}])
    assert code == 1
    assert "apt install bubblewrap" in err
    assert score([{"completion": "7", "answer": "7"}], [{"name": "exact"}], sandbox={})[0] == 0
