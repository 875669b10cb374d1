"""How rewards ask an auxiliary model."""

import asyncio
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from nrl_trainer.experience import Messages
from nrl_trainer.samples import derive_seed

_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.2


@dataclass(frozen=True)
class AuxiliaryRequest:
    messages: Messages
    seed: int
    group: int  # On CPUs, the questions of a group are computed together and apart from all others.


@dataclass(frozen=True)
class AuxiliaryResponse:
    text: str = ""
    truncated: bool = False
    error: str | None = None  # Why the model was not asked.


class AuxiliaryEngineLost(BaseException):
    """An engine is gone. It is no Exception, so that no reward's handler turns it into a 0."""


Exchange = Generator[None, None, list[AuxiliaryResponse]]  # Yields for as long as answers are missing.


class AuxiliaryTransport(Protocol):
    def exchange(self, questions: Sequence[AuxiliaryRequest]) -> Exchange: ...


def answers(model: AuxiliaryTransport, questions: Sequence[AuxiliaryRequest]) -> list[AuxiliaryResponse]:
    found: list[AuxiliaryResponse] = []
    for seconds in _pauses(model.exchange(questions), found):
        time.sleep(seconds)
    return found


class AuxiliaryModelClient:
    """What a user's function finds in `auxiliary_models`."""

    def __init__(self, served: AuxiliaryTransport, seed: int) -> None:
        self._served = served
        self._seed = seed
        self._numbers = count()

    def ask(self, prompts: Sequence[str | Messages]) -> list[str]:
        return _texts(answers(self._served, self._questions(prompts)))

    async def ask_async(self, prompts: Sequence[str | Messages]) -> list[str]:
        found: list[AuxiliaryResponse] = []
        for seconds in _pauses(self._served.exchange(self._questions(prompts)), found):
            await asyncio.sleep(seconds)
        return _texts(found)

    def _questions(self, prompts: Sequence[str | Messages]) -> list[AuxiliaryRequest]:
        if isinstance(prompts, str) or not all(map(_is_prompt, prompts)):
            raise TypeError("ask takes a list of prompts, each text or a list of messages whose contents are text")
        chats = [[{"role": "user", "content": each}] if isinstance(each, str) else each for each in prompts]
        return [
            AuxiliaryRequest(chat, derive_seed(self._seed, next(self._numbers)), at) for at, chat in enumerate(chats)
        ]


def _is_prompt(prompt: object) -> bool:
    if not isinstance(prompt, list):
        return isinstance(prompt, str)
    return bool(prompt) and all(
        isinstance(each, dict) and "role" in each and isinstance(each.get("content"), str) for each in prompt
    )


def _pauses(exchange: Exchange, found: list[AuxiliaryResponse]) -> Generator[float, None, None]:
    seconds = _FIRST_PAUSE
    try:
        while True:
            next(exchange)
            yield seconds
            seconds = min(seconds * 1.25, _LONGEST_PAUSE)
    except StopIteration as end:
        found += end.value


def _texts(found: list[AuxiliaryResponse]) -> list[str]:
    for answer in found:
        if answer.error:
            raise ValueError(answer.error)
    return [answer.text for answer in found]
