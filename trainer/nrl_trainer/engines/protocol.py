"""The interface of a rollout engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Protocol

from nrl_api.spec.rollout import Rollout
from nrl_api.spec.training import Lora
from nrl_trainer.devices import Precision
from nrl_trainer.models import model_config
from nrl_trainer.models.model_config import LoadOptions
from nrl_trainer.samples import Completion, Images, Request, SamplingFilter
from nrl_trainer.weights.broadcast import Rendezvous
from nrl_trainer.weights.receiver import BucketSource

WakeTarget = Literal["weights", "kv_cache"]


@dataclass(frozen=True)
class SamplingSettings:
    """What to generate for a request, with the rollout's settings where the request has none."""

    prompt: list[int]
    images: Images
    temperature: float
    max_tokens: int
    stop: tuple[str, ...]
    sampling_filter: SamplingFilter | None  # None if it samples from all tokens, or takes the likeliest.
    counts_kept: bool  # Whether the completion is learned from, and so should say how many tokens that filter kept.


@dataclass(frozen=True)
class EngineConfig:
    """All that an engine needs to start."""

    model_path: str
    precision: Precision
    gpu: bool
    sleeps: bool  # It alternates with the trainer on one device, and sleeps while that works.
    rollout: Rollout
    max_length: int  # The most tokens in a prompt and its completion together.
    stop_tokens: list[int]
    requests_per_step: int
    group_by_group: bool  # It runs one group at a time, so that no number depends on which other prompts it was given.
    gpu_share: float | None = (
        None  # The share of memory that is left to it, where it and the trainer both fit on a GPU.
    )
    lora: Lora | None = None  # With it, the engine keeps the pretrained weights, and an update has only the adapter.
    reports_routes: bool = False  # Its completions say which experts it chose.
    load_options: LoadOptions = field(default_factory=LoadOptions)
    # Those of `spec.model.tokenizer`, by name. They come with the config, so that no pod has to download them.
    tokenizer_files: dict[str, bytes] | None = field(default=None, repr=False)
    max_scored_top_k: int = 0  # The largest `top_k` of any request's `scoring`.
    is_reward_model: bool = False  # It samples nothing, and answers each prompt with a completion's `reward`.

    def read_hf_config(self) -> Any:
        return model_config.read(self.model_path, self.load_options)

    def write_tokenizer(self) -> TemporaryDirectory[str] | None:
        """Returns a folder with `tokenizer_files`, which lasts as long as it is kept. None if there are none."""
        if not self.tokenizer_files:
            return None
        folder = TemporaryDirectory(prefix="nrl-tokenizer-")
        for name, content in self.tokenizer_files.items():
            Path(folder.name, name).write_bytes(content)
        return folder

    def sampling_settings(self, request: Request) -> SamplingSettings:
        room = self.max_length - len(request.prompt)
        temperature = self.rollout.temperature if request.temperature is None else request.temperature
        sampling_filter = request.eval_filter or SamplingFilter(self.rollout.top_p or 1.0, self.rollout.top_k or 0)
        is_filtered = bool(temperature) and not sampling_filter.keeps_all
        return SamplingSettings(
            prompt=list(request.prompt),
            images=request.images,
            temperature=temperature,
            max_tokens=min(request.max_tokens or self.rollout.max_new_tokens, room),
            stop=(*(self.rollout.stop or ()), *request.stop),
            sampling_filter=sampling_filter if is_filtered else None,
            counts_kept=is_filtered and not request.eval_filter,
        )


class Engine(Protocol):
    """One replica, of `rollout.tensor_parallel` workers. It starts with the pretrained weights, which are version 0."""

    def add_requests(self, requests: Mapping[str, Request]) -> None:
        """Queues requests, by the ids under which `step` will return their completions."""

    def step(self) -> dict[str, Completion]:
        """Works for about a token's time, and returns the completions that have finished.

        A completion has its stop token, log-probs under the distribution that it was sampled from, and the oldest
        weight version that generated any of it.
        """

    def connect(self, rendezvous: Rendezvous, first_member: int) -> None:
        """Has the workers join a new broadcast group, as the members from `first_member` on."""

    def start_update(self) -> None:
        """Begins a weight update, and forgets any earlier one that was left unfinished.

        `step` may not be called until it is finished. Completions in flight then go on with the new weights.
        """

    def update_weights(self, sources: Sequence[BucketSource]) -> None:
        """Overwrites one bucket of weights in place. There is a source for each worker."""

    def checksums(self) -> list[int]:
        """Returns a hash of each worker's weights."""

    def finish_update(self, version: int) -> None:
        """Ends the update, and raises unless every weight came. No later request uses what the old weights computed."""

    def sleep(self) -> None:
        """Frees the device. The weights are lost, so an update must come between waking them and the cache."""

    def wake(self, target: WakeTarget) -> None:
        """Takes back the memory of the weights or of the KV cache.

        An engine with an adapter reads the pretrained weights from their files again, since no update has them.
        """
