"""OpenAI's Responses API."""

import json
import time
from collections.abc import Iterable, Iterator
from itertools import count

from nrl_api.schema.base import Json
from nrl_trainer.data.conversations.reasoning import REASONING
from nrl_trainer.rollout.workflows.endpoint import api
from nrl_trainer.rollout.workflows.endpoint.api import ApiCall, ApiError, CallContext
from nrl_trainer.rollout.workflows.endpoint.responses_body import CUSTOM_ARGUMENT, ResponsesBody
from nrl_trainer.rollout.workflows.request_queue import ChatRequest, ChatResponse

# For each type of call, the key of its text and the name of the events that carry that.
_CALL_EVENTS = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}


class ResponsesCall(ApiCall):
    """A request to `/v1/responses`."""

    def __init__(self, body: bytes, context: CallContext) -> None:
        self._body = ResponsesBody.model_validate_json(body)
        super().__init__(self._body, context)
        self.hosted_tools = self._body.hosted_tools()
        self._tools = self._body.offered_tools()
        self._parts = self._body.parts(context.stored_responses)
        self._created_at = int(time.time())
        self._sequence_numbers = count()

    def chat_request(self) -> ChatRequest:
        body = self._body
        instructions = {"role": "system", "content": body.instructions or ""}
        tools = [] if body.extra_field("tool_choice") == "none" else [tool.schema for tool in self._tools.values()]
        messages = api.merged_messages([instructions, *self._parts])
        return ChatRequest(messages, tools, body.max_output_tokens, match_by_meaning=True)

    def response_body(self, response: ChatResponse) -> Json:
        outputs = list(self._outputs(response))
        empty = self._empty_response()
        if self._body.store is not False:
            self._context.stored_responses.add(empty["id"], self._parts, {item["id"]: part for item, part in outputs})
        return empty | {
            "status": "incomplete" if response.truncated else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if response.truncated else None,
            "output": [item for item, _ in outputs],
            "usage": {
                "input_tokens": response.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": response.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": response.prompt_tokens + response.completion_tokens,
            },
        }

    def opening_events(self) -> str:
        created = self._numbered([{"type": "response.created", "response": self._empty_response()}])
        return created + self.keep_alive_event()

    def keep_alive_event(self) -> str:
        """Returns a real event, since Codex measures its idle time between those."""
        return self._numbered([{"type": "response.in_progress", "response": self._empty_response()}])

    def closing_events(self, response: ChatResponse) -> str:
        body = self.response_body(response)
        events = [
            data | {"output_index": index} for index, item in enumerate(body["output"]) for data in _item_events(item)
        ]
        return self._numbered([*events, {"type": f"response.{body['status']}", "response": body}])

    def error_event(self, error: ApiError) -> str:
        details = {"code": error.code or "invalid_prompt", "message": str(error)}
        failed = self._empty_response() | {"status": "failed", "error": details}
        return self._numbered([{"type": "response.failed", "response": failed}])

    def _numbered(self, events: Iterable[Json]) -> str:
        return "".join(api.event(data | {"sequence_number": next(self._sequence_numbers)}) for data in events)

    def _empty_response(self) -> Json:
        return {
            "id": f"resp_{self._context.id}",
            "object": "response",
            "created_at": self._created_at,
            "model": self._context.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "parallel_tool_calls": True,
            "previous_response_id": self._body.previous_response_id,
            "tool_choice": self._body.extra_field("tool_choice") or "auto",
            "tools": [],
            "usage": None,
        }

    def _outputs(self, response: ChatResponse) -> Iterator[tuple[Json, Json]]:
        """Yields each item of the output, with the message for which it stands in a later input."""
        message = response.message_with_thinking_apart()
        suffix = self._context.id
        if thought := message.get(REASONING):
            content = [{"type": "reasoning_text", "text": thought}]
            item = {"id": f"rs_{suffix}", "type": "reasoning", "summary": [], "content": content}
            yield item, {"role": "assistant", REASONING: thought}
        if message["content"] or "tool_calls" not in message:
            status = "incomplete" if response.truncated else "completed"
            content = [{"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}]
            item = {"id": f"msg_{suffix}", "type": "message", "role": "assistant", "status": status, "content": content}
            yield item, {"role": "assistant", "content": message["content"]}
        for index, call in enumerate(message.get("tool_calls", ())):
            yield self._call_item(call, f"{suffix}{index}"), {"role": "assistant", "tool_calls": [call]}

    def _call_item(self, call: Json, suffix: str) -> Json:
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        tool = self._tools.get(name)
        item = {"call_id": call["id"], "name": tool.name if tool else name, "status": "completed"}
        if tool and tool.namespace:
            item["namespace"] = tool.namespace
        if tool and tool.is_custom and isinstance(arguments.get(CUSTOM_ARGUMENT), str):
            return item | {"id": f"ctc_{suffix}", "type": "custom_tool_call", "input": arguments[CUSTOM_ARGUMENT]}
        text = json.dumps(arguments, ensure_ascii=False)
        return item | {"id": f"fc_{suffix}", "type": "function_call", "arguments": text}


def _item_events(item: Json) -> Iterator[Json]:
    of_item = {"item_id": item["id"]}
    if item["type"] in _CALL_EVENTS:
        key, name = _CALL_EVENTS[item["type"]]
        yield {"type": "response.output_item.added", "item": item | {key: "", "status": "in_progress"}}
        yield of_item | {"type": f"{name}.delta", "delta": item[key]}
        yield of_item | {"type": f"{name}.done", key: item[key], "name": item["name"]}
    else:
        (part,) = item["content"]
        of_part = of_item | {"content_index": 0}
        yield {"type": "response.output_item.added", "item": item | {"content": [], "status": "in_progress"}}
        yield of_part | {"type": "response.content_part.added", "part": part | {"text": ""}}
        yield of_part | {"type": f"response.{part['type']}.delta", "delta": part["text"], "logprobs": []}
        yield of_part | {"type": f"response.{part['type']}.done", "text": part["text"], "logprobs": []}
        yield of_part | {"type": "response.content_part.done", "part": part}
    yield {"type": "response.output_item.done", "item": item}
