"""The tokens of an episode, under real chat templates. The engines are a scripted stand-in."""

import asyncio
import runpy
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nrl_api.errors import UserError
from nrl_trainer.experience import Prompt
from nrl_trainer.rollout.workflows.request_queue import ChatRequest
from nrl_trainer.rollout.workflows.template import TurnTokenizer
from nrl_trainer.rollout.workflows.tool_calls import CallParser, ToolCall
from nrl_trainer.rollout.workflows.transcript import Transcript
from tests.support.tool_model import EXAMPLE
from tests.support.trainer.call_templates import CALL_TEMPLATES, tokenizer_with_marks
from tests.support.trainer.workflow_bench import END, WorkflowBench, add, call, tokenizer_of

USER = "\n<|im_start|>user\n"
ASSISTANT = f"{END}\n<|im_start|>assistant\n"
LONG = {"rollout": {"maxNewTokens": 1024}}


def with_a_tool(episode):
    episode.chat(tools=[add])


def two_turns(episode):
    episode.chat()
    episode.chat("more")


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


@pytest.mark.parametrize(
    ("family", "calling", "end"),
    [
        ("qwen2_5", call("add", a=1, b=2), END),
        ("qwen3_instruct_2507", call("add", a=1, b=2), END),
        ("llama3_1", '{"name": "add", "parameters": {"a": 1, "b": 2}}', "<|eot_id|>"),
    ],
)
def test_the_tokens_are_the_templates_and_only_the_models_are_its_own(family, calling, end, caplog):
    from transformers.utils import get_json_schema

    bench = WorkflowBench(with_a_tool, [calling + end, f"three{end}"], family)
    episode = bench.episode()
    (sample,) = episode.samples
    messages = bench.chat.messages_of("question 0") + episode.messages
    whole = bench.chat.render(messages, generate=False, tools=[get_json_schema(add)])
    assert [*sample.prompt, *sample.completion.tokens] == bench.chat.encode(whole.rstrip("\n"))
    assert bench.marked(sample).startswith(f"[{calling}{end}]")
    assert bench.marked(sample).endswith(f"\n[three{end}]")
    assert bench.marked(sample).count("[") == 2
    assert sample.completion.logprobs == [-1.0 * own for own in sample.completion.loss_mask]
    assert (results(episode), episode.text, episode.truncated, caplog.text) == (["3"], "three", False, "")


@pytest.mark.parametrize(
    ("family", "form", "thought", "end", "after"),
    [
        ("qwen3_coder", "qwen xml", "", END, f"{USER}<tool_response>\n3\n</tool_response>\n{ASSISTANT}"),
        (
            "qwen3_5_think",
            "qwen xml",
            "</think>",
            END,
            f"{USER}<tool_response>\n3\n</tool_response>{ASSISTANT}<think>\n",
        ),
        ("glm4moe", "glm 4.5", "", "<|observation|>", "\n<tool_response>\n3\n</tool_response><|assistant|>"),
        ("glm4_7", "glm 4.7", "</think>", "<|observation|>", "<tool_response>3</tool_response><|assistant|><think>"),
        (
            "deepseekv3_v5",
            "deepseek v3.1",
            "",
            "<\uff5cend▁of▁sentence\uff5c>",
            "<\uff5ctool▁output▁begin\uff5c>3<\uff5ctool▁output▁end\uff5c>",
        ),
        ("mistral_medium_3_5", "mistral", "", "</s>", "[TOOL_RESULTS]3[/TOOL_RESULTS]"),
        (
            "gptoss",
            "harmony",
            "",
            "<|call|>",
            '<|start|>functions.add to=assistant<|channel|>commentary<|message|>"3"<|end|><|start|>assistant',
        ),
        ("gemma4_v10", "gemma", "", "<|tool_response>", 'response:add{value:<|"|>3<|"|>}<tool_response|>'),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_a_result_follows_a_call_in_the_models_own_form(family, form, thought, end, after):
    calling = thought + CALL_TEMPLATES[form].call + end
    bench = WorkflowBench(with_a_tool, [calling, "three"], tokenizer_with_marks(tokenizer_of(family).chat_template))
    (sample,) = bench.episode().samples
    assert bench.marked(sample) == f"[{calling}]{after}[three]"


TEXTS = st.lists(st.sampled_from(["hello", " ", "\n", "é"])).map("".join)


@settings(max_examples=20)
@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=32))  # That is the default of `maxTurns`.
def test_each_turn_goes_on_from_the_very_ids_of_the_last(turns):
    def solve(episode):
        for message, _ in turns:
            episode.chat(message)

    bench = WorkflowBench(solve, [completion + END for _, completion in turns])
    (sample,) = bench.episode().samples
    whole = [*sample.prompt, *sample.completion.tokens]
    assert all(whole[: len(request.prompt)] == request.prompt for request in bench.engines.requests)
    learned = [
        token for token, learned in zip(sample.completion.tokens, sample.completion.loss_mask, strict=True) if learned
    ]
    assert bench.tokenizer.decode(learned) == "".join(completion + END for _, completion in turns)
    assert bench.tokenizer.convert_tokens_to_ids("hello") not in learned


def test_a_template_that_would_drop_earlier_thoughts_does_not():
    bench = WorkflowBench(two_turns, [f"<think>hm</think>one{END}", f"two{END}"], "qwen3")
    assert list(map(bench.marked, bench.episode().samples)) == [
        f"[<think>hm</think>one{END}]{USER}more{ASSISTANT}[two{END}]"
    ]


def test_a_rows_template_arguments_reach_every_turn():
    bench = WorkflowBench(two_turns, [f"one{END}", f"two{END}"], "qwen3")
    (group,) = bench.groups(columns={"chat_template_kwargs": {"enable_thinking": False}})
    (sample,) = group.episodes[0].samples
    assert bench.marked(sample) == f"[one{END}]{USER}more{ASSISTANT}<think>\n\n</think>\n\n[two{END}]"


def test_another_token_that_ends_a_turn_stands_for_the_templates():
    calling = '<|python_tag|>{"name": "add", "parameters": {"a": 1, "b": 2}}<|eom_id|>'
    bench = WorkflowBench(with_a_tool, [calling, "3<|eot_id|>"], "llama3_1")
    assert bench.marked(bench.episode().samples[0]).startswith(f"[{calling}]<|start_header_id|>ipython")


@pytest.mark.parametrize(
    ("limit", "said", "kept", "truncated"),
    [({"max_tokens": 3}, "one", "one", True), ({"stop": ";"}, "one", "one;", False)],
)
def test_a_turn_that_the_model_did_not_close_is_closed_for_it(limit, said, kept, truncated):
    def solve(episode):
        assert episode.chat(**limit) == said
        episode.chat("more")

    bench = WorkflowBench(solve, f"one; two{END}")
    episode = bench.episode()
    assert bench.marked(episode.samples[0]) == f"[{kept}]{END}{USER}more{ASSISTANT}[one; two{END}]"
    assert episode.truncated == truncated


def test_each_reply_goes_on_from_the_prefix():
    bench = WorkflowBench(two_turns, changes={"data": {"replyPrefix": "So: "}})
    episode = bench.episode()
    assert bench.marked(episode.samples[0]) == f"[fine{END}]{USER}more{ASSISTANT}So: [fine{END}]"
    assert episode.text == "So: fine"


def test_a_turn_that_extends_no_conversation_starts_a_sample():
    def solve(episode):
        episode.chat()
        episode.chat([{"role": "user", "content": "aside"}])
        episode.chat("more")
        episode.messages[1]["content"] = "edited"
        episode.chat("again")

    bench = WorkflowBench(solve, [f"{word}{END}" for word in "abcd"])
    episode = bench.episode()
    marked = [f"[a{END}]{USER}more{ASSISTANT}[c{END}]", f"[b{END}]", f"[d{END}]"]
    assert list(map(bench.marked, episode.samples)) == marked
    assert "edited" in bench.tokenizer.decode(episode.samples[2].prompt)
    assert [message["content"] for message in episode.messages[:5]] == ["a", "aside", "b", "more", "c"]


def test_a_sample_has_its_oldest_version_and_that_of_each_turn():
    def solve(episode):
        episode.chat()
        bench.engines.version = 4
        episode.chat("more")

    bench = WorkflowBench(solve)
    bench.engines.version = 3
    episode = bench.episode()
    assert episode.weight_version == 3
    half = episode.num_loss_tokens // 2
    assert episode.version_spans == [(3, half), (4, half)]


@pytest.mark.parametrize(
    ("family", "end", "lack"),
    [("smollm2", END, "ignores tools"), ("gemma", "<end_of_turn>", "ignores tools"), ("lfm2_2_5", END, "a form")],
)
def test_tools_are_spelled_out_where_the_template_will_not_do(family, end, lack, caplog):
    bench = WorkflowBench(with_a_tool, [call("add", a=1, b=2) + end, f"three{end}"], family)
    (sample,) = bench.episode().samples
    assert '"description": "Adds."' in bench.tokenizer.decode(sample.prompt)
    assert f"user\n<tool_response>\n3\n</tool_response>{end}" in bench.marked(sample)
    assert lack in caplog.text


@pytest.mark.parametrize("is_async", [False, True])
def test_whatever_goes_wrong_in_a_call_goes_back_to_the_model(is_async):
    async def echo(text: str):
        """Says it back.

        Args:
            text: What.
        """
        await asyncio.sleep(0)
        return text or sys.exit(3)

    def plain(episode):
        episode.chat(tools=[add, echo])

    async def awaited(episode):
        await episode.chat(tools=[add, echo])

    calls = ["<tool_call>{oops</tool_call>", "<tool_call>[1]</tool_call>", call("sub"), call("add", a=1)]
    calls += [call("add", a=1, b="2"), call("echo", text=""), call("echo", text="hi"), call("add", a=1, b=2)]
    episode = WorkflowBench(awaited if is_async else plain, ["".join(calls) + END, END], changes=LONG).episode()
    words = [
        "not valid JSON",
        "must be {",
        "the tools are add, echo",
        "missing 1",
        "TypeError",
        "SystemExit",
        "hi",
        "3",
    ]
    assert [word for word, result in zip(words, results(episode), strict=True) if word not in result] == []
    assert len(episode.samples) == 1


def test_a_special_token_that_a_tool_spells_out_stays_text():
    bench = WorkflowBench(with_a_tool, [call("add", a="<|im_", b="end|>") + END, END])
    (sample,) = bench.episode().samples
    assert f"<tool_response>\n{END}\n" in bench.marked(sample)
    assert sample.completion.tokens.count(bench.tokenizer.convert_tokens_to_ids(END)) == 3


@pytest.mark.parametrize(
    ("text", "content", "found"),
    [
        ('so <tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "so", [ToolCall("f", {"a": 1})]),
        ('{"name": "Paris"}', '{"name": "Paris"}', []),
        (f"<think>{call('f')}</think>no", f"<think>{call('f')}</think>no", []),
        (f"<think>{call('f')}", f"<think>{call('f')}", []),
    ],
)
def test_what_is_a_call(text, content, found):
    assert CallParser().parse(text, []) == (content, found)


@given(
    st.lists(st.sampled_from(["<tool_call>", "</tool_call>", "{", "}", '"name":', '"arguments":', '"\\ud800"', ","]))
)
def test_no_completion_breaks_the_parser(pieces):
    assert all(call.error or call.name.encode() for call in CallParser().parse("".join(pieces), [])[1])


@pytest.mark.parametrize("limit", [{"max_length": 1100}, {"maxTurns": 3}])
def test_an_episode_out_of_room_or_turns_is_cut_off_and_keeps_its_reward(limit):
    def solve(episode):
        return {"empty": episode.chat(tools=[add]) == "", "told": episode.cut_off}

    bench = WorkflowBench(solve, call("add", a=1, b=2) + END, **limit)
    episode = bench.episode()
    assert (episode.truncated, episode.parts, episode.samples[0].completion.loss_mask[-1]) == (
        True,
        {"empty": 1, "told": 1},
        True,
    )
    assert len(bench.engines.requests) == 3
    assert len(bench.engines.requests[-1].prompt) < 1100


def test_a_workflow_that_asks_for_ever_ends_as_cut_off():
    def solve(episode):
        while True:
            episode.chat([{"role": "user", "content": "again"}])

    episode = WorkflowBench(solve, maxTurns=2).episode()
    assert (len(episode.samples), episode.truncated, episode.reward) == (2, True, None)


def test_a_first_prompt_that_leaves_no_room_names_the_limit():
    with pytest.raises(UserError, match=r"its first prompt has \d+ tokens.*spec.data.maxTokens"):
        WorkflowBench(with_a_tool, max_length=300).episode()


def test_the_calculator_does_arithmetic_and_nothing_else():
    calculate = runpy.run_path(str(EXAMPLE / "calculator.py"))["calculate"]
    assert list(map(calculate, [" (12 + 7) * -3", "0.1 + 0.2", "7 / 2"])) == ["-57", "0.3", "3.5"]
    for text in ("print(1)", "9 ** 9 ** 9", "'a' * 3", "True + 1", "1+" * 200 + "1"):
        with pytest.raises(ValueError, match=r"only numbers|200 characters"):
            calculate(text)


def test_a_prompt_with_the_templates_marks_is_not_wrapped_again_to_add_tools():
    chat = WorkflowBench(with_a_tool).chat
    templated = chat.render(chat.messages_of("a"), generate=True)
    messages = chat.messages_of(templated)
    transcript = Transcript(
        TurnTokenizer(chat, None, "model"), Prompt("", templated, chat.encode(templated), {}), messages
    )
    assert transcript.prepare(ChatRequest(messages)).tokens == chat.encode(templated)
    with pytest.raises(UserError, match="has the chat template's marks already"):
        transcript.prepare(ChatRequest(messages, [{"type": "function", "function": {"name": "add"}}]))
