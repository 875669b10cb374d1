"""SFT learns the assistant's turns and nothing else, whatever the template and the text."""

import json
import re
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nrl_api.errors import UserError
from nrl_api.spec.data import Data
from nrl_trainer.data.chat.renderer import ChatRenderer
from nrl_trainer.data.chat.turns import render_with_loss_spans
from tests.support.common import SHARED_DATA, write_rows
from tests.support.trainer.rows import (
    CHATML,
    DPO,
    SFT,
    assistant,
    byte_tokenizer,
    data_sets,
    marked,
    real_template_tokenizer,
    user,
)

ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": ADD}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TEXT = st.lists(
    st.sampled_from(["yes", " ", "\n", "é", "<", "<|im_end|>", "<|im_start|>assistant\n", "</s>"]), max_size=4
).map(lambda parts: "".join(parts) + "yes")


def learned(folder, tokenizer, messages, tools=None, full_text=None, **data):
    """Returns the learned runs of tokens. All tokens must be those of `full_text`, by default the template's own."""
    file = write_rows(folder / "rows.jsonl", [{"messages": messages, "tools": tools}])
    (sample,) = data_sets(file, SFT, tokenizer, **data).examples.take(0, 1)[0].samples
    full_text = full_text or tokenizer.apply_chat_template(
        messages, tools=tools, tokenize=False, **data.get("templateArgs", {})
    )
    assert [*sample.prompt, *sample.completion.tokens] == tokenizer.encode(full_text, add_special_tokens=False)
    runs = groupby(zip(sample.completion.tokens, sample.completion.loss_mask, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for is_learned, run in runs if is_learned]


@settings(max_examples=40)
@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=3), st.booleans())
def test_text_cannot_move_a_turn(exchanges, rewrites):
    """The second template writes its first line otherwise in each length of conversation."""
    chat = ChatRenderer(Data(), byte_tokenizer("{{ 'x' * messages | length }}" * rewrites + CHATML))
    messages = [message for question, text in exchanges for message in (user(question), assistant(text))]
    text, spans = render_with_loss_spans(chat, messages, None, list(range(1, len(messages), 2)))
    expected = []
    position = len(messages) * rewrites
    for message in messages:
        position += len(f"<|im_start|>{message['role']}\n")
        end = position + len(message["content"] + "<|im_end|>")
        expected.append((position, end))
        position = end + 1
    assert spans == expected[1::2]
    assert len(text) == position


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("qwen2_5", "{}<|im_end|>"),
        ("llama3_1", "{}<|eot_id|>"),
        ("gemma3", "{}<end_of_turn>"),
        ("phi3", "{}<|end|>"),
        ("mistral", " {}</s>"),
    ],
)
def test_real_templates(tmp_path, name, turn):
    messages = [
        {"role": "system", "content": "Say no."},
        user("Say yes."),
        assistant("yes"),
        user("no"),
        assistant("no"),
    ]
    assert learned(tmp_path, real_template_tokenizer(name), messages) == [turn.format("yes"), turn.format("no")]


def test_a_template_that_takes_thoughts_out_of_history(tmp_path):
    thought = "<think>\nHm.\n</think>\n\n"
    messages = [user("a"), assistant(f"{thought}<b>"), user("c"), assistant(f"{thought}d")]
    full_text = "".join(f"<|im_start|>{message['role']}\n{message['content']}<|im_end|>\n" for message in messages)
    turns = [f"{thought}<b><|im_end|>", f"{thought}d<|im_end|>"]
    assert learned(tmp_path, real_template_tokenizer("qwen3"), messages, full_text=full_text) == turns
    opened = [turn.removeprefix("<think>\n") for turn in turns]
    assert learned(tmp_path, real_template_tokenizer("qwen3_thinking_2507"), messages, full_text=full_text) == opened
    messages[1]["weight"] = 0  # A turn that is not learned stays as the template writes it.
    assert learned(tmp_path, real_template_tokenizer("qwen3"), messages) == turns[1:]
    plain = [user("a"), assistant("<b>"), user("c"), assistant("d")]
    off = {"enable_thinking": False}
    assert learned(tmp_path, real_template_tokenizer("qwen3"), plain, templateArgs=off) == [
        "<b><|im_end|>",
        "d<|im_end|>",
    ]


def test_a_template_that_ends_a_turn_with_text(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    template += "{{ 'assistant: ' * add_generation_prompt }}"
    messages = [user("a"), assistant("b"), user("c"), assistant("d")]
    full_text = "user: a\n\nassistant: b</s>\n\nuser: c\n\nassistant: d</s>\n\n"
    assert learned(tmp_path, byte_tokenizer(template), messages, full_text=full_text) == ["b</s>", "d</s>"]


@pytest.mark.parametrize("completion", [assistant("b", thinking="Hm."), assistant("<think>\nHm.\n</think>\n\nb")])
def test_a_template_that_cuts_every_thought_and_opens_one_to_ask(tmp_path, completion):
    tokenizer = real_template_tokenizer("deepseek_r1_distill")
    turn = "Hm.\n</think>\n\nb<\uff5cend\u2581of\u2581sentence\uff5c>"
    prompt = tokenizer.apply_chat_template([user("a")], add_generation_prompt=True, tokenize=False)
    assert learned(tmp_path, tokenizer, [user("a"), completion], full_text=prompt + turn) == [turn]


@pytest.mark.parametrize(
    ("name", "call", "end"),
    [
        ("qwen3", '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>', "<|im_end|>"),
        ("llama3_1", '{"name": "add", "parameters": {"a": 1}}', "<|eot_id|>"),
    ],
)
def test_a_call_is_learned_and_its_result_is_not(tmp_path, name, call, end):
    result = {"role": "tool", "content": call + end}
    messages = [user("a"), assistant("", tool_calls=[CALL]), result, assistant("b"), user("c")]
    assert learned(tmp_path, real_template_tokenizer(name), messages, TOOLS) == [call + end, "b" + end]


def test_tool_calls_in_any_saved_form(tmp_path):
    as_text = CALL | {"function": {"name": "add", "arguments": '{"a": 1}'}}
    shared = [("human", "a"), ("function_call", json.dumps(CALL["function"])), ("observation", "2"), ("gpt", "b")]
    rows = [
        {"messages": [user("a"), assistant(None, tool_calls=[call]), {"role": "tool", "content": 2}, assistant("b")]}
        | {"tools": TOOLS}
        for call in (CALL, as_text)
    ] + [{"messages": [{"from": speaker, "value": text} for speaker, text in shared], "tools": json.dumps(TOOLS)}]
    examples = data_sets(write_rows(tmp_path / "rows.jsonl", rows), SFT, byte_tokenizer()).examples.take(0, 3)
    (text,) = {marked(byte_tokenizer(), example.samples[0]) for example in examples}
    assert '"description": "Adds."' in text
    assert '[<call>{"name": "add", "arguments": {"a": 1}}</call><|im_end|>]\n<|im_start|>tool\n2<' in text


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("qwen3", {"templateArgs": {"enable_thinkng": False}}, "no such argument; did you mean enable_thinking?"),
        ("gemma", {"systemPrompt": "Be brief."}, "systemPrompt: the model's chat template refuses"),
    ],
)
def test_a_setting_that_the_template_cannot_take(name, data, words):
    with pytest.raises(UserError, match=re.escape(words)):
        ChatRenderer(Data.model_validate(data), real_template_tokenizer(name))


def test_the_day_does_not_change_a_prompt():
    assert "Today Date: 26 Jul 2024" in ChatRenderer(Data(), real_template_tokenizer("llama3_2")).render(
        [user("a")], generate=True
    )


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs the public data in ../shared/data")
def test_public_data_with_a_real_tokenizer():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    preferences = SHARED_DATA / "preferences/instruction-data-with-preference.json"
    sums = SHARED_DATA / "gsm8k/test.jsonl"
    assert len(data_sets(preferences, DPO, tokenizer).examples) == 1094
    assert len(data_sets(preferences, SFT, tokenizer).examples) == 1100
    assert len(data_sets(sums, None, tokenizer).prompts) == 1319
    examples = data_sets(sums, SFT, tokenizer, eval=[{"path": str(sums)}]).eval_examples["test"].take(0, 1319)
    for line, example in zip(sums.read_text().splitlines(), examples, strict=True):
        row = json.loads(line)
        (sample,) = example.samples
        full_text = tokenizer.apply_chat_template([user(row["question"]), assistant(row["answer"])], return_dict=False)
        assert [*sample.prompt, *sample.completion.tokens] == full_text
        assert marked(tokenizer, sample).endswith(f"assistant\n[{row['answer']}<|im_end|>]\n")
