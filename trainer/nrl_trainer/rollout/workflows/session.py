"""What a workflow gets as its first argument."""

import asyncio
import copy
import inspect
import random
from collections.abc import Callable, Sequence

from nrl_api.errors import UserError
from nrl_trainer.experience import Messages
from nrl_trainer.rollout.workflows.request_queue import ChatRequest, RequestQueue
from nrl_trainer.rollout.workflows.threads import run_in_thread
from nrl_trainer.rollout.workflows.tool_calls import ToolCall
from nrl_trainer.rollout.workflows.tools import Tool, Toolbox, result_message

_TOOL_ERRORS = (Exception, SystemExit)  # Code that the model wrote and a tool ran may ask to exit.


class _BaseSession:
    def __init__(
        self, queue: RequestQueue, messages: Messages, seed: int, credentials: Callable[[], tuple[str, str]]
    ) -> None:
        """`credentials` returns the OpenAI server's URL, and the API key of this try."""
        self.messages = messages
        self.random = random.Random(seed)
        self._queue = queue
        self._credentials = credentials

    @property
    def cut_off(self) -> bool:
        """Whether the episode has run out of room or of turns."""
        return self._queue.truncated

    @property
    def base_url(self) -> str:
        return self._credentials()[0]

    @property
    def api_key(self) -> str:
        return self._credentials()[1]

    def _conversation(self, said: str | Messages | None) -> Messages:
        if isinstance(said, str):
            self.messages.append({"role": "user", "content": said})
        messages = self.messages if said is None or isinstance(said, str) else said
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise UserError("chat takes a text, or a list of messages that each have a role and a content")
        return messages


class Session(_BaseSession):
    """The `episode` argument of a plain workflow. Its public names are those of the documented API."""

    def chat(
        self,
        said: str | Messages | None = None,
        *,
        tools: Sequence[Tool] = (),
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> str:
        """Samples turns and runs the tools that they call, until one calls none. Returns that turn's text.

        A text is first added to `messages` as the user's. A list is another conversation, which grows in their place.
        """
        messages = self._conversation(said)
        toolbox = Toolbox(tools)
        while True:
            response = self._queue.put(_chat_request(messages, toolbox, max_tokens, stop)).result()
            messages.append(copy.deepcopy(response.message()))  # A copy, since a tool may change its arguments.
            if not response.tool_calls:
                return response.content
            messages += [result_message(call, self._call_tool(toolbox, call)) for call in response.tool_calls]

    def _call_tool(self, toolbox: Toolbox, call: ToolCall) -> object:
        try:
            result = toolbox.bind(call)()
            return asyncio.run(result) if inspect.iscoroutine(result) else result
        except _TOOL_ERRORS as error:
            return error


class AsyncSession(_BaseSession):
    """The `episode` argument of an `async` workflow."""

    async def chat(
        self,
        said: str | Messages | None = None,
        *,
        tools: Sequence[Tool] = (),
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> str:
        """Does as `Session.chat`."""
        messages = self._conversation(said)
        toolbox = Toolbox(tools)
        while True:
            response = await asyncio.wrap_future(self._queue.put(_chat_request(messages, toolbox, max_tokens, stop)))
            messages.append(copy.deepcopy(response.message()))  # A copy, since a tool may change its arguments.
            if not response.tool_calls:
                return response.content
            messages += [result_message(call, await self._call_tool(toolbox, call)) for call in response.tool_calls]

    async def _call_tool(self, toolbox: Toolbox, call: ToolCall) -> object:
        """Returns the tool's result or error. A plain tool gets a thread, or it would hold up all other episodes."""
        try:
            tool = toolbox.bind(call)
            if inspect.iscoroutinefunction(tool):
                result = tool()
            else:
                result = await asyncio.wrap_future(run_in_thread(tool).outcome)
            return await result if inspect.isawaitable(result) else result
        except _TOOL_ERRORS as error:
            return error


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value


def _chat_request(
    messages: Messages, toolbox: Toolbox, max_tokens: int | None, stop: str | Sequence[str]
) -> ChatRequest:
    stops = (stop,) if isinstance(stop, str) else tuple(stop)
    if not all(isinstance(text, str) and text for text in stops):
        raise UserError(f"chat: stop must be texts that are not empty, but is {stop!r}")
    if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens > 0):
        raise UserError(f"chat: max_tokens must be a whole number above 0, but is {max_tokens!r}")
    return ChatRequest(copy.deepcopy(messages), toolbox.schemas, max_tokens, stops)
