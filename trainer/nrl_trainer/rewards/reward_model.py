"""The reward `reward-model`: an auxiliary model reads the whole conversation, and its one output is the score."""

from collections.abc import Sequence
from dataclasses import dataclass

from nrl_trainer.data.conversations.reasoning import OPEN_TAG
from nrl_trainer.experience import Messages
from nrl_trainer.rewards.auxiliary_client import AuxiliaryRequest, AuxiliaryResponse, send_and_wait
from nrl_trainer.rewards.protocol import RewardFailure, RewardInput, RewardOutcome, RewardResources, Score


@dataclass(frozen=True)
class ModelReward:
    """A `RewardFn` that gives a reward model's score as it is."""

    model_name: str

    def problems(self, columns: Sequence[str], field: str) -> list[str]:
        del columns, field  # It reads only the conversation.
        return []

    def __call__(self, inputs: Sequence[RewardInput], resources: RewardResources) -> list[RewardOutcome]:
        requests = [
            AuxiliaryRequest(_conversation(reward_input), reward_input.seed, reward_input.group, asks_for_reward=True)
            for reward_input in inputs
        ]
        return [_outcome(response) for response in send_and_wait(resources.models[self.model_name], requests)]


def _conversation(reward_input: RewardInput) -> Messages:
    """Returns the prompt, followed by the completion or by all that a workflow has added."""
    prompt = reward_input.prompt
    prompt_messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    opening = f"{OPEN_TAG}\n" if reward_input.starts_in_thinking else ""  # The policy's template has written it.
    added = reward_input.messages or [{"role": "assistant", "content": opening + reward_input.text}]
    return [message | {"content": message.get("content") or ""} for message in (*prompt_messages, *added)]


def _outcome(response: AuxiliaryResponse) -> RewardOutcome:
    try:
        if response.reward is None:
            raise ValueError(response.error)
        return Score(response.reward)
    except ValueError as error:
        return RewardFailure.of(error)
