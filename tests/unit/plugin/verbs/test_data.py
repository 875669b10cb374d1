"""`kubectl nrl data`, on a model that is only a tokenizer."""

import csv
import json
from functools import partial

import pytest

from tests.support.common import PROGRAM, manifest, write_manifest, write_rows
from tests.support.trainer.rows import byte_tokenizer, plain_tokenizer

ROWS = [
    {"question": "1+1?", "answer": 2, "level": "easy", "length": "short"},
    {"question": "a" * 40, "answer": "x", "level": "hard", "length": "long"},
    {"question": "22+2?", "answer": "24", "level": "easy", "length": "short"},
]
OFFLINE = ("--set", "rewards=null", "--set")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    plain_tokenizer().save_pretrained(folder / "plain")
    byte_tokenizer().save_pretrained(folder / "bytes")
    return folder


@pytest.fixture
def data(nrl, models, tmp_path):
    write_rows(tmp_path / "rows.jsonl", ROWS)
    sets = {"train": {"path": "rows.jsonl"}, "eval": [{"name": "held", "path": "rows.jsonl", "maxRows": 1}]}
    run = manifest(model={"name": str(models / "plain")}, data=sets | {"maxPromptTokens": 32})
    return partial(nrl, "data", "-f", write_manifest(tmp_path / "run.yaml", run))


def records(result):
    code, out, err = result
    assert (code, err) == (0, "")
    return [json.loads(line) for line in out.splitlines()]


def test_json_has_each_row_and_nothing_of_the_file(data, tmp_path):
    first, second, third = rows = records(data("-o", "json"))
    assert first == {
        "prompt": "<s>u:1+1?</s>a:",
        "length": 10,
        "answer": "2",
        "level": "easy",
        "columns.length": "short",
    }
    assert second["dropped"] == "prompt too long"
    assert second["length"] == 46
    assert third["answer"] == "24"
    with (tmp_path / "rows.csv").open("w", encoding="utf-16", newline="") as file:
        lines = [["LENGTH", "Level", "ANSWER", "Question"], [], *([*row.values()][::-1] for row in ROWS)]
        csv.writer(file, delimiter=";").writerows(lines)
    assert data("-o", "json", "--set", "data.train.path=rows.csv") == data("-o", "json")
    assert records(data("-o", "json", "--rows", 2)) == rows[:2]
    assert records(data("-o", "json", "--only", "held")) == rows[:1]


def test_json_has_the_completions(data, tmp_path):
    first = records(data("-o", "json", *OFFLINE, "algorithm.name=sft"))[0]
    assert first["prompt"] == "<s>u:1+1?</s>a:"
    assert first["reply"] == "2</s>"
    assert first["replyLength"] == 2
    write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "a", "chosen": "b", "rejected": side, "taskId": 1} for side in "cb"]
    )
    kept, equal = records(data("-o", "json", *OFFLINE, "algorithm.name=dpo"))
    assert kept["chosen"] == "b</s>"
    assert kept["rejectedLearned"] == ["c</s>"]
    assert kept["taskId"] == 1
    assert equal["dropped"] == "equal sides"


def test_the_preview_marks_what_is_learned_and_counts(data):
    code, out, err = data("--rows", 1, *OFFLINE, "algorithm.name=sft")
    assert (code, err) == (0, "")
    train, held = out.split("data.eval[0]: rows.jsonl")
    assert "│ <s>u:1+1?</s>a:⟦2</s>⟧" in train
    assert "22+2" not in train
    assert "2 rows; dropped: 1 for prompt too long\n  the first for prompt too long: rows.jsonl:2" in train
    assert ["prompt", "10", "10", "11", "11", "21"] in [line.split() for line in train.splitlines()]
    assert "dropped: none" in held


def test_a_column_that_the_model_never_sees_is_named_until_the_prompt_has_it(data, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"Body": "a box has 9 jars in it.", "Question": "so?", "Answer": 9}])
    code, out, err = data("-o", "json")
    assert code == 0
    assert json.loads(out)["prompt"] == "<s>u:so?</s>a:"
    assert err.startswith("warning: rows.jsonl:1: the model never sees the text in the column Body")
    settings = ('data.train.promptTemplate="{Body} {Question}"', "model.chatTemplate=none")
    (record,) = records(data("-o", "json", *(word for setting in settings for word in ("--set", setting))))
    assert record["prompt"] == "<s>a box has 9 jars in it. so?"


def test_a_rows_text_cannot_steer_the_terminal(data, models, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"question": "\x1b[2J\rforged", "note\x07": "\x9b"}])
    for form in ((), ("-o", "json")):
        code, out, _ = data("--set", f"model.name={models / 'bytes'}", "--set", "data.maxPromptTokens=99", *form)
        assert code == 0
        assert set(out) & set("\x1b\r\x07\x9b") == set()
        assert "\nforged" not in out
        assert "forged" in out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--only", "hled"), "did you mean held?"),
        (("--set", "data.train.columns.prompt=questoin"), "did you mean question?"),
        (("--set", "data.maxPromptTokens=2"), "every prompt has more than 2 tokens"),
        (("--set", "model.name=./absent"), "there is no folder"),
    ],
)
def test_a_problem_is_one_line(data, arguments, words):
    code, _, err = data(*arguments)
    assert code == 1, err
    assert err.count("\n") == 1, err
    assert words in err, err


def test_a_program_has_no_rows(nrl, tmp_path):
    code, _, err = nrl("data", "-f", write_manifest(tmp_path / "run.yaml", manifest(**PROGRAM)))
    assert code == 1
    assert "names no data set" in err
