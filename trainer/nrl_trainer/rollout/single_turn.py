"""The sampler for rows without a workflow or an environment, where an episode is one completion of its prompt."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from nrl_trainer.data.chat.completion_text import CompletionDecoder
from nrl_trainer.experience import Episode, Group, Prompt
from nrl_trainer.rollout.router import EngineRouter
from nrl_trainer.rollout.sampler import FinishedGroup, RolloutProgress, RolloutRequest, StreamProgress
from nrl_trainer.samples import Completion, Request, Sample, derive_seed

_POLL_SECONDS = 0.25
_SHARED_POLL_SECONDS = 0.02


class SingleTurnSampler:
    """Sends all of a request's prompts to the engines at once, and decodes the completions that they have not."""

    def __init__(
        self,
        router: EngineRouter,
        tokenizer: Any,
        completion_prefix: str | None,
        stop_tokens: Collection[int],
        *,
        shares_engines: bool = False,
    ) -> None:
        """If it `shares_engines` with episode workers, whose calls would wait for its own, it keeps those short."""
        self._poll_seconds = _SHARED_POLL_SECONDS if shares_engines else _POLL_SECONDS
        self._router = router
        self._decoder = CompletionDecoder(tokenizer, stop_tokens, completion_prefix)
        self._submissions: dict[RolloutRequest, int] = {}

    def submit(self, request: RolloutRequest) -> None:
        groups = []
        for row, prompt in enumerate(request.prompts):
            seeds = [derive_seed(*request.seed, row, number) for number in range(request.group_size)]
            request_with = partial(
                Request,
                prompt.tokens,
                group=row,
                temperature=request.temperature,
                max_tokens=request.max_new_tokens,
                images=prompt.images,
                eval_filter=request.eval_filter,
                wants_text=True,
            )
            groups.append([request_with(seed=seed) for seed in seeds])
        self._submissions[request] = self._router.submit(groups, request.rotation, separately=request.streams)

    def poll(self, request: RolloutRequest) -> RolloutProgress:
        submission = self._submissions[request]
        advanced = self._router.poll([submission], self._poll_seconds)
        completions = self._router.take(submission)
        if completions is None:
            return RolloutProgress(None, advanced)
        del self._submissions[request]
        return RolloutProgress([self._group(*pair) for pair in zip(request.prompts, completions, strict=True)])

    def poll_groups(self, requests: Sequence[RolloutRequest], seconds: float) -> StreamProgress:
        submissions = {self._submissions[request] for request in requests}
        advanced = self._router.poll(submissions, min(seconds, self._poll_seconds))
        finished = []
        for request in requests:
            completions_by_row, is_over = self._router.take_groups(self._submissions[request])
            for row, completions in completions_by_row.items():
                finished.append(FinishedGroup(request, row, self._group(request.prompts[row], completions)))
            if is_over:
                del self._submissions[request]
        return StreamProgress(finished, advanced)

    def close(self) -> None:
        self._submissions.clear()

    def _group(self, prompt: Prompt, completions: Sequence[Completion]) -> Group:
        starts_in_thinking = self._decoder.starts_in_thinking(prompt.tokens)
        episodes = []
        for completion in completions:
            text = completion.take_text()
            if text is None:
                text = self._decoder.text(completion.tokens)
            sample = Sample(prompt.tokens, completion, prompt.images)
            episodes.append(Episode((sample,), text, starts_in_thinking=starts_in_thinking))
        return Group(prompt, episodes)
