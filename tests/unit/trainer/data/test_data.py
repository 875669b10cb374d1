"""From rows of any layout to prompts, demonstrations and pairs."""

import json
import logging
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from nrl_api.errors import UserError
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data import validation
from nrl_trainer.data.tokenization import RowTokenizer
from nrl_trainer.preflight.data import DataChecks
from nrl_trainer.preflight.findings import Findings
from tests.support.common import spec, write_rows
from tests.support.trainer.rows import DPO, SFT, assistant, data_sets, marked, plain_tokenizer, user

TOKENIZER = plain_tokenizer()
BASE = plain_tokenizer(None)
ROWS = [{"question": "1+1?", "answer": "2"}, {"question": " é\u2028b ", "answer": "007", "level": 3}]
SYSTEM = {"role": "system", "content": "own"}
SHAREGPT = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]
HH = "\n\nHuman: hi\n\nAssistant: a\n\nHuman: b\n\nAssistant: "


@pytest.fixture
def file(tmp_path):
    return tmp_path / "rows.jsonl"


@pytest.mark.parametrize(
    ("row", "tokenizer", "data", "expected"),
    [
        ({"prompt": "hi"}, TOKENIZER, {}, "<s>u:hi</s>a:"),
        ({" QUESTION ": "hi"}, TOKENIZER, {}, "<s>u:hi</s>a:"),
        ({"Ask": "hi"}, TOKENIZER, {"columns": {"prompt": "ask"}}, "<s>u:hi</s>a:"),
        ({"prompt": "hi"}, TOKENIZER, {"systemPrompt": "be"}, "<s>s:be</s>u:hi</s>a:"),
        ({"prompt": [SYSTEM, user("hi")]}, TOKENIZER, {"systemPrompt": "be"}, "<s>s:own</s>u:hi</s>a:"),
        ({"prompt": "hi", "System": "own"}, TOKENIZER, {"systemPrompt": "be"}, "<s>s:own</s>u:hi</s>a:"),
        ({"prompt": "hi", "system": ""}, TOKENIZER, {"systemPrompt": "be"}, "<s>s:be</s>u:hi</s>a:"),
        ({"prompt": "hi"}, TOKENIZER, {"replyPrefix": "so"}, "<s>u:hi</s>a:so"),
        ({"conversations": SHAREGPT}, TOKENIZER, {}, "<s>u:hi</s>a:"),
        ({"prompt": "hi"}, BASE, {}, "<s>hi"),
        ({"prompt": "<s>hi"}, BASE, {"replyPrefix": " so"}, "<s>hi so"),
        ({"prompt": [user("hi")]}, BASE, {}, "<s>hi"),
    ],
)
def test_a_prompt_has_its_special_tokens_once(file, row, tokenizer, data, expected):
    (prompt,) = data_sets(write_rows(file, [row]), None, tokenizer, **data).prompts.take(0, 1)
    assert tokenizer.decode(prompt.tokens) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "hi", "completion": "yo"},
        {"Question": "hi", "ANSWER": "yo"},
        {"input": "hi", "output": "yo"},
        {"instruction": "hi", "input": "", "output": "yo", "chosen": "no", "text": "all of it"},
        {"prompt": [user("hi")], "completion": [assistant("yo")]},
        {"prompt": "hi", "chosen": [user("hi"), assistant("yo")]},
        {"messages": [user("hi"), assistant("yo", tool_calls=None)]},
        {"messages": [user("hi"), assistant("yo")], "prompt": "hi", "answer": "the gist"},
        {"messages": json.dumps([user("hi"), assistant("yo")])},
        {"messages": repr([user("hi"), assistant("yo")])},
        {"messages": [user([{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]), assistant("yo")]},
        {"conversations": SHAREGPT},
        {"Messages": [{"Role": " User", "Content": "hi"}, assistant("yo")]},
    ],
)
def test_every_layout_gives_the_same_demonstration(file, row):
    (example,) = data_sets(write_rows(file, [row]), SFT).examples.take(0, 1)
    assert [marked(TOKENIZER, sample) for sample in example.samples] == ["<s>u:hi</s>a:[yo</s>]"]


@pytest.mark.parametrize(
    ("row", "tokenizer", "columns", "expected"),
    [
        ({"text": "a b"}, TOKENIZER, None, "<s>[a b</s>]"),
        ({"body": "<s>a b</s>", "prompt": "a"}, TOKENIZER, {"text": "body"}, "<s>[a b</s>]"),
        ({"prompt": "1+1:", "completion": 2}, BASE, None, "<s>1+1:[2</s>]"),
        ({"q": "hi", "a": 0, "output": "no"}, TOKENIZER, {"prompt": "q", "answer": "a"}, "<s>u:hi</s>a:[0</s>]"),
        ({"conversations": SHAREGPT, "better": "ho"}, TOKENIZER, {"reply": "better"}, "<s>u:hi</s>a:[ho</s>]"),
        (
            {"prompt": [user("a"), assistant("b"), user("c")], "response": "d"},
            TOKENIZER,
            None,
            "<s>u:a</s>a:b</s>u:c</s>a:[d</s>]",
        ),
        (
            {"messages": [assistant("a"), user("b"), assistant("c", weight=0), user("d"), assistant("e"), user("f")]},
            TOKENIZER,
            None,
            "<s>a:a</s>u:b</s>a:c</s>u:d</s>a:[e</s>]u:f</s>",
        ),
    ],
)
def test_what_is_learned(file, row, tokenizer, columns, expected):
    (example,) = data_sets(write_rows(file, [row]), SFT, tokenizer, columns=columns).examples.take(0, 1)
    assert marked(tokenizer, example.samples[0]) == expected


def test_alpacas_input_follows_its_instruction(file):
    (prompt,) = data_sets(write_rows(file, [{"instruction": "add", "input": 12, "output": "3"}])).prompts.take(0, 1)
    assert (prompt.content, prompt.columns["answer"]) == ("add\n\n12", "3")


@pytest.mark.parametrize(
    ("row", "tokenizer", "lead"),
    [
        ({"prompt": "hi", "chosen": "yo", "rejected": "ya"}, TOKENIZER, "<s>u:hi</s>a:["),
        ({"prompt": "hi", "Chosen": "yo", "Rejected": "ya"}, BASE, "<s>hi["),
        ({"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": "ya"}, TOKENIZER, "<s>u:hi</s>a:["),
        (
            {
                "prompt": "hi",
                "chosen": [user("hi"), assistant("a"), user("b"), assistant("yo")],
                "rejected": [user("hi"), assistant("a"), user("b"), assistant("ya")],
            },
            TOKENIZER,
            "<s>u:hi</s>a:a</s>u:b</s>a:[",
        ),
        ({"chosen": HH + "yo", "rejected": HH + "ya"}, TOKENIZER, "<s>u:hi</s>a:a</s>u:b</s>a:["),
        ({"chosen": "i say yo", "rejected": "i say ya"}, TOKENIZER, "<s>i say[ "),
    ],
)
def test_a_pairs_prompt_is_given_or_implied(file, row, tokenizer, lead):
    (pair,) = data_sets(write_rows(file, [row]), DPO, tokenizer).examples.take(0, 1)
    assert [marked(tokenizer, sample) for sample in pair.samples] == [f"{lead}yo</s>]", f"{lead}ya</s>]"]


def test_rewards_get_every_column_and_the_answer_as_text(file):
    rows = [{"Problem": "a", "solution": "long", "Final_Answer": answer} for answer in (18, "18", 1e-7, "007", [1])]
    prompts = data_sets(eval=[{"path": str(write_rows(file, rows))}], path=file).eval_prompts["test"].take(0, 5)
    assert [prompt.columns["answer"] for prompt in prompts] == ["18", "18", "1e-07", "007", [1]]
    named = {"Problem": "a", "problem": "a", "solution": "long", "Final_Answer": "18", "final_answer": "18"}
    assert prompts[0].columns == prompts[1].columns == named | {"answer": "18"}


def test_a_conversations_last_turn_is_its_answer(file):
    (prompt,) = data_sets(write_rows(file, [{"conversations": SHAREGPT}])).prompts.take(0, 1)
    assert (prompt.content, prompt.columns["answer"]) == ([user("hi")], "yo")


@pytest.mark.parametrize("saved", [lambda value: value, json.dumps], ids=["nested", "as-text"])
def test_verls_layout(file, saved):
    nested = {"prompt": [user("hi")], "reward_model": {"style": "rule", "ground_truth": 7}, "extra_info": {"at": 1}}
    row = {name: saved(value) for name, value in nested.items()} | {"data_source": "sums", "question": "hi"}
    (prompt,) = data_sets(write_rows(file, [row])).prompts.take(0, 1)
    assert prompt.content == [user("hi")]
    assert [prompt.columns[name] for name in ("answer", "data_source", "extra_info")] == [7, "sums", {"at": 1}]


@pytest.mark.parametrize(
    ("row", "kind", "words"),
    [
        ({"answer": "1"}, None, "question must be text"),
        ({"question": " "}, None, "question must be text"),
        ({"question": [5]}, None, "question must be text"),
        ({"question": "\ud800"}, None, "surrogates"),
        ({"question": [assistant("2")]}, None, "only the assistant's"),
        ({"question": [{"role": "usr", "content": "a"}]}, None, "message 1 of question has the role 'usr'"),
        ({"question": [user([{"type": "audio"}])]}, None, "a part that is not text"),
        ({"question": '[{"role": "user", "content": "a"'}, None, "question is not valid JSON"),
        ({"question": "a", "tools": [{"name": "add"}]}, None, "leaves the tools out"),
        ({"question": [user("a"), assistant("", tool_calls=[{"name": "add"}])]}, SFT, "tool calls out"),
    ],
)
def test_a_bad_row_is_named_by_its_line(file, row, kind, words):
    with pytest.raises(UserError, match=rf"rows\.jsonl:3: .*{words}"):
        data_sets(write_rows(file, [*ROWS, row]), kind)


@pytest.mark.parametrize(
    ("rows", "settings", "words"),
    [
        ([], {}, "has no rows"),
        ([{"text": "a"}], {}, "columns.prompt: no column has a usual name; choose from text"),
        ([{"prompt": "a", "question": "b"}], {}, "could be prompt or question"),
        (ROWS, {"columns": {"prompt": "questoin"}}, "did you mean question?"),
        (ROWS, {"columns": {"chosen": "answer"}}, "columns.chosen: this run reads the set as prompts"),
        (ROWS, {"kind": DPO}, "columns.rejected: no column has a usual name"),
        ([{"prompt": "a"}], {"kind": SFT}, "no completion to learn; name its column in spec.data.train.columns.reply"),
        ([{"ask": "a", "chosen": "b", "rejected": "c"}], {"kind": DPO}, "so they imply no prompt"),
        ([{"prompt": "a", "chosen": "b", "rejected": "b"}], {"kind": DPO}, "0 rows; dropped: 1 for equal sides"),
        (ROWS, {"maxPromptTokens": 5}, "maxPromptTokens: every prompt has more than 5 tokens"),
        (ROWS, {"context": 256}, "maxNewTokens: leaves no room for a prompt"),
        (ROWS, {"context": 517}, "maxNewTokens: every prompt has more than 5 tokens"),
        (ROWS, {"maxPromptTokens": 10, "overlong": "fail"}, "rows.jsonl:2: prompt too long: it has 11 tokens"),
        (ROWS, {"tokenizer": BASE, "systemPrompt": "be"}, "systemPrompt: the model has no chat template"),
        ([{"prompt": [SYSTEM, user("a")]}], {"tokenizer": BASE}, "rows.jsonl:1: the model has no chat template"),
    ],
)
def test_data_that_cannot_be_used(file, rows, settings, words):
    with pytest.raises(UserError) as error:
        data_sets(write_rows(file, rows), **settings)
    assert words in str(error.value)


@pytest.mark.parametrize("name", ["add_generation_prompt", "tokenize", "messages", "chat_template"])
def test_our_own_arguments_cannot_be_overridden(name):
    with pytest.raises(ValidationError, match="cannot be given here"):
        spec(data={"templateArgs": {name: False}})


def test_every_sets_problems_show_at_once_also_without_a_tokenizer(file, tmp_path):
    sets = [
        {"name": "a", "path": str(tmp_path / "absent.jsonl")},
        {"name": "b", "path": str(write_rows(file, [*ROWS, {"question": [5]}])), "columns": {"answer": "anser"}},
        {"name": "c", "path": str(file), "columns": {"prompt": "questoin"}},
    ]
    findings = Findings()
    checks = DataChecks(spec(data={"train": None, "mixture": sets}), CodeSnapshot(), findings, None)
    checks.read(print)
    assert checks.render(None, None) is None
    assert checks.answer_columns == {"mixture[1]": None, "mixture[2]": "answer"}
    with pytest.raises(UserError) as error:
        findings.raise_if_any()
    expected = ("absent.jsonl", "[1].columns.answer", "[2].columns.prompt", "rows.jsonl:3")
    assert all(words in line for words, line in zip(expected, error.value.problems, strict=True))


def test_the_checks_of_data_import_without_torch():
    code = "import sys, nrl_trainer.preflight.data; sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("overlong", "kept", "logged"),
    [
        ("drop", [["[b</s>]", "[c</s>]"]], "1 row; dropped: 2 for conversation too long, 1 for prompt too long, 1"),
        ("truncate", [["[b</s>]", "[c</s>]"], ["[bcde]", "[c</s>]"]], "2 rows, 1 of them truncated; dropped: 2 for eq"),
    ],
)
def test_overlong_rows_follow_the_policy_and_are_counted(file, caplog, overlong, kept, logged):
    sides = [("a", "b", "c"), ("a", "bcdefg", "c"), ("a", "bcdef", "bcdeg"), ("aa", "b", "c"), ("a", "b", "b")]
    write_rows(file, [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in sides])
    with caplog.at_level(logging.INFO):
        pairs = data_sets(file, DPO, maxPromptTokens=7, context=11, overlong=overlong).examples
    texts = [
        [marked(TOKENIZER, side).removeprefix("<s>u:a</s>a:") for side in pair.samples]
        for pair in pairs.take(0, len(pairs))
    ]
    assert sorted(texts) == kept
    assert f"data.train: {logged}" in caplog.text


def test_each_pass_has_every_kept_row_once_and_a_cursor_finds_its_place(file):
    write_rows(file, [{"prompt": "a" * (7 * index % 20 + 1)} for index in range(20)])
    rows, again, other = (data_sets(file, maxPromptTokens=16, seed=seed).prompts for seed in (0, 0, 1))
    seen = [len(prompt.content) for prompt in rows.take(0, 20)]
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(1, len(rows) + 1))
    assert seen[:10] != seen[10:]
    assert again.take(7, 6) == rows.take(0, 20)[7:13] != other.take(7, 6)


def test_each_set_is_read_for_its_own_use(file, tmp_path):
    write_rows(file, [{"question": "a" * length, "answer": "b"} for length in (3, 30, 1, 2, 4)])
    other = {"path": str(write_rows(tmp_path / "other.jsonl", [{"question": "c", "answer": "d"}]))}
    settings = {"kind": {"warmUp": {"steps": 1}}, "maxPromptTokens": 16, "replyPrefix": "so", "warmUp": other}
    sets = data_sets(file, eval=[{"name": "held", "path": str(file), "maxRows": 3}], **settings)
    held_out = sets.eval_prompts["held"]
    assert [(prompt.content, prompt.field) for prompt in held_out.take(0, len(held_out))] == [
        ("a" * length, "eval[0]") for length in (3, 1, 2)
    ]
    (example,) = sets.warm_up.take(0, 1)
    assert (marked(TOKENIZER, example.samples[0]), example.field) == ("<s>u:c</s>a:[d</s>]", "warmUp")
    assert sets.fingerprint == data_sets(file, eval=[other], **settings).fingerprint
    assert sets.fingerprint != data_sets(file, **settings | {"warmUp": {"path": str(file)}}).fingerprint


def test_a_mixture_follows_its_weights_whatever_the_sizes(tmp_path):
    def source(name, size, weight):
        path = write_rows(tmp_path / f"{name}.jsonl", [{"prompt": f"{name}{index}"} for index in range(size)])
        return {"name": name, "path": str(path), "weight": weight}

    rows = data_sets(mixture=[source("a", 3, 0.3), source("b", 20, 0.1)]).prompts
    taken = rows.take(0, 80)
    assert len(rows) == 23
    assert [prompt.field for prompt in taken].count("mixture[0]") == 60
    assert "".join(prompt.content[0] for prompt in taken) == "aaba" * 20
    assert len({prompt.content for prompt in taken}) == 23
    assert rows.take(13, 9) == taken[13:22]


def test_a_later_start_skips_the_pass_unless_something_changed(file, tmp_path, monkeypatch):
    write_rows(file, [{"prompt": "a" * length} for length in (20, 1, 20, 20, 2, 3)])
    passes = []
    tokenize = RowTokenizer.tokenize
    monkeypatch.setattr(RowTokenizer, "tokenize", lambda *arguments: passes.append(1) or tokenize(*arguments))

    def start(tokenizer=TOKENIZER, **data):
        passes.clear()
        rows = data_sets(file, None, tokenizer, cache=tmp_path / "cache", **{"maxPromptTokens": 9} | data).prompts
        return len(passes), sorted(len(prompt.content) for prompt in rows.take(0, len(rows)))

    assert [start(), start()] == [(1, [1, 2, 3]), (0, [1, 2, 3])]
    for saved in (tmp_path / "cache").glob("validation-*"):
        saved.write_bytes(saved.read_bytes()[:-4])
    assert start() == (1, [1, 2, 3])
    assert start(maxPromptTokens=8) == start(replyPrefix="a") == (1, [1, 2])
    assert start(plain_tokenizer("1234567{{ messages[0].content }}")) == (1, [1, 2])
    write_rows(file, [{"prompt": "a" * length} for length in (1, 20, 20, 20, 2, 3)])
    assert start() == (1, [1, 2, 3])


def test_the_cached_pass_depends_on_the_code_in_every_subfolder():
    package = Path(validation.__file__).parent
    hashed = set(validation._source_files())
    assert {package / "tokenization.py", package / "chat/turns.py", package / "readers/formats/csv_rows.py"} <= hashed
