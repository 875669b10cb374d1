"""What the loop needs of a rollout engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from nrl_api.spec.rollout import Rollout
from nrl_api.spec.training import Lora
from nrl_trainer.devices import Precision
from nrl_trainer.samples import Completion, Images, Request
from nrl_trainer.weights.broadcast import Rendezvous
from nrl_trainer.weights.receiver import BucketSource

WakeTarget = Literal["weights", "kv_cache"]


@dataclass(frozen=True)
class SamplingSettings:
    """A request, with the rollout's settings where it has none."""

    prompt: list[int]
    images: Images
    temperature: float
    max_tokens: int
    stop: tuple[str, ...]


@dataclass(frozen=True)
class EngineConfig:
    model_path: str
    precision: Precision
    gpu: bool
    colocated: bool  # With the trainer, on the same device.
    rollout: Rollout
    max_length: int  # Of a prompt and its reply together.
    stop_tokens: list[int]
    requests_per_step: int
    group_by_group: bool  # So that no number depends on which other prompts an engine was given.
    gpu_share: float | None = None  # What the trainer leaves it, where both stay on one GPU.
    lora: Lora | None = None  # With it, the engine keeps the pretrained weights, and an update has only the adapter.

    def settled(self, request: Request) -> SamplingSettings:
        temperature = self.rollout.temperature if request.temperature is None else request.temperature
        longest = min(request.max_tokens or self.rollout.max_new_tokens, self.max_length - len(request.prompt))
        return SamplingSettings(
            request.prompt, request.images, temperature, longest, (*(self.rollout.stop or ()), *request.stop)
        )


class Engine(Protocol):
    """One replica, of `rollout.tensor_parallel` workers. It starts with the pretrained weights, which are version 0."""

    def add_requests(self, requests: Mapping[str, Request]) -> None: ...

    def step(self) -> dict[str, Completion]:
        """Works for about a token's time, and returns the replies that have ended.

        A reply has its stop token, log-probs at the sampling temperature, and the oldest version that it owes to.
        """

    def connect(self, meeting: Rendezvous, first_member: int) -> None:
        """Has the workers join a new broadcast."""

    def start_update(self) -> None:
        """Nothing may advance until it is finished. Replies under way then go on with the new weights.

        An earlier update that was left unfinished is forgotten.
        """

    def update_weights(self, deliveries: Sequence[BucketSource]) -> None:
        """Overwrites some weights in place. There is a delivery for each worker."""

    def finish_update(self, version: int) -> None:
        """Fails unless every weight came. No later request uses what the old weights computed."""

    def sleep(self) -> None:
        """Frees the device. The weights are lost, so an update must come between waking them and the cache."""

    def wake(self, part: WakeTarget) -> None:
        """An engine with an adapter reads the pretrained weights from their files again, since no update has them."""
