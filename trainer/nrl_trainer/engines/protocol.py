"""What the loop needs of a rollout engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from nrl_api.spec import Rollout
from nrl_trainer.devices import Precision
from nrl_trainer.samples import Reply, Request


@dataclass(frozen=True)
class EngineConfig:
    model_path: str
    precision: Precision
    gpu: bool
    shares_device: bool
    rollout: Rollout
    max_length: int  # Of a prompt and its reply together.
    stop_tokens: list[int]
    requests_per_step: int


class Engine(Protocol):
    """One replica. It starts with the pretrained weights, which are version 0."""

    def generate(self, requests: Sequence[Request]) -> list[Reply]:
        """A reply to each request, with its stop token and with log-probs taken at the sampling temperature."""

    def wants_checkpoint_names(self) -> bool: ...

    def load_bucket(self, bucket: bytes) -> None:
        """Overwrites some weights in place."""

    def finish_update(self, version: int) -> None:
        """Fails unless the buckets covered every weight, and drops whatever the old weights computed."""


def require_all_updated(expected: set[str], updated: set[str]) -> None:
    if stale := sorted(expected - updated):
        raise RuntimeError(f"the weight update missed {len(stale)} of the engine's parameters, such as {stale[0]}")
