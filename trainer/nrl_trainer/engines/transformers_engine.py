"""An engine of plain transformers, for machines where vLLM cannot be installed."""

import inspect
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nrl_api.errors import UserError
from nrl_trainer.devices import DTYPES, avoid_cudnn_attention, device, hide_gpu_kernels, use_expandable_segments
from nrl_trainer.engines import scores
from nrl_trainer.engines.protocol import EngineConfig, SamplingSettings, WakeTarget
from nrl_trainer.hub import weight_files
from nrl_trainer.models import architecture, lora, model_config, reward_models, routers, top_tokens, vision
from nrl_trainer.models.hf_mapping import stored_weights, tensors_of
from nrl_trainer.models.vision_inputs import VisionInputs
from nrl_trainer.samples import Completion, Request, Routes
from nrl_trainer.weights.broadcast import Rendezvous
from nrl_trainer.weights.host_buffer import storages_of
from nrl_trainer.weights.offloading import CpuOffloader
from nrl_trainer.weights.receiver import BucketSource, WeightReceiver
from nrl_trainer.weights.shards import shard_of

_CACHE_ARGUMENTS = ("past_key_values", "cache_params")


class TransformersEngine:
    """An `Engine` that generates for one group at a time: neighbouring requests that differ only in their seeds."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._device = device(config.gpu)
        self._version = 0
        avoid_cudnn_attention()
        if config.gpu:
            use_expandable_segments()  # The cache is made anew, a little larger, for each token.
        else:
            hide_gpu_kernels()
        model = self._read_pretrained().to(self._device).eval()
        self._model = model
        self._forward_arguments = inspect.signature(model.forward).parameters.keys()
        cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self._forward_arguments), None)
        if not cache_argument:
            raise UserError(f"spec.rollout.engine: {model.config.model_type} keeps no cache that this engine knows")
        self._cache_argument = cache_argument
        # Unusual layers keep state that `reorder_cache` overlooks.
        self._can_reorder_cache = not architecture.packing_obstacle(model)
        processor = vision.processor_of(config.model_path)
        self._vision = VisionInputs(model, processor) if processor else None
        self._chosen_experts: dict[int, Tensor] = {}  # By layer, in the last forward pass.
        if config.reports_routes:
            routers.intercept(model, self._record_experts)
        self._base_tensors = tensors_of(model)  # By their names before any adapter is added.

        synced = lora.inject(config.lora, model) if config.lora else stored_weights(model)
        tensors = tensors_of(model)
        shards = (shard_of(stored, tensors[stored.source]) for stored in synced)
        self._synced_weights = {shard.name: shard.tensor for shard in shards if shard}
        self._receiver = WeightReceiver(model, self._device, self._load_weights)
        self._offloader = CpuOffloader()
        self._groups: deque[Iterator[dict[str, Completion]]] = deque()

    def add_requests(self, requests: Mapping[str, Request]) -> None:
        for unseeded, group in groupby(requests.items(), key=lambda item: replace(item[1], seed=0)):
            seeds = {request_id: request.seed for request_id, request in group}
            if unseeded.scoring or self._config.is_reward_model:
                self._groups.append(self._score(unseeded, list(seeds)))
            else:
                self._groups.append(self._generate(self._config.sampling_settings(unseeded), seeds))

    def step(self) -> dict[str, Completion]:
        completions = next(self._groups[0])
        if completions:
            self._groups.popleft()
            if self._config.gpu and not self._groups:
                torch.cuda.empty_cache()  # For a trainer that stays on the same GPU.
        return completions

    def connect(self, rendezvous: Rendezvous, first_member: int) -> None:
        self._receiver.connect(rendezvous, first_member)

    def start_update(self) -> None:
        """There is nothing to prepare."""

    def update_weights(self, sources: Sequence[BucketSource]) -> None:
        (source,) = sources
        self._receiver.receive(source)

    def checksums(self) -> list[int]:
        return [self._receiver.checksum()]

    def finish_update(self, version: int) -> None:
        self._receiver.finish(self._synced_weights)
        self._version = version

    def sleep(self) -> None:
        if self._config.gpu:
            self._offloader.offload(storages_of(self._model.parameters()))

    def wake(self, target: WakeTarget) -> None:
        was_asleep = self._offloader.restore(storages_of(self._model.parameters()))
        if was_asleep and self._config.lora:
            for name, tensor in tensors_of(self._read_pretrained()).items():
                self._base_tensors[name].detach().copy_(tensor.detach())

    @torch.inference_mode()
    def _score(self, request: Request, request_ids: list[str]) -> Iterator[dict[str, Completion]]:
        """Yields the one result of these equal requests."""
        output = self._model(input_ids=torch.tensor([list(request.prompt)], device=self._device), use_cache=False)
        if self._config.is_reward_model:
            yield dict.fromkeys(request_ids, Completion([], [], reward=output.logits.item()))
        else:
            yield dict.fromkeys(request_ids, scores.from_logits(output.logits[0], request))

    @torch.inference_mode()
    def _generate(self, settings: SamplingSettings, seeds: dict[str, int]) -> Iterator[dict[str, Completion]]:
        """Yields an empty dict after each token, and at last the completions.

        It does not use transformers' `generate`, which has one random stream for a whole batch.
        """
        temperature = settings.temperature
        version = self._version
        newer_versions: dict[int, int] = {}  # For each, the index of the first token that it samples.
        generators = {request_id: torch.Generator(self._device).manual_seed(seed) for request_id, seed in seeds.items()}
        tokens: dict[str, list[int]] = {request_id: [] for request_id in seeds}
        logprobs: dict[str, list[float]] = {request_id: [] for request_id in seeds}
        kept_counts: dict[str, list[int]] = {request_id: [] for request_id in seeds}

        prompt = torch.tensor([settings.prompt], device=self._device)
        # For each unfinished request, its row of `logits` and of the cache. At first they share the prompt's.
        rows = dict.fromkeys(seeds, 0)
        if not self._can_reorder_cache:  # Then each request keeps a row of its own until all have finished.
            prompt = prompt.expand(len(seeds), -1)
            rows = {request_id: row for row, request_id in enumerate(seeds)}
        inputs = {"input_ids": prompt}
        last_prompt_position = len(settings.prompt) - 1
        if self._vision:
            inputs = self._vision.prompt_inputs(prompt[0], settings.images)
            last_prompt_position = int(inputs["position_ids"].max())  # Images take fewer positions than tokens.
        logits, cache = self._forward(inputs)

        routes: dict[str, list[Tensor]] = {request_id: [] for request_id in seeds}
        while True:
            if self._config.reports_routes:
                new_routes = self._last_routes(len(logits))
                for request_id, row in rows.items():
                    routes[request_id].append(new_routes[row])
            distributions = (logits[list(rows.values()), -1].float() / (temperature or 1)).log_softmax(dim=-1)
            if settings.sampling_filter:
                distributions, counts = top_tokens.filtered(distributions, settings.sampling_filter)
                for request_id, count in zip(rows, counts.tolist(), strict=True):
                    kept_counts[request_id].append(count)
            for request_id, distribution in zip(rows, distributions, strict=True):
                if temperature:
                    token = int(torch.multinomial(distribution.exp(), 1, generator=generators[request_id]))
                else:
                    token = int(distribution.argmax())
                tokens[request_id].append(token)
                logprobs[request_id].append(float(distribution[token]))
            unfinished = [
                request_id
                for request_id in rows
                if not self._has_stopped(tokens[request_id], settings) and len(tokens[request_id]) < settings.max_tokens
            ]
            if not unfinished:
                break
            yield {}

            if self._version != version:
                newer_versions.setdefault(self._version, len(tokens[unfinished[0]]))
            rows = {request_id: rows[request_id] for request_id in unfinished}
            if self._can_reorder_cache:
                cache.reorder_cache(torch.tensor(list(rows.values()), device=self._device))
                rows = {request_id: row for row, request_id in enumerate(unfinished)}
            last_tokens = [tokens[request_id][-1:] for request_id in (unfinished if self._can_reorder_cache else seeds)]
            inputs = {"input_ids": torch.tensor(last_tokens, device=self._device), self._cache_argument: cache}
            if "position_ids" in self._forward_arguments:  # Not every model works them out from its cache.
                position = last_prompt_position + len(tokens[unfinished[0]])
                inputs["position_ids"] = torch.full((len(last_tokens), 1), position, device=self._device)
            logits, cache = self._forward(inputs)

        yield {
            request_id: Completion(
                tokens[request_id],
                logprobs[request_id],
                truncated=not self._has_stopped(tokens[request_id], settings),
                weight_version=version,
                temperature=temperature or 1,
                routes=Routes.of(torch.cat(routes[request_id]).cpu().numpy()) if routes[request_id] else None,
                sampling_filter=settings.sampling_filter,
                kept_counts=kept_counts[request_id] if settings.counts_kept else None,
                version_changes=tuple(
                    (start, newer) for newer, start in newer_versions.items() if start < len(tokens[request_id])
                ),
            )
            for request_id in seeds
        }

    def _forward(self, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        """Returns the last token's logits as [row, 1, vocabulary], and the cache."""
        if self._vision:
            output = self._model.get_decoder()(**inputs, use_cache=True)
            return self._model.get_output_embeddings()(output.last_hidden_state[:, -1:]), output.past_key_values
        output = self._model(**inputs, use_cache=True, logits_to_keep=1)
        return output.logits, output[self._cache_argument]

    def _record_experts(self, layer: int, experts: Tensor) -> Tensor:
        self._chosen_experts[layer] = experts
        return experts

    def _last_routes(self, num_rows: int) -> Tensor:
        """Returns the experts of the last forward pass, as [row, token, layer, choice]."""
        of_dense_layer = torch.zeros_like(next(iter(self._chosen_experts.values())))
        layers = range(self._model.config.get_text_config().num_hidden_layers)
        experts = torch.stack([self._chosen_experts.get(layer, of_dense_layer) for layer in layers], dim=1)
        return experts.to(torch.int16).view(num_rows, -1, *experts.shape[1:])

    def _has_stopped(self, tokens: list[int], settings: SamplingSettings) -> bool:
        """Whether the completion ends with a stop token, or has reached a stop string."""
        if tokens[-1] in self._config.stop_tokens:
            return True
        if not settings.stop:
            return False
        # A token is a byte at least, and the first one decoded may lose a space.
        tail_tokens = 1 + max(len(stop.encode()) for stop in settings.stop)
        tail = self._tokenizer.decode(tokens[-tail_tokens:])
        return any(stop in tail for stop in settings.stop)

    @cached_property
    def _tokenizer(self) -> Any:
        folder = self._config.write_tokenizer()
        return model_config.read_tokenizer(
            folder.name if folder else self._config.model_path, self._config.load_options
        )

    def _read_pretrained(self) -> Any:
        path = self._config.model_path
        hf_config = self._config.read_hf_config()
        dequantized = None
        if model_config.dequantizes(path, self._config.load_options):
            with weight_files.opened(Path(path)) as files:
                dequantized = {name: files.read_whole(name).clone() for name in files.shapes()}
        class_of = reward_models.classifier_class if self._config.is_reward_model else architecture.model_class
        model = class_of(hf_config).from_pretrained(
            None if dequantized else path,
            state_dict=dequantized,
            config=hf_config,
            dtype=DTYPES[self._config.precision],
            attn_implementation=architecture.own_attention(hf_config),
        )
        return architecture.as_released(architecture.without_unused_towers(model))

    def _load_weights(self, weights: dict[str, Tensor]) -> list[str]:
        """Copies a bucket into the model, and returns the names of the weights that the model has."""
        names = [name for name in weights if name in self._synced_weights]
        for name in names:
            self._synced_weights[name].copy_(weights[name])
        return names
