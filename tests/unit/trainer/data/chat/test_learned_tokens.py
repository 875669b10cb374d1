"""Over conversations, chat templates and file formats: each learned turn is complete, and ends with a stop token."""

import json
import re
from itertools import count, groupby

import pandas
import pyarrow.ipc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nrl_api.spec.data import Data
from nrl_trainer.data.chat.renderer import ChatRenderer
from tests.support.trainer.data_files import as_arrow, as_jsonl, as_parquet
from tests.support.trainer.rows import SFT, assistant, data_sets, real_template_tokenizer, user
from tests.support.trainer.templates import TEMPLATE_KINDS

REAL = ("qwen2_5", "qwen3", "qwen3_thinking_2507", "deepseekv3_v2", "glm4moe")
TOKENIZERS = {name: lambda kind=kind: kind.tokenizer for name, kind in TEMPLATE_KINDS.items()}
TOKENIZERS |= {name: lambda name=name: real_template_tokenizer(name) for name in REAL}
FILLER = st.lists(st.sampled_from([" a", "\nb", "é", "<", "{x}", '"']), max_size=2).map("".join)
VALUES = {"port": st.sampled_from(["Bree", "é"]), "depth": st.sampled_from([4, 2.5, 3.0]), "tidal": st.booleans()}
LEAVING_OUT = [{"weight": 0}, {"loss": False}, {"step_loss_mask": 0}, {"loss_weight": 0.0}]
WORD = re.compile(r"(?:said|thought|tool|asked|result|unlearned)\d+_")


@st.composite
def conversations(draw):
    """A row, and for each turn to learn the words that it must have, in order. No word occurs twice."""
    numbers = count()
    messages = []
    tools = []
    expected = []

    def word(kind):
        return f"{kind}{next(numbers)}_"

    def call(name):
        keys = draw(st.lists(st.sampled_from(list(VALUES)), min_size=1, unique=True))
        properties = {key: {"type": "string", "description": key} for key in keys}
        tools.append({"name": name, "description": "d", "parameters": {"type": "object", "properties": properties}})
        return {"type": "function", "function": {"name": name, "arguments": {key: draw(VALUES[key]) for key in keys}}}

    def turn(*, calls, is_learned):
        thought = word("thought" if is_learned else "unlearned")
        place = draw(st.sampled_from([None, "content", "reasoning_content", "reasoning", "thinking"]))
        words = [word(("tool" if calls else "said") if is_learned else "unlearned") for _ in range(calls or 1)]
        message = assistant("", tool_calls=list(map(call, words))) if calls else assistant(words[0] + draw(FILLER))
        if place == "content":
            message["content"] = f"<think>{thought}</think>{message['content']}"
        elif place:
            message[place] = thought
        messages.append(message if is_learned else message | draw(st.sampled_from(LEAVING_OUT)))
        if is_learned:
            expected.append([thought, *words] if place else words)

    for remaining in reversed(range(draw(st.integers(1, 3)))):
        messages.append(user(word("asked") + draw(FILLER)))
        calls = draw(st.integers(0, 2))
        ends_with_calls = bool(calls) and not remaining and draw(st.booleans())
        if calls:
            turn(calls=calls, is_learned=ends_with_calls or draw(st.booleans()))
        if not ends_with_calls:
            messages.extend({"role": "tool", "content": word("result")} for _ in range(calls))
            turn(calls=0, is_learned=not remaining or draw(st.booleans()))
    return {"messages": messages, "tools": [{"type": "function", "function": tool} for tool in tools]}, expected


def samples_of(file, tokenizer):
    """Returns the samples in the file's order."""
    rows = data_sets(file, SFT, tokenizer, eval=[{"path": str(file)}], maxPromptTokens=9999, maxTokens=9999)
    examples = rows.eval_examples["test"]
    return [example.samples[0] for example in examples.take(0, len(examples))]


def learned_turns(sample):
    runs = groupby(zip(sample.completion.tokens, sample.completion.loss_mask, strict=True), lambda pair: pair[1])
    return [[token for token, _ in run] for is_learned, run in runs if is_learned]


@pytest.mark.parametrize("template", TOKENIZERS)
@settings(max_examples=15)
@given(conversation=conversations())
def test_each_learned_turn_is_complete_and_ends_with_a_stop_token(tmp_path_factory, template, conversation):
    row, expected = conversation
    tokenizer = TOKENIZERS[template]()
    file = tmp_path_factory.getbasetemp() / "conversation.jsonl"
    file.write_text(as_jsonl([row]), "utf-8")
    stop_ids = ChatRenderer(Data(), tokenizer).stop_tokens.ids
    (sample,) = samples_of(file, tokenizer)
    turns = learned_turns(sample)
    assert [WORD.findall(tokenizer.decode(turn)) for turn in turns] == expected
    for turn in turns:
        assert [token for token in turn if token in stop_ids] == turn[-1:]
        assert tokenizer.decode(turn).count("</think>") <= 1
    full_text = tokenizer.decode([*sample.prompt, *sample.completion.tokens])
    for message in row["messages"]:
        assert message["content"].rpartition("</think>")[2] in full_text


@pytest.mark.parametrize("template", TEMPLATE_KINDS)
def test_generation_stops_at_what_ends_a_turn_and_at_nothing_else(template):
    tokenizer = TEMPLATE_KINDS[template].tokenizer
    stop_ids = ChatRenderer(Data(), tokenizer).stop_tokens.ids
    assert set(tokenizer.convert_ids_to_tokens(stop_ids)) == {"</s>", *TEMPLATE_KINDS[template].stop_tokens}


@pytest.mark.integration
@pytest.mark.parametrize("template", ["arguments must be text", "the next role's mark ends a turn", "qwen3"])
@settings(max_examples=15)
@given(drawn=st.lists(conversations(), min_size=2, max_size=3))
def test_the_files_format_changes_no_token(tmp_path_factory, template, drawn):
    rows = [row for row, _ in drawn]
    tokenizer = TOKENIZERS[template]()
    file = tmp_path_factory.getbasetemp() / "conversations"
    table = pyarrow.Table.from_pylist(rows)
    contents = {
        "parquet": as_parquet(rows),
        "parquet by pandas": pandas.DataFrame(rows).to_parquet(),
        "arrow stream": as_arrow(rows),
        "arrow file": as_arrow(rows, pyarrow.ipc.new_file),
        "jsonl exported from arrow": as_jsonl(table.to_pylist()).encode(),
        "json array": json.dumps(rows, indent=1).encode(),
    }
    file.write_text(as_jsonl(rows), "utf-8")
    expected = samples_of(file, tokenizer)
    assert len(expected) == len(rows)
    for name, content in contents.items():
        file.write_bytes(content)
        assert samples_of(file, tokenizer) == expected, name
