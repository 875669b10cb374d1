"""The three APIs, with their real clients. The engines are a scripted stand-in."""

import json
import time
from itertools import compress

import anthropic
import openai
import pytest

from nrl_trainer.rollout.workflows.endpoint import server
from tests.support.trainer.call_templates import CALL_TEMPLATES
from tests.support.trainer.endpoint_agents import (
    ChatAgent,
    ItemReferenceAgent,
    MessagesAgent,
    MessagesAgentWithoutThinking,
    PreviousResponseAgent,
    ResponsesAgent,
    anthropic_client,
    openai_client,
)
from tests.support.trainer.workflow_bench import END, ON_GPUS, WorkflowBench, call

# No template would write these again as they are: the stand-in spells "hello" in other tokens, and the JSON is tight.
THREE_TURNS = [
    f'<think>\nhello\n</think>\n\nFirst. <tool_call>{{"name":"add","arguments":{{"b":2,"a":1}}}}</tool_call>{END}',
    f"<think>more</think>{call('add', a=3, b=4)}{call('add', a=5, b=6)}{END}",
    f"<think>done</think> hello {END}",
]
ONE_FOR_EACH_API = [ChatAgent, ResponsesAgent, MessagesAgent]
HI = [{"role": "user", "content": "hi"}]
ASKED = {"model": "any", "max_tokens": 100, "messages": HI}


def run(function, script=f"fine{END}", family="qwen3", **settings):
    """Returns the bench, the episode, and what the function returned."""
    results = []
    bench = WorkflowBench(lambda episode: results.append(function(episode)), script, family, retries=0, **settings)
    episode = bench.episode()
    return bench, episode, *results


def prompts_of(bench):
    return [bench.tokenizer.decode(request.prompt) for request in bench.engines.requests]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "agent", [*ONE_FOR_EACH_API, PreviousResponseAgent, ItemReferenceAgent, MessagesAgentWithoutThinking]
)
def test_three_turns_with_tools_are_one_sample_that_learns_the_sampled_ids(agent, streams):
    bench, episode, _ = run(lambda episode: agent(episode, streams).play(), THREE_TURNS)
    (sample,) = episode.samples
    parts = [part for text in THREE_TURNS for part in text.replace("hello", "hel\0lo").split("\0")]
    sampled = [token for part in parts for token in bench.tokenizer.encode(part)]
    assert list(compress(sample.completion.tokens, sample.completion.loss_mask)) == sampled
    whole = [*sample.prompt, *sample.completion.tokens]
    assert all(whole[: len(request.prompt)] == request.prompt for request in bench.engines.requests)
    assert "7\n</tool_response>\n<tool_response>\n11\n" in bench.marked(sample)
    assert prompts_of(bench)[0].startswith("<|im_start|>system\nBe brief.\n\n# Tools")
    assert [message["role"] for message in episode.messages][-6:] == [
        "assistant",
        "tool",
        "assistant",
        "tool",
        "tool",
        "assistant",
    ]


@pytest.mark.parametrize("agent", ONE_FOR_EACH_API)
@pytest.mark.parametrize("form", ["qwen xml", "mistral", "harmony", "gemma"])
def test_calls_in_other_forms_are_one_sample_too(form, agent):
    template = CALL_TEMPLATES[form]
    script = [template.call + template.after_call] * 2 + [template.answer("three")]
    bench, episode, _ = run(lambda episode: agent(episode).play(), script, template.tokenizer)
    (sample,) = episode.samples
    assert bench.tokenizer.decode(list(compress(sample.completion.tokens, sample.completion.loss_mask))) == "".join(
        script
    )


@pytest.mark.parametrize("streams", [False, True])
def test_thinking_is_in_each_apis_own_place(streams):
    def first_response(agent):
        return run(lambda episode: agent(episode, streams).play(), THREE_TURNS)[2].responses[0]

    assert first_response(ChatAgent).choices[0].message.content == "<think>\nhello\n</think>\n\nFirst."
    response = first_response(ResponsesAgent)
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
    assert (response.output[0].content[0].text, response.output_text) == ("hello", "First.")
    message = first_response(MessagesAgent)
    thought, text, use = message.content
    assert (thought.thinking, text.text, use.input) == ("hello", "First.", {"a": 1, "b": 2})
    assert thought.signature
    assert message.stop_reason == "tool_use"
    assert (message.usage.input_tokens, message.usage.output_tokens) == (
        response.usage.input_tokens,
        response.usage.output_tokens,
    )
    assert [block.type for block in first_response(MessagesAgentWithoutThinking).content] == ["text", "tool_use"]


def test_responses_and_their_events_fit_the_clients_own_types():
    def solve(episode):
        tools = [{"type": "function", "name": "add", "parameters": {}}]
        with openai_client(episode) as client:
            client._strict_response_validation = True
            response_events = list(client.responses.create(model="any", input="hi", tools=tools, stream=True))
        with anthropic_client(episode, _strict_response_validation=True) as client:
            tools = [{"name": "add", "input_schema": {}}]
            stream = client.messages.create(**ASKED, tools=tools, thinking={"type": "adaptive"}, stream=True)
            return response_events, list(stream)

    *_, (response_events, message_events) = run(solve, THREE_TURNS[0])

    def of_item(*names):
        return ["output_item.added", *names, "output_item.done"]

    assert [event.type.removeprefix("response.") for event in response_events] == [
        "created",
        "in_progress",
        *of_item("content_part.added", "reasoning_text.delta", "reasoning_text.done", "content_part.done"),
        *of_item("content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *of_item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]
    assert [event.type.removeprefix("content_block_") for event in message_events] == [
        "message_start",
        *("start", "delta", "delta", "stop"),
        *("start", "delta", "stop") * 2,
        "message_delta",
        "message_stop",
    ]


def test_thinking_that_the_template_opened_is_thinking_even_if_it_never_ends():
    def solve(episode):
        with anthropic_client(episode) as client:
            first = client.messages.create(**ASKED | {"max_tokens": 2}, thinking={"type": "adaptive"})
            history = [*HI, {"role": "assistant", "content": first.content}, *HI]
            return first, client.messages.create(**ASKED | {"messages": history}, thinking={"type": "adaptive"})

    _, episode, (first, second) = run(solve, f"hmm</think>yes{END}", "qwen3_5_think")
    assert (first.content[0].thinking, first.content[1].text, first.stop_reason) == ("hm", "", "max_tokens")
    assert (second.content[0].thinking, second.content[1].text, second.stop_reason) == ("hmm", "yes", "end_turn")
    assert len(episode.samples) == 1


def test_limits_and_stop_sequences_are_kept_and_named():
    def solve(episode):
        with anthropic_client(episode) as client, openai_client(episode) as other:
            stopped = client.messages.create(**ASKED, stop_sequences=["x", "n"])
            return stopped, other.responses.create(model="any", input="hi", max_output_tokens=3)

    *_, (stopped, short) = run(solve)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("fi", "stop_sequence", "n")
    assert (short.output_text, short.status, short.incomplete_details.reason) == (
        "fin",
        "incomplete",
        "max_output_tokens",
    )


def test_counting_tokens_is_exact_and_takes_no_turn():
    def solve(episode):
        with anthropic_client(episode) as client:
            first = client.messages.create(**ASKED)
            history = [*HI, {"role": "assistant", "content": first.content}, *HI]
            counted = client.messages.count_tokens(model="any", messages=history)
            return counted, client.messages.create(**ASKED | {"messages": history})

    bench, episode, (counted, second) = run(solve, f"<think>hm</think>hello{END}", maxTurns=2)
    assert counted.input_tokens == second.usage.input_tokens
    assert (len(bench.engines.requests), len(episode.samples), episode.truncated) == (2, 1, False)


def test_what_codex_sends_is_understood(caplog):
    tools = [
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "g: x"},
        },
        {"type": "namespace", "name": "agents", "description": "", "tools": [{"type": "function", "name": "spawn"}]},
        {"type": "web_search"},
    ]
    history = [
        {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
        for role, text in [("developer", "rules"), ("user", "context"), ("user", "task")]
    ]

    def solve(episode):
        asked = {"model": "any", "instructions": "You code.", "tools": tools, "store": False, "tool_choice": "auto"}
        asked |= {
            "include": ["reasoning.encrypted_content"],
            "parallel_tool_calls": False,
            "text": {"verbosity": "low"},
        }
        with openai_client(episode) as client:
            with client.responses.stream(**asked, input=history) as stream:
                patch, spawn = stream.get_final_response().output
            later = [
                {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "patched"},
                {
                    "type": "function_call_output",
                    "call_id": spawn.call_id,
                    "output": [{"type": "input_text", "text": "ok"}],
                },
                {"role": "developer", "content": "new rules"},
            ]
            client.responses.create(**asked, input=[*history, patch, spawn, *later])
        return patch, spawn

    script = [call("apply_patch", input="+x") + call("agents__spawn") + END, END]
    bench, episode, (patch, spawn) = run(solve, script)
    assert (patch.type, patch.input, spawn.namespace, spawn.name) == ("custom_tool_call", "+x", "agents", "spawn")
    first, second = prompts_of(bench)
    assert all(words in first for words in ("You code.\n\nrules", "user\ncontext\n\ntask", "g: x"))
    assert "web_search" not in first
    assert second.endswith(f"user\nnew rules{END}\n<|im_start|>assistant\n")
    assert len(episode.samples) == 1
    assert [message.partition(":")[0] for message in caplog.messages] == ["The endpoint ignores web_search"]


def test_what_claude_code_sends_is_understood():
    use = {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "is_error": True, "content": "no such file"}
    reminder = {"type": "text", "text": "reminder", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    messages = [
        *HI,
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, use]},
        {"role": "user", "content": [result, reminder]},
        {"role": "system", "content": "notice"},
    ]
    settings = {"metadata": {"user_id": "u"}, "output_config": {"effort": "high"}, "betas": ["claude-code-20250219"]}
    settings |= {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}

    def solve(episode):
        with anthropic_client(episode, api_key=None, auth_token=episode.api_key) as client:
            client.beta.messages.create(**ASKED | {"messages": messages}, **settings)

    (prompt,) = prompts_of(run(solve)[0])
    assert f"\nError: no such file\n</tool_response>{END}\n<|im_start|>user\nreminder\n\nnotice{END}" in prompt


@pytest.mark.parametrize("agent", ONE_FOR_EACH_API)
def test_a_base_url_may_lack_v1(agent):
    _, _, played = run(lambda episode: agent(episode, base_url=episode.base_url.removesuffix("/v1")).play())
    assert len(played.responses) == 1


def test_messages_that_cannot_be_served_get_an_error_of_anthropics_shape():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    cases = {
        "tool_choice.type is not supported": {"tool_choice": {"type": "any"}},
        "output_config.format is not supported": {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
        "messages.0.content.0: the type image is not supported": {"messages": [{"role": "user", "content": [image]}]},
        "messages: the assistant's turn cannot be prefilled": {
            "messages": [*HI, {"role": "assistant", "content": "{"}]
        },
        "tools.0: the model does not know Anthropic's own": {"tools": [{"type": "bash_20250124", "name": "bash"}]},
        "max_tokens: Input should be greater": {"max_tokens": 0},
    }

    def solve(episode):
        with anthropic_client(episode) as client:
            for words, changes in cases.items():
                with pytest.raises(anthropic.BadRequestError) as refusal:
                    client.messages.create(**ASKED | changes, stream=True)
                assert refusal.value.body["error"]["type"] == "invalid_request_error"
                assert refusal.value.body["error"]["message"].startswith(words)
            with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
                client.messages.batches.list()
            assert [model.id for model in client.models.list()] == ["org/model"]
        with (
            anthropic_client(episode, api_key="wrong") as client,
            pytest.raises(anthropic.AuthenticationError) as refusal,
        ):
            client.messages.count_tokens(model="any", messages=HI)
        assert refusal.value.body["error"]["type"] == "authentication_error"
        episode.chat()

    assert len(run(solve)[0].engines.requests) == 1


def test_responses_that_cannot_be_served_get_an_error_of_openais_shape():
    cases = {
        "text.format is not supported": {"text": {"format": {"type": "json_object"}}},
        "background is not supported": {"background": True},
        "tool_choice is not supported": {"tool_choice": "required"},
        "tools.0: the type code_interpreter is not supported": {"tools": [{"type": "code_interpreter"}]},
        "input.0.message.content.0: the type input_image": {
            "input": [{"role": "user", "content": [{"type": "input_image"}]}]
        },
        "input.0.id: it is repeated, or not stored": {"input": [{"id": "msg_1"}]},
        "The request has no messages": {"input": []},
    }
    response_ids = ["resp_1"]

    def solve(episode):
        with openai_client(episode) as client:
            for words, changes in cases.items():
                with pytest.raises(openai.BadRequestError) as refusal:
                    client.responses.create(**{"model": "any", "input": "hi"} | changes)
                assert refusal.value.body["message"].startswith(words)
            with pytest.raises(openai.BadRequestError) as refusal:  # In the second episode, it is one of the first.
                client.responses.create(model="any", input="hi", previous_response_id=response_ids[-1])
            assert refusal.value.code == "previous_response_not_found"
            response_ids.append(client.responses.create(model="any", input="hi").id)

    WorkflowBench(solve, concurrency=1, retries=0).groups(rows=2)
    assert len(response_ids) == 3


@pytest.mark.slow
@pytest.mark.parametrize("agent", ONE_FOR_EACH_API)
def test_a_stream_outlasts_its_clients_time_out(agent, monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.02)
    ready_at = []

    def is_slow(_):
        ready_at.append(time.monotonic() + 1.5)
        return time.monotonic() < ready_at[0]

    bench = WorkflowBench(
        lambda episode: len(agent(episode, True, timeout=1).play().responses), changes=ON_GPUS, retries=0
    )
    bench.engines.is_slow = is_slow
    assert bench.episode().reward == 1


@pytest.mark.parametrize(("agent", "num_empty"), [(ChatAgent, 32), (ResponsesAgent, 1), (MessagesAgent, 1)])
@pytest.mark.parametrize("catches", [False, True])
def test_an_agent_that_goes_on_when_it_is_out_of_room_is_ended_by_an_error(agent, num_empty, catches):
    errors = []

    def solve(episode):
        playing = agent(episode)
        try:
            while True:
                playing.step()
                playing.history.append({"role": "user", "content": "Call a tool."})
        except (openai.BadRequestError, anthropic.BadRequestError) as error:
            errors.append(json.dumps(error.body))
            if not catches:
                raise
            return len(playing.responses)
        finally:
            playing.client.close()

    episode = WorkflowBench(solve, maxTurns=2, retries=0).episode()
    assert (episode.reward, episode.truncated, len(episode.samples)) == (2 + num_empty if catches else None, True, 1)
    assert ("prompt is too long" if agent is MessagesAgent else "context_length_exceeded") in errors[0]
