"""The sampler of a run without a workflow, in which an episode is one completion of its prompt."""

from collections.abc import Collection, Sequence
from typing import Any

from nrl_trainer.experience import Episode, Group, Prompt
from nrl_trainer.models import thinking
from nrl_trainer.rollout.router import EngineRouter
from nrl_trainer.rollout.sampler import RolloutProgress, RolloutRequest
from nrl_trainer.samples import Completion, Request, Sample, derive_seed

_POLL_SECONDS = 0.25


class SingleTurnSampler:
    """Sends all of a request's prompts to the engines at once, and decodes their completions for the rewards."""

    def __init__(
        self, router: EngineRouter, tokenizer: Any, completion_prefix: str | None, stop_tokens: Collection[int]
    ) -> None:
        self._router = router
        self._tokenizer = tokenizer
        self._prefix = completion_prefix or ""
        self._submissions: dict[RolloutRequest, int] = {}
        # Rewards must see where the thinking ends, also where its marks are special tokens.
        self._hidden_tokens = {
            token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special and not thinking.is_mark(token.content)
        }
        self._hidden_tokens.update(stop_tokens)  # A token that ends a turn need not be marked as special.

    def submit(self, request: RolloutRequest) -> None:
        groups = []
        for row, prompt in enumerate(request.prompts):
            seeds = [derive_seed(*request.seed, row, number) for number in range(request.group_size)]
            groups.append(
                [Request(prompt.tokens, seed, row, request.temperature, images=prompt.images) for seed in seeds]
            )
        self._submissions[request] = self._router.submit(groups, request.rotation)

    def poll(self, request: RolloutRequest) -> RolloutProgress:
        submission = self._submissions[request]
        advanced = self._router.poll([submission], _POLL_SECONDS)
        completions = self._router.take(submission)
        if completions is None:
            return RolloutProgress(None, advanced)
        del self._submissions[request]
        return RolloutProgress([self._group(*pair) for pair in zip(request.prompts, completions, strict=True)])

    def close(self) -> None:
        self._submissions.clear()

    def _group(self, prompt: Prompt, completions: Sequence[Completion]) -> Group:
        starts_in_thinking = thinking.opened_by_prompt(self._tokenizer, prompt.tokens, self._prefix)
        episodes = []
        for completion in completions:
            visible_tokens = [token for token in completion.tokens if token not in self._hidden_tokens]
            text = self._prefix + self._tokenizer.decode(visible_tokens)
            sample = Sample(prompt.tokens, completion, prompt.images)
            episodes.append(Episode((sample,), text, starts_in_thinking=starts_in_thinking))
        return Group(prompt, episodes)
