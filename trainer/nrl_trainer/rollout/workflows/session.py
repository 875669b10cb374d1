"""What a workflow gets as its first argument."""

import asyncio
import copy
import inspect
import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from nrl_api.errors import UserError
from nrl_trainer.experience import Messages
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.rollout.workflows.built_in_tools import built_in_tool
from nrl_trainer.rollout.workflows.episode_sandbox import AsyncEpisodeSandbox, EpisodeSandbox
from nrl_trainer.rollout.workflows.episode_try import EpisodeTry
from nrl_trainer.rollout.workflows.request_queue import ChatRequest, ChatResponse, TokenRequest
from nrl_trainer.rollout.workflows.threads import run_in_thread
from nrl_trainer.rollout.workflows.tool_calls import ToolCall
from nrl_trainer.rollout.workflows.tools import Tool, Toolbox, result_message

# Code that the model wrote and a tool ran may ask to exit.
_TOOL_ERRORS = (Exception, SystemExit, InfrastructureFault)


class _BaseSession:
    def __init__(
        self, episode_try: EpisodeTry, messages: Messages, seed: int, credentials: Callable[[], tuple[str, str]]
    ) -> None:
        """`credentials` returns the endpoint's URL, and the API key of this try."""
        self.messages = messages
        self.random = random.Random(seed)
        self._try = episode_try
        self._queue = episode_try.queue
        self._credentials = credentials
        self._sandbox = EpisodeSandbox(episode_try, lambda: self.base_url)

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

    def waiting(self) -> AbstractContextManager[None]:
        """Returns a context whose time does not count towards the episode's time-out."""
        return self._try.waiting()

    def choose_sandbox_image(self, image: str | None) -> None:
        """Names the image of the episode's sandbox, before its first use. None leaves the row's."""
        self._try.sandbox_image = image or self._try.sandbox_image

    def _conversation(self, said: str | Messages | None) -> Messages:
        if isinstance(said, str):
            self.messages.append({"role": "user", "content": said})
        messages = self.messages if said is None or isinstance(said, str) else said
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise UserError("chat takes a text, or a list of messages that each have a role and a content")
        return messages

    def _toolbox(self, tools: Sequence[Tool | str]) -> Toolbox:
        return Toolbox([built_in_tool(tool, self._sandbox) if isinstance(tool, str) else tool for tool in tools])

    def _result_for_model(self, error: BaseException) -> BaseException:
        """Returns a tool's own error. A fault of the infrastructure ends the try instead."""
        if fault := self._try.fault_in(error):
            self._try.fail(fault)
        return error


class Session(_BaseSession):
    """The `episode` argument of a plain workflow. Its public names are those of the documented API."""

    @property
    def sandbox(self) -> EpisodeSandbox:
        return self._sandbox

    def generate(
        self, token_ids: Sequence[int], *, max_tokens: int | None = None, stop_token_ids: Sequence[int] = ()
    ) -> ChatResponse:
        """Samples one turn after the given tokens, for code that applies the chat template itself."""
        return self._queue.put(TokenRequest(list(token_ids), _checked(max_tokens), tuple(stop_token_ids))).result()

    def chat(
        self,
        said: str | Messages | None = None,
        *,
        tools: Sequence[Tool | str] = (),
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> str:
        """Samples turns and runs the tools that they call, until one calls none. Returns that turn's text.

        A text is first added to `messages` as the user's. A list is another conversation, which grows in their place.
        """
        messages = self._conversation(said)
        toolbox = self._toolbox(tools)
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
            return self._result_for_model(error)


class AsyncSession(_BaseSession):
    """The `episode` argument of an `async` workflow."""

    @property
    def sandbox(self) -> AsyncEpisodeSandbox:
        return AsyncEpisodeSandbox(self._sandbox)

    async def generate(
        self, token_ids: Sequence[int], *, max_tokens: int | None = None, stop_token_ids: Sequence[int] = ()
    ) -> ChatResponse:
        """Does as `Session.generate`."""
        request = TokenRequest(list(token_ids), _checked(max_tokens), tuple(stop_token_ids))
        return await asyncio.wrap_future(self._queue.put(request))

    async def chat(
        self,
        said: str | Messages | None = None,
        *,
        tools: Sequence[Tool | str] = (),
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> str:
        """Does as `Session.chat`."""
        messages = self._conversation(said)
        toolbox = self._toolbox(tools)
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
            return self._result_for_model(error)


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value


def _chat_request(
    messages: Messages, toolbox: Toolbox, max_tokens: int | None, stop: str | Sequence[str]
) -> ChatRequest:
    stops = (stop,) if isinstance(stop, str) else tuple(stop)
    if not all(isinstance(text, str) and text for text in stops):
        raise UserError(f"chat: stop must be texts that are not empty, but is {stop!r}")
    return ChatRequest(copy.deepcopy(messages), toolbox.schemas, _checked(max_tokens), stops)


def _checked(max_tokens: int | None) -> int | None:
    if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens > 0):
        raise UserError(f"max_tokens must be a whole number above 0, but is {max_tokens!r}")
    return max_tokens
