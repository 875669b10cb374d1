"""The endpoint, with OpenAI's own client. The engines are a scripted stand-in."""

import json
import socket
from urllib.parse import urlsplit

import openai
import pytest

from tests.support.trainer.endpoint_agents import openai_client
from tests.support.trainer.workflow_bench import END, ON_GPUS, WorkflowBench, call

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]
HI = [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize("streams", [False, True])
def test_a_conversation_with_tools_is_one_sample(streams):
    seen = []

    def solve(episode):
        def complete():
            asked = {"model": "any", "messages": episode.messages, "tools": TOOLS}
            if not streams:
                return client.chat.completions.create(**asked)
            with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
                return stream.get_final_completion()

        with openai_client(episode) as client:
            seen.append(complete())
            message = seen[0].choices[0].message
            parts = [{"type": "text", "text": "3"}]
            episode.messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": parts}]
            seen.extend([complete(), client.models.list()])

    calling = 'hello <tool_call>{"name":"add","arguments":{"a":1}}</tool_call>'
    bench = WorkflowBench(solve, [calling + END, f"three{END}"], retries=0)
    (sample,) = bench.episode().samples
    glue = f"\n<|im_start|>user\n<tool_response>\n3\n</tool_response>{END}\n<|im_start|>assistant\n"
    assert bench.marked(sample) == f"[{calling}{END}]{glue}[three{END}]"
    (first,) = seen[0].choices
    (second,) = seen[1].choices
    assert (first.finish_reason, first.message.content) == ("tool_calls", "hello")
    assert json.loads(first.message.tool_calls[0].function.arguments) == {"a": 1}
    assert (second.finish_reason, second.message.content, seen[1].usage.total_tokens) == ("stop", "three", len(sample))
    assert [model.id for model in seen[2]] == ["org/model"]


def test_limits_are_kept_and_sampling_settings_are_ignored_aloud(caplog):
    choices = []

    def solve(episode):
        with openai_client(episode) as client:
            for settings in (
                {"max_completion_tokens": 2, "temperature": 0, "top_p": 0.1},
                {"stop": ["b"], "max_tokens": 10**6, "temperature": 0},
                {"tools": TOOLS, "tool_choice": "none"},
                {},
            ):
                choices.extend(client.chat.completions.create(model="any", messages=HI, **settings).choices)

    bench = WorkflowBench(solve, [f"abc{END}", f"abc{END}", call("add") + END], maxTurns=3, retries=0)
    assert len(bench.episode().samples) == 3
    answers = [("ab", "length"), ("a", "stop"), (call("add"), "stop"), ("", "length")]
    assert [(choice.message.content, choice.finish_reason) for choice in choices] == answers
    assert [(request.temperature, request.max_tokens) for request in bench.engines.requests[:2]] == [
        (None, 2),
        (None, 512),
    ]
    assert caplog.messages == ["The endpoint ignores temperature, top_p: the manifest says how the model samples"]


def test_what_cannot_be_served_gets_an_error_of_openais_shape():
    broken = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "add", "arguments": "{"}}]}
    cases = {
        "n is not supported": {"n": 2},
        "tool_choice is not supported": {"tools": TOOLS, "tool_choice": "required"},
        "response_format is not supported": {"response_format": {"type": "json_object"}},
        "messages: List should have at least 1": {"messages": []},
        "messages.0.content": {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        "The arguments of a call are not JSON": {"messages": [*HI, broken]},
        "cannot make tokens of the messages: the model's chat template refuses": {"messages": HI * 2},
    }

    def solve(episode):
        with openai_client(episode) as client:
            for words, changes in cases.items():
                with pytest.raises(openai.BadRequestError) as refusal:
                    client.chat.completions.create(**{"model": "any", "messages": HI} | changes)
                assert refusal.value.body["message"].startswith(words)
            with pytest.raises(openai.NotFoundError, match="POST /v1/chat/completions"):
                client.embeddings.create(model="any", input="hi")
        return len(episode.chat())

    assert WorkflowBench(solve, family="gemma", retries=0).episode().reward == 4


def test_a_key_is_one_episodes_and_the_port_closes_with_the_run():
    keys = []
    urls = set()

    def solve(episode):
        for key in ["wrong", *keys]:
            with openai_client(episode, api_key=key) as client, pytest.raises(openai.AuthenticationError) as refusal:
                client.chat.completions.create(model="any", messages=HI)
            assert refusal.value.code == "invalid_api_key"
        keys.append(episode.api_key)
        urls.add(episode.base_url)
        with openai_client(episode) as client:
            client.chat.completions.create(model="any", messages=episode.messages)

    bench = WorkflowBench(solve, lambda prompt: prompt.split("question ")[1][0] + END, concurrency=1, retries=0)
    assert [episode.text for group in bench.groups(rows=3) for episode in group.episodes] == ["0", "1", "2"]
    (address,) = map(urlsplit, urls)
    assert address.hostname == "127.0.0.1"
    assert len(set(keys)) == 3
    assert min(map(len, keys)) > 40
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((address.hostname, address.port))


def test_a_reply_whose_client_has_left_is_not_learned():
    left = []

    def solve(episode):
        with openai_client(episode) as client:
            with pytest.raises(openai.APITimeoutError):
                client.chat.completions.create(model="any", messages=HI, timeout=0.3)
            client.models.list()  # By now the server has seen it leave.
        left.append(True)
        episode.chat()

    bench = WorkflowBench(solve, changes=ON_GPUS, retries=0)
    bench.engines.is_slow = lambda _: not left
    assert (len(bench.episode().samples), len(bench.engines.requests), bench.engines.owed) == (1, 2, {})
