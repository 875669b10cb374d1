"""The layouts of other trainers are read as those read them, and what is left out gets a warning."""

import json
import logging
import re

import pytest

from nrl_api.errors import UserError
from tests.support.common import write_rows
from tests.support.trainer.data_files import as_csv
from tests.support.trainer.rows import (
    CHATML,
    DPO,
    SFT,
    assistant,
    byte_tokenizer,
    data_sets,
    marked,
    plain_tokenizer,
    user,
)

TOKENIZER = plain_tokenizer()
SWITCHED = byte_tokenizer(CHATML + "{{ '(no thinking)' if add_generation_prompt and enable_thinking is false }}")
CALL = {"name": "add", "arguments": {"a": 1}}
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
WRITTEN_CALL = f"<call>{json.dumps(CALL)}</call>"
SENTENCE = "a shelf holds 9 jars and a cook takes 4."


@pytest.fixture
def file(tmp_path):
    return tmp_path / "rows.jsonl"


def sides(file, row, kind=SFT, tokenizer=TOKENIZER, **data):
    (example,) = data_sets(write_rows(file, [row]), kind, tokenizer, **data).examples.take(0, 1)
    return [marked(tokenizer, sample) for sample in example.samples]


def prompts(file, tokenizer=TOKENIZER, source=None, **data):
    """Returns the prompts in the file's order."""
    rows = data_sets(file, None, tokenizer, eval=[{"path": str(file), **(source or {})}], **data).eval_prompts["test"]
    return rows.take(0, len(rows))


def parts(*kinds_and_values):
    return [{"type": kind, "value": value} for kind, value in kinds_and_values]


@pytest.mark.parametrize(
    "flag",
    [{"weight": 0}, {"loss": False}, {"loss": 0}, {"loss_scale": 0.0}, {"loss_weight": 0.0}, {"step_loss_mask": 0}],
)
def test_a_turn_with_a_loss_flag_is_not_learned(file, flag):
    row = {"messages": [user("a"), assistant("b", **flag), user("c"), assistant("d", **dict.fromkeys(flag, 1))]}
    assert sides(file, row) == ["<s>u:a</s>a:b</s>u:c</s>a:[d</s>]"]


def test_a_column_may_have_a_flag_for_each_message(file):
    row = {"messages": [user("a"), assistant("b"), user("c"), assistant("d")], "loss_mask": [0, 1, 0, 0]}
    assert sides(file, row) == ["<s>u:a</s>a:[b</s>]u:c</s>a:d</s>"]


@pytest.mark.parametrize("column", ["label", "kto_tag", "loss"])
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_row_with_a_loss_flag_is_dropped_and_counted(tmp_path, caplog, column, suffix):
    rows = [
        {"prompt": "a", "completion": completion, column: flag} for completion, flag in (("bad", False), ("good", True))
    ]
    file = write_rows(tmp_path / f"rows.{suffix}", rows)
    if suffix == "csv":
        file.write_text(as_csv(rows))
    with caplog.at_level(logging.INFO):
        examples = data_sets(file, SFT).examples
    assert [marked(TOKENIZER, example.samples[0]) for example in examples.take(0, 2)] == ["<s>u:a</s>a:[good</s>]"] * 2
    assert "1 row; dropped: 1 for loss flag" in caplog.text


def test_a_label_beside_an_answer_is_no_loss_flag(file):
    assert sides(file, {"question": "a", "answer": "no", "label": False}) == ["<s>u:a</s>a:[no</s>]"]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "c", "output": "d", "history": [["a", "b"]]},
        {"query": "c", "response": "d", "History": "[['a', 'b']]"},
        {"prompt": "c", "completion": "d", "history": [user("a"), assistant("b")]},
        {"conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]},
        {"conversations": {"from": ["human", "gpt", "human", "gpt"], "value": ["a", "b", "c", "d"]}},
        {"messages": [user(parts(("text", "a"))), assistant(parts(("text", "b"))), user("c"), assistant("d")]},
    ],
)
def test_earlier_turns_in_any_layout(file, row):
    row |= {"system": "s"}
    assert sides(file, row) == ["<s>s:s</s>u:a</s>a:[b</s>]u:c</s>a:[d</s>]"]
    assert TOKENIZER.decode(prompts(file)[0].tokens) == "<s>s:s</s>u:a</s>a:b</s>u:c</s>a:"


def test_dollys_context_follows_its_instruction(file):
    assert sides(file, {"instruction": "a", "context": "b", "response": "c"}, tokenizer=byte_tokenizer()) == [
        "<|im_start|>user\na\n\nb<|im_end|>\n<|im_start|>assistant\n[c<|im_end|>]\n"
    ]


def test_trls_completion_follows_a_prompt_that_ends_with_the_assistants_turn(file):
    row = {"prompt": [user("a"), assistant("b")], "completion": [assistant("c")]}
    assert sides(file, row) == ["<s>u:a</s>a:b</s>a:[c</s>]"]


def test_a_context_that_is_the_completion_stays_out_of_the_prompt(file):
    assert sides(file, {"instruction": "a", "context": "b"}, columns={"reply": "context"}) == ["<s>u:a</s>a:[b</s>]"]


def test_a_lone_completion_is_plain_text(file):
    assert sides(file, {"messages": [assistant("a b")]}) == ["<s>[a b</s>]"]


EARLIER = [user("a"), assistant("b"), user("c")]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"messages": [*EARLIER, assistant("yo")], "rejected_response": "ya"}, None),
        ({"messages": [*EARLIER, assistant("yo")], "rejected_response": [assistant("ya")]}, None),
        ({"messages": [*EARLIER, assistant("yo")], "worse": "ya"}, {"chosen": "messages", "rejected": "worse"}),
        ({"messages": [*EARLIER, assistant("yo")], "rejected_messages": [*EARLIER, assistant("ya")]}, None),
        ({"chosen_messages": [*EARLIER, assistant("yo")], "rejected_messages": [*EARLIER, assistant("ya")]}, None),
        ({"query": "c", "history": [["a", "b"]], "response": "yo", "rejected_response": "ya"}, None),
    ],
)
def test_the_pairs_of_ms_swift_and_llama_factory(file, row, columns):
    lead = "<s>u:a</s>a:b</s>u:c</s>a:"
    assert sides(file, row, DPO, columns=columns) == [f"{lead}[yo</s>]", f"{lead}[ya</s>]"]


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                *(user("a"), assistant("so")),
                *[{"role": "tool_call", "content": json.dumps(CALL)}] * 2,
                *[{"role": "tool_response", "content": "2"}] * 2,
            ],
            "tools": json.dumps([{"type": "function", "function": ADD}]),
        },
        {
            "messages": [
                user("a"),
                assistant(parts(("text", "so"), *[("tool_call", json.dumps(CALL))] * 2)),
                *[{"role": "tool", "content": parts(("text", "2"))}] * 2,
            ],
            "tools": json.dumps([ADD]),
        },
        {
            "messages": [
                user("a"),
                assistant(
                    [{"type": "text", "text": "so"}, *[{"type": "tool_use", "name": "add", "input": {"a": 1}}] * 2]
                ),
                user([{"type": "tool_result", "content": "2"}] * 2),
            ],
            "tools": [{"name": "add", "input_schema": ADD["parameters"]}],
        },
        {
            "messages": [user("a"), assistant("so", tool_calls=[CALL] * 2), *[{"role": "tool", "content": "2"}] * 2],
            "metadata": {"tools": [{"type": "function", "function": ADD}]},
        },
    ],
    ids=["ms-swift", "llama-factory", "anthropic", "slime"],
)
def test_a_turn_with_two_calls_in_any_layout(file, row):
    tools = json.dumps([{"type": "function", "function": ADD}])
    assert sides(file, row, tokenizer=byte_tokenizer()) == [
        f"<|im_start|>tools\n{tools}<|im_end|>\n<|im_start|>user\na<|im_end|>\n"
        f"<|im_start|>assistant\n[so{WRITTEN_CALL * 2}<|im_end|>]\n" + "<|im_start|>tool\n2<|im_end|>\n" * 2
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("a"), assistant(parts(("reasoning", "hm"), ("text", "b")))]},
        {"messages": [user("a"), assistant([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "b"}])]},
        {"messages": [user("a"), assistant("<think>\nhm\n</think>\n\n"), assistant("b")]},
        {"question": "a", "reasoning": "hm", "answer": "b"},
    ],
)
def test_reasoning_as_a_part_a_message_or_a_column(file, row):
    (text,) = sides(file, row, tokenizer=byte_tokenizer())
    assert text.endswith("assistant\n[<think>\nhm\n</think>\n\nb<|im_end|>]\n")


def test_a_column_of_functions_gives_tools_only_if_they_are_schemas(file):
    write_rows(file, [{"prompt": "a", "functions": functions} for functions in ([ADD], [{"name": "main", "line": 3}])])
    texts = [byte_tokenizer().decode(prompt.tokens) for prompt in prompts(file, byte_tokenizer())]
    assert [text.startswith("<|im_start|>tools") for text in texts] == [True, False]


def test_slimes_label_is_the_answer_and_keeps_its_type_for_rewards(file):
    (prompt,) = prompts(write_rows(file, [{"prompt": [user("a")], "label": 34}]))
    assert prompt.columns == {"label": 34, "answer": "34"}


def test_a_rows_template_arguments_go_before_the_runs(file):
    row_settings = [{}, {"chat_template_kwargs": {"enable_thinking": True}}, {"enable_thinking": True}]
    row_settings += [
        {"chat_template_kwargs": '{"enable_thinking": true}'},
        {"chat_template_kwargs": {"enable_thinking": None}},
    ]
    write_rows(file, [{"prompt": "a"} | row for row in row_settings])
    texts = [
        SWITCHED.decode(prompt.tokens) for prompt in prompts(file, SWITCHED, templateArgs={"enable_thinking": False})
    ]
    assert [text.endswith("(no thinking)") for text in texts] == [True, False, False, False, True]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{Body} {question}", "nine {Body} left?"),
        ("{info.tags[1]} {info.tags.0} {info.size} {info.absent}.", "y x 4 ."),
        ('{Long name}: \\boxed{} {{Body}} {"a": 1}', 'z: \\boxed{} {Body} {"a": 1}'),
        ("{info.tags}", '["x", "y"]'),
    ],
)
@pytest.mark.parametrize("saved", [lambda value: value, json.dumps], ids=["nested", "as-text"])
def test_a_prompt_template_joins_columns(file, template, expected, saved):
    info = {"tags": ["x", "y"], "size": 4.0}
    row = {"Body": "nine", "Question": "{Body} left?", "Long name": "z", "answer": "5"}
    write_rows(file, [row | {"info": saved(info)}, row | {"info": saved(info | {"absent": "here"})}])
    first, _ = prompts(file, byte_tokenizer(), {"promptTemplate": template})
    assert first.content == expected
    assert byte_tokenizer().decode(first.tokens) == f"<|im_start|>user\n{expected}<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(("kind", "count"), [(SFT, 1), (DPO, 2)])
def test_a_prompt_template_serves_demonstrations_and_pairs(file, kind, count):
    source = {"path": str(file), "promptTemplate": "{a} {b}"}
    texts = sides(file, {"a": "x", "b": 1, "chosen": "yo", "rejected": "ya"}, kind, train=source)
    assert texts == ["<s>u:x 1</s>a:[yo</s>]", "<s>u:x 1</s>a:[ya</s>]"][:count]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{questoin}", "promptTemplate: the data has no column for {questoin}; did you mean question?"),
        ("{info.sise}", "promptTemplate: no row has {info.sise}"),
        ("Solve it.", "promptTemplate: it shows no column"),
        ("{empty}", "rows.jsonl:1: the columns of promptTemplate are empty"),
    ],
)
def test_a_prompt_template_that_does_not_fit(file, template, words):
    write_rows(file, [{"question": "a", "info": {"size": 1}, "empty": None}])
    with pytest.raises(UserError, match=re.escape(words)):
        prompts(file, source={"promptTemplate": template})


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs cannot give tokenize"),
        ({"prompt": [user("a"), assistant("", tool_calls=[{"name": "a\tb"}])]}, "give a name of printable text"),
        ({"chat_template_kwargs": "off"}, "chat_template_kwargs must be an object"),
        ({"prompt": [user([{"type": "text", "txt": "a"}])]}, "without text under the key text or value"),
    ],
)
def test_a_row_that_cannot_be_read(file, extra, words):
    with pytest.raises(UserError, match=f"rows.jsonl:1: .*{words}"):
        prompts(write_rows(file, [{"prompt": "a"} | extra]))


@pytest.mark.parametrize(
    ("extra", "kind", "words"),
    [
        ({"Body": SENTENCE}, None, "never sees the text in the column Body; .* spec.data.train.promptTemplate"),
        ({"context": "jars"}, None, "never sees the text in the column context"),
        ({"history": "we met"}, None, "never sees the text in the column history"),
        ({"solution": SENTENCE}, SFT, "column solution; .* or if it is the completion, in columns.reply"),
        ({"videos": ["a.mp4"]}, None, "the column videos is left out"),
        ({"chat_template_kwargs": {"effort": "low"}}, None, "the row's effort has no effect"),
        ({"answer": [assistant("b", loss_scale=2)]}, SFT, "loss_scale is neither 0 nor 1"),
        ({"label": False}, SFT, "learned although its label is 0 or false"),
        ({"loss_mask": [1, 0, 1]}, SFT, "loss_mask is not applied"),
    ],
)
def test_what_is_left_out_is_warned_of_once_and_at_every_start(file, tmp_path, caplog, extra, kind, words):
    write_rows(file, [{"question": "a", "answer": "b"}, *[{"question": "a", "answer": "b"} | extra] * 2])
    for _ in range(2):
        caplog.clear()
        data_sets(file, kind, cache=tmp_path / "cache")
        (warning,) = caplog.messages
        assert re.search(rf"data.train: \S*rows.jsonl:2: .*{words}", warning)


def test_a_system_message_that_the_template_leaves_out_gets_a_warning(file, caplog):
    tokenizer = plain_tokenizer("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}")
    data_sets(write_rows(file, [{"prompt": "a", "system": "be brief"}]), None, tokenizer)
    assert "the model's chat template leaves out a system message" in caplog.text


def test_ids_answers_and_text_that_is_shown_cause_no_warning(file, caplog):
    row = {"question": f"{SENTENCE} how many?", "body": SENTENCE, "solution": f"so {SENTENCE}", "id": "3f" * 20}
    row |= {"extra_info": {"note": f"see {SENTENCE}"}, "history": json.dumps([["a", "b"]]), "level": "quite easy"}
    data_sets(write_rows(file, [row]))
    assert caplog.messages == []
