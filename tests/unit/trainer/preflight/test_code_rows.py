"""Data for the reward `code`, as the preflight reads it and as an evaluation counts it."""

import pytest

from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.conversations.row_parser import parse_row
from nrl_trainer.preflight.data import DataChecks
from nrl_trainer.preflight.findings import Findings
from nrl_trainer.rewards.code.row_tests import read_tests
from nrl_trainer.rewards.pass_criterion import PassCriterion
from tests.support.common import spec
from tests.support.trainer import data_files

TASK = "Write a function to add {two} numbers."
TESTS = ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]
FULL = {"text": TASK, "code": "...", "task_id": 1, "test_setup_code": "", "test_list": TESTS}
SANITIZED = {"task_id": 1, "prompt": TASK, "code": "...", "test_imports": [], "test_list": TESTS}


def first_row(path, reward="code", **fields):
    """Returns its prompt and its columns."""
    run = spec(rewards=[{"name": reward}], data={"train": {"path": str(path), **fields}})
    findings = Findings()
    checks = DataChecks(run, CodeSnapshot(), findings, None)
    checks.read(lambda _: None)
    findings.raise_if_any()
    row = checks.tables["train"].rows[0]
    return parse_row(row, checks._roles["train"], "train", has_template=True).content, row


def written(folder, row, suffix="jsonl"):
    contents = getattr(data_files, f"as_{suffix}")([row])
    path = folder / f"tasks.{suffix}"
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("row", [FULL, SANITIZED])
def test_mbpps_prompt_shows_the_first_test_and_all_are_run(tmp_path, row, suffix):
    prompt, columns = first_row(written(tmp_path, row, suffix))
    assert prompt == f"{TASK}\nYour code should pass this test:\n{TESTS[0]}"
    assert read_tests(columns, prompt).sources == TESTS


def test_the_prompt_stays_as_it_is_with_another_reward_a_template_or_messages(tmp_path):
    path = written(tmp_path, SANITIZED)
    assert first_row(path, reward="length")[0] == TASK
    assert first_row(path, promptTemplate="Do: {prompt}")[0] == f"Do: {TASK}"
    messages = [{"role": "user", "content": TASK}]
    assert first_row(written(tmp_path, SANITIZED | {"prompt": messages}))[0] == messages


def test_code_decides_whether_a_completion_passes():
    run = spec(rewards=[{"name": "own:style", "weight": 2}, {"name": "code"}], data={"eval": [{"path": "a/b"}]})
    assert PassCriterion.of(run.data.eval[0], run).labels == ["code"]
