"""Carries requests over Ray to the engines of one auxiliary model."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from nrl_trainer.rewards.auxiliary_client import AnyRequest, AuxiliaryEngineLost, AuxiliaryResponse, Exchange


@dataclass(frozen=True)
class AuxiliaryEngines:
    """The `AuxiliaryTransport` to a model's `AuxiliaryModelWorker` actors. Any process may hold a copy."""

    actors: list[Any]  # Untyped, since importing their class would load torch and the engines into every reward pod.

    def exchange(self, requests: Sequence[AnyRequest]) -> Exchange:
        """Sends each group's requests to one engine, and yields until all responses are there."""
        rotation = random.SystemRandom().randrange(len(self.actors))  # Spreads the work, and changes no response.
        indices_by_engine: dict[int, list[int]] = {}
        for index, request in enumerate(requests):
            engine = (request.group + rotation) % len(self.actors)
            indices_by_engine.setdefault(engine, []).append(index)
        batch_ids = {
            engine: self.actors[engine].ask.remote([requests[index] for index in indices])
            for engine, indices in indices_by_engine.items()
        }
        responses: dict[int, AuxiliaryResponse] = {}
        for engine, batch_id in batch_ids.items():
            engine_responses = yield from _poll_responses(self.actors[engine], batch_id)
            responses.update(zip(indices_by_engine[engine], engine_responses, strict=True))
        return [responses[index] for index in range(len(requests))]


def _poll_responses(actor: Any, batch_id: Any) -> Exchange:
    """Yields until the actor has answered. It never waits inside Ray, which swallows what a signal handler raises."""
    while True:
        ref = actor.answers.remote(batch_id)
        yield
        while not ray.wait([ref], timeout=0)[0]:
            yield
        try:
            responses: list[AuxiliaryResponse] | None = ray.get(ref)
        except RayError as error:
            raise AuxiliaryEngineLost from error
        if responses is not None:
            return responses
