"""A small agent for each API, on its real client. Each keeps its history as that client's users do."""

import json

import anthropic
import openai

SYSTEM = "Be brief."
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"name": "add", "description": "Adds."}


def openai_client(episode, **changes):
    settings = {"base_url": episode.base_url, "api_key": episode.api_key, "max_retries": 0} | changes
    return openai.OpenAI(**settings, http_client=openai.DefaultHttpxClient(trust_env=False, verify=False))


def anthropic_client(episode, **changes):
    settings = {"base_url": episode.base_url, "api_key": episode.api_key, "max_retries": 0} | changes
    return anthropic.Anthropic(**settings, http_client=anthropic.DefaultHttpxClient(trust_env=False, verify=False))


def added(arguments):
    return str(arguments["a"] + arguments["b"])


class Agent:
    """`step` takes one turn, runs its calls, and returns whether there were any."""

    def __init__(self, episode, streams=False, **client_changes):
        self.client = self.new_client(episode, **client_changes)
        self.streams = streams
        self.history = [{"role": "user", "content": "Add."}]
        self.responses = []
        self.events = []

    def play(self):
        with self.client:
            while self.step():
                pass
        return self


class ChatAgent(Agent):
    new_client = staticmethod(openai_client)

    def step(self):
        tools = [{"type": "function", "function": ADD | {"parameters": PARAMETERS}}]
        asked = {"model": "any", "messages": [{"role": "system", "content": SYSTEM}, *self.history], "tools": tools}
        if self.streams:
            with self.client.chat.completions.stream(**asked) as stream:
                self.events.append([event.type for event in stream])
                response = stream.get_final_completion()
        else:
            response = self.client.chat.completions.create(**asked)
        self.responses.append(response)
        message = response.choices[0].message
        self.history.append(message)
        for call in message.tool_calls or ():
            result = added(json.loads(call.function.arguments))
            self.history.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return bool(message.tool_calls)


class ResponsesAgent(Agent):
    new_client = staticmethod(openai_client)

    def conversation(self):
        return {"input": self.history, "store": False}

    def keep(self, output, results):
        self.history += [*output, *results]

    def step(self):
        tools = [ADD | {"type": "function", "parameters": PARAMETERS}]
        asked = {"model": "any", "instructions": SYSTEM, "tools": tools, **self.conversation()}
        if self.streams:
            with self.client.responses.stream(**asked) as stream:
                events = list(stream)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            self.events.append([event.type for event in events])
            response = events[-1].response
        else:
            response = self.client.responses.create(**asked)
        self.responses.append(response)
        results = [
            {"type": "function_call_output", "call_id": item.call_id, "output": added(json.loads(item.arguments))}
            for item in response.output
            if item.type == "function_call"
        ]
        self.keep(response.output, results)
        return bool(results)


class PreviousResponseAgent(ResponsesAgent):
    def conversation(self):
        if not self.responses:
            return {"input": "Add."}
        return {"input": self.history, "previous_response_id": self.responses[-1].id}

    def keep(self, output, results):
        self.history = results


class ItemReferenceAgent(ResponsesAgent):
    def conversation(self):
        return {"input": self.history}

    def keep(self, output, results):
        self.history += [*({"type": "item_reference", "id": item.id} for item in output), *results]


class MessagesAgent(Agent):
    new_client = staticmethod(anthropic_client)
    thinking = "adaptive"

    def step(self):
        header = f"x-anthropic-billing-header: cc_version=2; cch={len(self.history)};"
        system = [
            {"type": "text", "text": header},
            {"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}},
        ]
        asked = {"model": "any", "max_tokens": 1000, "system": system, "messages": self.history}
        asked |= {"tools": [ADD | {"input_schema": PARAMETERS}], "thinking": {"type": self.thinking}}
        if self.streams:
            with self.client.messages.stream(**asked) as stream:
                self.events.append([event.type for event in stream])
                response = stream.get_final_message()
        else:
            response = self.client.messages.create(**asked)
        self.responses.append(response)
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": added(block.input)}
            for block in response.content
            if block.type == "tool_use"
        ]
        self.history.append({"role": "assistant", "content": response.content})
        if results:
            self.history.append({"role": "user", "content": results[::-1]})
        return bool(results)


class MessagesAgentWithoutThinking(MessagesAgent):
    thinking = "disabled"
