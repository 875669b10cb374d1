"""What a workflow gets as its first argument."""

import asyncio
import copy
import inspect
import random
from collections.abc import Callable, Sequence

from nrl_api.errors import UserError
from nrl_trainer.experience import Messages
from nrl_trainer.rollout.workflows.request_queue import ChatRequest, ChatResponse, RequestQueue
from nrl_trainer.rollout.workflows.threads import in_thread
from nrl_trainer.rollout.workflows.tool_calls import Call
from nrl_trainer.rollout.workflows.tools import Tool, Toolbox, result_of

_TOOL_ERRORS = (Exception, SystemExit)  # Code that the model wrote and a tool ran may ask to exit.


class _Base:
    def __init__(self, line: RequestQueue, messages: Messages, seed: int, admit: Callable[[], tuple[str, str]]) -> None:
        """`admit` gives the endpoint's address, and a key to it."""
        self.messages = messages
        self.random = random.Random(seed)
        self._line = line
        self._admit = admit

    @property
    def cut_off(self) -> bool:
        """Whether a reply was refused for lack of room or of turns."""
        return self._line.truncated

    @property
    def base_url(self) -> str:
        return self._admit()[0]

    @property
    def api_key(self) -> str:
        return self._admit()[1]

    def _conversation(self, said: str | Messages | None) -> Messages:
        if isinstance(said, str):
            self.messages.append({"role": "user", "content": said})
        messages = self.messages if said is None or isinstance(said, str) else said
        if not (isinstance(messages, list) and messages and all(isinstance(m, dict) and "role" in m for m in messages)):
            raise UserError("chat takes a text, or a list of messages that each have a role and a content")
        return messages


class Session(_Base):
    def chat(
        self,
        said: str | Messages | None = None,
        *,
        tools: Sequence[Tool] = (),
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> str:
        """Has the model reply, and runs the tools that it calls until it calls none. Returns its last words.

        A text is first added to `messages` as the user's. A list is another conversation, which grows in their place.
        """
        messages = self._conversation(said)
        toolbox = Toolbox(tools)
        while True:
            answer = self._line.ask(_question(messages, toolbox, max_tokens, stop)).result()
            if not _goes_on(messages, answer):
                return answer.content
            messages += [result_of(call, self._use(toolbox, call)) for call in answer.calls]

    def _use(self, toolbox: Toolbox, call: Call) -> object:
        try:
            result = toolbox.bound(call)()
            return asyncio.run(result) if inspect.iscoroutine(result) else result
        except _TOOL_ERRORS as error:
            return error


class AsyncSession(_Base):
    async def chat(
        self,
        said: str | Messages | None = None,
        *,
        tools: Sequence[Tool] = (),
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> str:
        """As `Session.chat`."""
        messages = self._conversation(said)
        toolbox = Toolbox(tools)
        while True:
            answer = await asyncio.wrap_future(self._line.ask(_question(messages, toolbox, max_tokens, stop)))
            if not _goes_on(messages, answer):
                return answer.content
            messages += [result_of(call, await self._use(toolbox, call)) for call in answer.calls]

    async def _use(self, toolbox: Toolbox, call: Call) -> object:
        """A plain tool gets a thread, or it would hold up every other episode."""
        try:
            tool = toolbox.bound(call)
            result = tool() if inspect.iscoroutinefunction(tool) else await asyncio.wrap_future(in_thread(tool).outcome)
            return await result if inspect.isawaitable(result) else result
        except _TOOL_ERRORS as error:
            return error


def _question(messages: Messages, toolbox: Toolbox, max_tokens: int | None, stop: str | Sequence[str]) -> ChatRequest:
    stops = (stop,) if isinstance(stop, str) else tuple(stop)
    if not all(isinstance(each, str) and each for each in stops):
        raise UserError(f"chat: stop must be texts that are not empty, but is {stop!r}")
    if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens > 0):
        raise UserError(f"chat: max_tokens must be a whole number above 0, but is {max_tokens!r}")
    return ChatRequest(copy.deepcopy(messages), toolbox.schemas, max_tokens, stops)


def _goes_on(messages: Messages, answer: ChatResponse) -> bool:
    messages.append(copy.deepcopy(answer.message()))  # A tool may change its arguments.
    return bool(answer.calls)
