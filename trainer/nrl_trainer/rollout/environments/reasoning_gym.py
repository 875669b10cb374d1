"""Plays reasoning-gym's tasks: one question, one completion, and the score of the task's own verifier."""

from typing import Any

from nrl_api.schema.base import Json
from nrl_api.spec.data import FIRST_HELD_OUT_ROW
from nrl_trainer.rewards.results import SCORE
from nrl_trainer.rollout.environments import conversation
from nrl_trainer.rollout.environments.connection import ServerClient

_INSTRUCTION = "Give your final answer between <answer> and </answer>."


class ReasoningGymWorkflow:
    """A workflow that holds no connection while the model writes, so any of the server's pods can score."""

    def __init__(self, client: ServerClient) -> None:
        self._client = client

    async def play(self, episode: Any, task: object) -> dict[str, float]:
        number = conversation.task_number(task)
        made = await self._ask(episode, {"task": number, "heldOut": number >= FIRST_HELD_OUT_ROW})
        question = made["question"].strip()
        if not conversation.system_prompt(episode):
            question += f"\n\n{_INSTRUCTION}"
        conversation.open_with(episode, task, question)
        completion = conversation.without_thinking(await episode.chat())
        scored = await self._ask(episode, {"entry": made["entry"], "completion": completion})
        return {SCORE: scored["score"]}

    async def _ask(self, episode: Any, request: Json) -> Json:
        async with self._client.messages(episode.waiting) as stream:
            await stream.send(request)
            return await stream.receive()
