"""Plays verifiers' episodes. The bridge in its pod runs them, and calls back for the model's turns and the sandbox."""

import asyncio
import base64
from dataclasses import asdict
from typing import Any

from nrl_api.errors import UserError
from nrl_api.schema.base import Json
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.rewards.results import SCORE
from nrl_trainer.rollout.environments import conversation
from nrl_trainer.rollout.environments.connection import MessageStream, ServerClient

_CHAT_PATHS = ("chat/completions", "responses", "messages")


class VerifiersWorkflow:
    """A workflow with one connection for each episode, whose other end is `nrl_pod.environments.verifiers_bridge`."""

    def __init__(self, client: ServerClient, spec: TrainingSpec) -> None:
        self._client = client
        self._sandbox_has_network = bool(spec.sandbox_pool and spec.sandbox_pool.allow_egress)

    async def play(self, episode: Any, task: object) -> Json:
        request = {"task": conversation.task_number(task), "system_prompt": conversation.system_prompt(episode)}
        async with self._client.messages(episode.waiting) as stream:
            await stream.send(request)
            result = await self._answer_calls(episode, stream)
        return {**result["metrics"], SCORE: result["reward"]}

    async def _answer_calls(self, episode: Any, stream: MessageStream) -> Json:
        """Returns the episode's result. Calls run side by side, since the bridge may give up one that takes long."""
        receiving = asyncio.create_task(stream.receive())
        tasks: set[asyncio.Task[Any]] = {receiving}
        try:
            while True:
                done, tasks = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                await asyncio.gather(*done)
                if receiving not in done:
                    continue
                message = receiving.result()
                if "call" not in message:
                    return message
                receiving = asyncio.create_task(stream.receive())
                tasks |= {receiving, asyncio.create_task(self._answer(episode, stream, message))}
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self, episode: Any, stream: MessageStream, call: Json) -> None:
        reply: Json
        if call["call"] == "generate":
            reply = {"result": await _generate(episode, call)}
        elif call["call"] == "chat":
            reply = {"result": await _chat(episode, call)}
        else:
            try:
                reply = {"result": await self._use_sandbox(episode, call)}
            except (OSError, ValueError, UserError) as error:  # Such as a missing file. A lost sandbox is none of them.
                reply = {"error": str(error)}
        await stream.send(reply | {"id": call["id"]})

    async def _use_sandbox(self, episode: Any, call: Json) -> object:
        match call["call"]:
            case "open":
                if call["needs_no_network"] and self._sandbox_has_network:
                    raise UserError("the task limits its network, and spec.sandbox.allowEgress opens all of it")
                episode.choose_sandbox_image(call["image"])
                return None
            case "run":
                return asdict(await episode.sandbox.run(call["command"], env=call["env"]))
            case "write":
                return await episode.sandbox.write(call["path"], base64.b64decode(call["data"]))
            case "read":
                data = await episode.sandbox.read_bytes(call["path"])
                return base64.b64encode(data[: call["max_bytes"]]).decode()
        raise ValueError(f"there is no call {call['call']}")


async def _generate(episode: Any, call: Json) -> Json:
    turn = await episode.generate(
        call["token_ids"], max_tokens=call["max_tokens"], stop_token_ids=call["stop_token_ids"]
    )
    finish_reason = "length" if turn.truncated else "stop"
    return {"token_ids": turn.tokens, "logprobs": turn.logprobs, "finish_reason": finish_reason}


async def _chat(episode: Any, call: Json) -> Json:
    if call["path"] not in _CHAT_PATHS:
        return {"status": 404, "text": f"there is no /v1/{call['path']}", "content_type": "text/plain"}
    async with conversation.post_to_endpoint(episode, call["path"], call["body"]) as response:
        return {"status": response.status, "text": await response.text(), "content_type": response.content_type}
