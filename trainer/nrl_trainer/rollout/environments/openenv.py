"""Plays OpenEnv's episodes. Each is one session on the server's WebSocket: a reset, and a step for each action."""

import asyncio
import hashlib
import http.client
import json
import math
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from nrl_api.errors import UserError, one_line
from nrl_api.schema.base import Json
from nrl_api.spec.environment import Environment
from nrl_pod.environments.settings import MAX_MESSAGE_BYTES
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.rewards.results import SCORE
from nrl_trainer.rollout.environments import conversation, openenv_format
from nrl_trainer.rollout.environments.connection import EnvironmentFailure, ServerClient, Waiting
from nrl_trainer.rollout.environments.openenv_format import ActionFormat

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

_FULL_POLL_SECONDS = 2  # Another worker's episode may have ended. This one's own wake a waiting episode at once.
_CLOSE_SECONDS = 10
_SCHEMA_SECONDS = 60


class _ServerError(EnvironmentFailure):
    def __init__(self, details: Json) -> None:
        super().__init__(one_line(f"{details.get('code')}: {details.get('message')} {details.get('errors', '')}", 2000))
        self.details = details


class _Session:
    """One episode's environment, and the rewards that it has given."""

    def __init__(self, client: ServerClient, websocket: "ClientConnection") -> None:
        self.rewards: list[float] = []
        self.is_done = False
        self._client = client
        self._websocket = websocket

    async def request(self, kind: str, data: Json | None = None) -> Json:
        from websockets.exceptions import ConnectionClosed

        message = {"type": kind} if data is None else {"type": kind, "data": data}
        with suppress(ConnectionClosed):  # A server that is full says so, and closes at once.
            await self._websocket.send(json.dumps(message))
        with self._client.noticing_loss(ConnectionClosed):
            reply = json.loads(await self._websocket.recv())
        if reply["type"] == "error":
            raise _ServerError(reply["data"])
        result: Json = reply["data"]
        return result

    async def step(self, action: Json) -> Json:
        """Returns the observation."""
        result = await self.request("step", action)
        self.rewards.append(float(result.get("reward") or 0))
        self.is_done = result["done"]
        observation: Json = result["observation"]
        return observation

    async def close(self) -> None:
        """The server frees the session's place before it closes the connection."""
        from websockets.exceptions import ConnectionClosed

        try:
            with suppress(ConnectionClosed, TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await self._websocket.send(json.dumps({"type": "close"}))
                    await self._websocket.wait_closed()
        finally:
            self._websocket.transport.abort()


class OpenEnvWorkflow:
    """The workflow for the episodes of one environment in one worker."""

    def __init__(self, client: ServerClient, environment: Environment) -> None:
        self._client = client
        self._environment = environment
        self._format: ActionFormat | None = None
        self._session_ended = asyncio.Condition()

    async def play(self, episode: Any, **columns: Any) -> dict[str, float]:
        action_format = self._format = self._format or await self._read_format(episode.waiting)
        async with self._session(episode.waiting) as session:
            tools = await _list_tools(session) if action_format.is_tool_call else []
            first = await session.request("reset", _reset_arguments(self._environment.args or {}, columns))
            if first["done"]:
                raise EnvironmentFailure("the episode was done at its reset")
            texts = [openenv_format.observation_text(first["observation"], is_first=True), action_format.instruction]
            conversation.open_with(episode, columns.get("task"), "\n\n".join(filter(None, texts)))
            if action_format.is_tool_call:
                await _play_with_tools(episode, session, tools)
                return {SCORE: math.fsum(session.rewards), "steps": len(session.rewards)}
            num_invalid = await _play_with_actions(episode, session, action_format)
            return {SCORE: math.fsum(session.rewards), "steps": len(session.rewards), "invalidActions": num_invalid}

    async def _read_format(self, waiting: Waiting) -> ActionFormat:
        with await self._client.connect(waiting) as connection, self._client.noticing_loss(http.client.HTTPException):
            status, body = await asyncio.to_thread(_get, connection, self._client.host, "/schema")
        if status >= 500:
            raise InfrastructureFault(f"the environment's server answered {status} for /schema")
        if status != 200:
            raise UserError(f"the server answered {status} for /schema; is it OpenEnv's?")
        return ActionFormat(json.loads(body)["action"])

    @asynccontextmanager
    async def _session(self, waiting: Waiting) -> AsyncIterator[_Session]:
        session = await self._try_to_join(waiting)
        with nullcontext() if session else waiting():
            while not session:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_FULL_POLL_SECONDS), self._session_ended:
                        await self._session_ended.wait()
                session = await self._try_to_join(nullcontext)
        try:
            yield session
        finally:
            await session.close()
            async with self._session_ended:
                self._session_ended.notify()

    async def _try_to_join(self, waiting: Waiting) -> _Session | None:
        """Returns None if the server is full."""
        from websockets.asyncio.client import connect
        from websockets.exceptions import WebSocketException

        connection = await self._client.connect(waiting)
        options: Json = {"max_size": MAX_MESSAGE_BYTES, "ping_interval": None, "compression": None, "proxy": None}
        limit = self._environment.timeout_seconds
        with self._client.noticing_loss(WebSocketException):
            websocket = await connect(f"ws://{self._client.host}/ws", sock=connection, open_timeout=limit, **options)
        session = _Session(self._client, websocket)
        try:
            async with asyncio.timeout(limit):
                await session.request("state")  # It changes nothing, and shows whether the session was admitted.
        except BaseException as error:
            code = error.details.get("code") if isinstance(error, _ServerError) else None
            if code == "EXECUTION_ERROR":  # Some environments have no state before their reset.
                return session
            websocket.transport.abort()
            if code == "CAPACITY_REACHED":
                return None
            raise
        return session


async def _play_with_actions(episode: Any, session: _Session, action_format: ActionFormat) -> int:
    """Returns the number of completions that were no valid action. Each costs a turn, and the model is told why."""
    num_invalid = 0
    text = None
    while not session.is_done:
        completion = await episode.chat(text)
        if episode.cut_off:
            break
        action = action_format.parse(conversation.without_thinking(completion))
        complaint = "it has no JSON object" if action is None else None
        if action is not None:
            try:
                text = openenv_format.observation_text(await session.step(action))
            except _ServerError as error:
                if not (complaint := action_format.complaint(action, error.details)):
                    raise
        if complaint:
            num_invalid += 1
            text = f"That is no valid action: {complaint}"
    return num_invalid


async def _list_tools(session: _Session) -> list[Json]:
    observation = (await session.request("step", {"type": "list_tools"}))["observation"]
    if not observation.get("tools"):
        raise EnvironmentFailure(one_line(f"the server lists no tools: {observation}"))
    return list(map(openenv_format.tool_schema, observation["tools"]))


async def _play_with_tools(episode: Any, session: _Session, tools: list[Json]) -> None:
    """Ends when the environment is done, or the model calls no tool."""
    messages = list(episode.messages)
    while True:
        body = {"model": "policy", "messages": messages, "tools": tools}
        async with conversation.post_to_endpoint(episode, "chat/completions", body) as response:
            if not response.ok:
                raise UserError(one_line(await response.text(), 400))
            message = (await response.json())["choices"][0]["message"]
        messages.append(message)
        if not message.get("tool_calls"):
            return
        for call in message["tool_calls"]:
            name = call["function"]["name"]
            arguments = json.loads(call["function"]["arguments"])
            observation = await session.step({"type": "call_tool", "tool_name": name, "arguments": arguments})
            if isinstance(error := observation.get("error"), dict) and error.get("error_type") == "transport_error":
                raise InfrastructureFault(one_line(f"the environment lost its tool {name}: {error['message']}", 300))
            if session.is_done:
                return
            text = openenv_format.tool_result_text(observation)
            messages.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": text})


def _reset_arguments(args: Json, columns: Json) -> Json:
    """Returns `args` with the row's columns. The seed comes from the row alone, so a group has one task."""
    row = {name: value for name, value in columns.items() if value is not None}
    arguments = {name: value for name, value in row.items() if name != "prompt"}
    task = arguments.get("task")
    if type(task) is int:
        seed = arguments.pop("task")
    else:
        digest = hashlib.sha256(json.dumps(row, sort_keys=True, default=repr).encode()).digest()
        seed = int.from_bytes(digest[:4]) // 2
    return {"seed": seed} | args | arguments


def _get(connection: socket.socket, host: str, path: str) -> tuple[int, bytes]:
    connection.settimeout(_SCHEMA_SECONDS)
    with closing(http.client.HTTPConnection(host)) as client:
        client.sock = connection
        client.request("GET", path)
        response = client.getresponse()
        return response.status, response.read()
