"""How rewards and distillation send requests to an auxiliary model.

A transport never blocks. Its `exchange` is a generator that yields until the responses are there, so that the same
code serves callers that sleep between polls and callers that await.
"""

import asyncio
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from nrl_api.causes import Cause, RetryableError
from nrl_trainer import failures
from nrl_trainer.experience import Messages
from nrl_trainer.samples import Request, TokenScores, derive_seed

_FIRST_POLL_SECONDS = 0.005
_LONGEST_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class AuxiliaryRequest:
    """A conversation for an auxiliary model to continue, or for a reward model to score."""

    messages: Messages
    seed: int
    group: int  # On CPUs, the requests of a group are computed together and apart from all others.
    asks_for_reward: bool = False


AnyRequest = AuxiliaryRequest | Request  # The second is for a teacher, which reads the policy's tokens.


@dataclass(frozen=True)
class AuxiliaryResponse:
    """An auxiliary model's completion or scores, or the reason why it has none."""

    text: str = ""
    truncated: bool = False
    error: str | None = None  # Why the request could not be sent to the model.
    scores: TokenScores | None = None  # A teacher's.
    reward: float | None = None  # A reward model's.


class AuxiliaryEngineLost(BaseException):
    """An auxiliary model's engine is gone. It is no Exception, so that no reward's handler turns it into a 0."""


Exchange = Generator[None, None, list[AuxiliaryResponse]]  # Yields for as long as responses are missing.


class AuxiliaryTransport(Protocol):
    """Carries requests to the engines of one auxiliary model."""

    def exchange(self, requests: Sequence[AnyRequest]) -> Exchange: ...


def send_and_wait(transport: AuxiliaryTransport, requests: Sequence[AuxiliaryRequest]) -> list[AuxiliaryResponse]:
    """Returns the response to each request, in order."""
    (responses,) = wait_for_all([transport.exchange(requests)])
    return responses


def wait_for_all(exchanges: Sequence[Exchange]) -> list[list[AuxiliaryResponse]]:
    """Returns the responses of each exchange. All of them are under way together."""
    finished: dict[int, list[AuxiliaryResponse]] = {}
    intervals = _poll_intervals()
    while True:
        for index, exchange in enumerate(exchanges):
            if index not in finished and (responses := _poll(exchange)) is not None:
                finished[index] = responses
        if len(finished) == len(exchanges):
            return [finished[index] for index in range(len(exchanges))]
        time.sleep(next(intervals))


@contextmanager
def reporting_lost_engines() -> Iterator[None]:
    """Turns the loss of an engine into an error after which the run restarts."""
    try:
        yield
    except AuxiliaryEngineLost as lost:
        failure = failures.describe(lost.__cause__ or lost)
        cause = failure.cause if failure.cause and failure.cause.budget else Cause.CRASHED
        message = f"an engine of spec.auxiliaryModels failed: {failure.message}"
        raise RetryableError(message, cause, failure.address) from lost.__cause__


class AuxiliaryModelClient:
    """The object that a user's function finds in `auxiliary_models[name]`."""

    def __init__(self, transport: AuxiliaryTransport, seed: int) -> None:
        self._transport = transport
        self._seed = seed
        self._request_numbers = count()

    def ask(self, prompts: Sequence[str | Messages]) -> list[str]:
        """Returns the model's completion of each prompt."""
        return _texts(send_and_wait(self._transport, self._requests(prompts)))

    async def ask_async(self, prompts: Sequence[str | Messages]) -> list[str]:
        """Does the same as `ask` without blocking the event loop."""
        exchange = self._transport.exchange(self._requests(prompts))
        intervals = _poll_intervals()
        while (responses := _poll(exchange)) is None:  # noqa: ASYNC110 - the transport has no event to wait for
            await asyncio.sleep(next(intervals))
        return _texts(responses)

    def _requests(self, prompts: Sequence[str | Messages]) -> list[AuxiliaryRequest]:
        if isinstance(prompts, str) or not all(map(_is_prompt, prompts)):
            raise TypeError("ask takes a list of prompts, each text or a list of messages whose contents are text")
        requests = []
        for index, prompt in enumerate(prompts):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            seed = derive_seed(self._seed, next(self._request_numbers))
            requests.append(AuxiliaryRequest(messages, seed, group=index))
        return requests


def _is_prompt(prompt: object) -> bool:
    if isinstance(prompt, list):
        return bool(prompt) and all(map(_is_text_message, prompt))
    return isinstance(prompt, str)


def _is_text_message(message: object) -> bool:
    return isinstance(message, dict) and "role" in message and isinstance(message.get("content"), str)


def _poll(exchange: Exchange) -> list[AuxiliaryResponse] | None:
    """Advances the exchange, and returns its responses once it has them all."""
    try:
        next(exchange)
    except StopIteration as end:
        return list(end.value)
    return None


def _poll_intervals() -> Iterator[float]:
    seconds = _FIRST_POLL_SECONDS
    while True:
        yield seconds
        seconds = min(seconds * 1.25, _LONGEST_POLL_SECONDS)


def _texts(responses: list[AuxiliaryResponse]) -> list[str]:
    for response in responses:
        if response.error:
            raise ValueError(response.error)
    return [response.text for response in responses]
