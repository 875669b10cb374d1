"""The engines of one auxiliary model, as any process sees them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from nrl_trainer.rewards.auxiliary_client import AuxiliaryEngineLost, AuxiliaryRequest, AuxiliaryResponse, Exchange


@dataclass(frozen=True)
class AuxiliaryEngines:
    actors: list[Any]

    def exchange(self, questions: Sequence[AuxiliaryRequest]) -> Exchange:
        """Never waits inside Ray, which would swallow what a signal's handler raises there."""
        turn = random.SystemRandom().randrange(len(self.actors))  # Spreads the work, and changes no answer.
        shares: dict[int, list[int]] = {}
        for at, question in enumerate(questions):
            shares.setdefault((question.group + turn) % len(self.actors), []).append(at)
        tickets = {to: self.actors[to].ask.remote([questions[at] for at in share]) for to, share in shares.items()}
        found: dict[int, AuxiliaryResponse] = {}
        for to, ticket in tickets.items():
            answers = None
            while answers is None:
                asked = self.actors[to].answers.remote(ticket)
                yield
                while not ray.wait([asked], timeout=0)[0]:
                    yield
                try:
                    answers = ray.get(asked)
                except RayError as error:
                    raise AuxiliaryEngineLost from error
            found.update(zip(shares[to], answers, strict=True))
        return [found[at] for at in range(len(questions))]
