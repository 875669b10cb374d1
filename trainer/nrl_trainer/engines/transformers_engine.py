"""Plain transformers, for machines where vLLM cannot be installed."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from nrl_trainer.devices import DTYPES, avoid_cudnn_attention, device, use_expandable_segments
from nrl_trainer.engines.protocol import EngineConfig, SamplingSettings, WakeTarget
from nrl_trainer.models import lora, vision
from nrl_trainer.models.hf_mapping import stored_weights, tensors_of
from nrl_trainer.models.vision_inputs import VisionInputs
from nrl_trainer.samples import Completion, Request
from nrl_trainer.weights.broadcast import Rendezvous
from nrl_trainer.weights.host_buffer import storages_of
from nrl_trainer.weights.offloading import CpuOffloader
from nrl_trainer.weights.receiver import BucketSource, WeightReceiver
from nrl_trainer.weights.shards import shard_of


class TransformersEngine:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._device = device(config.gpu)
        self._version = 0
        avoid_cudnn_attention()
        if config.gpu:
            use_expandable_segments()  # The cache is made anew, a little larger, for each token.
        self._model = model = self._read_pretrained().to(self._device).eval()
        processor = vision.processor_of(config.model_path)
        self._sight = VisionInputs(model, processor) if processor else None
        self._pretrained = tensors_of(model)
        updated = lora.inject(config.lora, model) if config.lora else stored_weights(model)
        tensors = tensors_of(model)
        pieces = (shard_of(stored, tensors[stored.source]) for stored in updated)
        self._weights = {piece.name: piece.tensor for piece in pieces if piece}
        self._receiver = WeightReceiver(self._device, self._load)
        self._offloader = CpuOffloader()
        self._groups: deque[Iterator[dict[str, Completion]]] = deque()

    def add_requests(self, requests: Mapping[str, Request]) -> None:
        for alike, group in groupby(requests.items(), key=lambda item: replace(item[1], seed=0)):
            self._groups.append(self._continue(self._config.settled(alike), {key: each.seed for key, each in group}))

    def step(self) -> dict[str, Completion]:
        if replies := next(self._groups[0]):
            self._groups.popleft()
            if self._config.gpu and not self._groups:
                torch.cuda.empty_cache()  # For a trainer that stays on the same GPU.
        return replies

    @torch.inference_mode()
    def _continue(self, sampling: SamplingSettings, seeds: dict[str, int]) -> Iterator[dict[str, Completion]]:
        """Yields nothing after each token, and at last the replies. `generate` has one random stream for a batch."""
        temperature = sampling.temperature
        version = self._version
        streams = {key: torch.Generator(self._device).manual_seed(seed) for key, seed in seeds.items()}
        tokens: dict[str, list[int]] = {key: [] for key in seeds}
        logprobs: dict[str, list[float]] = {key: [] for key in seeds}

        prompt = torch.tensor([sampling.prompt], device=self._device)
        inputs = self._sight.inputs(prompt[0], [prompt.shape[1]], [sampling.images]) if self._sight else {}
        # An image may take fewer positions than tokens.
        position = inputs["position_ids"].max() if inputs else None
        logits, cache = self._forward(inputs or {"input_ids": prompt})
        # Each unfinished reply, and its row of `logits`.
        live = list(seeds)
        rows = [0] * len(seeds)
        while True:
            distributions = (logits[rows, -1].float() / (temperature or 1)).log_softmax(dim=-1)
            for reply, distribution in zip(live, distributions, strict=True):
                drawn = torch.multinomial(distribution.exp(), 1, generator=streams[reply]) if temperature else None
                token = int(distribution.argmax() if drawn is None else drawn)
                tokens[reply].append(token)
                logprobs[reply].append(float(distribution[token]))
            going = [
                (reply, row)
                for reply, row in zip(live, rows, strict=True)
                if not self._has_ended(tokens[reply], sampling) and len(tokens[reply]) < sampling.max_tokens
            ]
            if not going:
                break
            yield {}
            live = [reply for reply, _ in going]
            rows = list(range(len(going)))
            cache.reorder_cache(torch.tensor([row for _, row in going], device=self._device))
            inputs = {"input_ids": torch.tensor([tokens[reply][-1:] for reply in live], device=self._device)}
            if position is not None:
                inputs["position_ids"] = (position + len(tokens[live[0]])).expand(len(live), 1)
            logits, cache = self._forward(inputs | {"past_key_values": cache})
        yield {
            key: Completion(ids, logprobs[key], not self._has_ended(ids, sampling), version, temperature or 1)
            for key, ids in tokens.items()
        }

    def _forward(self, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        """The last token's logits, and the cache."""
        if self._sight:
            output = self._model.get_decoder()(**inputs, use_cache=True)
            return self._model.get_output_embeddings()(output.last_hidden_state[:, -1:]), output.past_key_values
        output = self._model(**inputs, use_cache=True, logits_to_keep=1)
        return output.logits, output.past_key_values

    def _has_ended(self, tokens: list[int], sampling: SamplingSettings) -> bool:
        if tokens[-1] in self._config.stop_tokens or not sampling.stop:
            return tokens[-1] in self._config.stop_tokens
        # A token is a byte at least, and the first one decoded may lose a space.
        tail = self._tokenizer.decode(tokens[-1 - max(len(each.encode()) for each in sampling.stop) :])
        return any(each in tail for each in sampling.stop)

    @cached_property
    def _tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self._config.model_path)

    def connect(self, meeting: Rendezvous, first_member: int) -> None:
        self._receiver.connect(meeting, first_member)

    def start_update(self) -> None:
        """There is nothing to prepare."""

    def update_weights(self, deliveries: Sequence[BucketSource]) -> None:
        self._receiver.receive(*deliveries)

    def finish_update(self, version: int) -> None:
        self._receiver.finish(self._weights)
        self._version = version

    def sleep(self) -> None:
        if self._config.gpu:
            self._offloader.offload(storages_of(self._model.parameters()))

    def wake(self, part: WakeTarget) -> None:
        was_asleep = self._offloader.restore(storages_of(self._model.parameters()))
        if was_asleep and self._config.lora:
            for name, tensor in tensors_of(self._read_pretrained()).items():
                self._pretrained[name].detach().copy_(tensor.detach())

    def _read_pretrained(self) -> Any:
        path = self._config.model_path
        kind = vision.model_class(AutoConfig.from_pretrained(path))
        return kind.from_pretrained(path, dtype=DTYPES[self._config.precision])

    def _load(self, weights: dict[str, Tensor]) -> list[str]:
        known = [name for name in weights if name in self._weights]
        for name in known:
            self._weights[name].copy_(weights[name])
        return known
