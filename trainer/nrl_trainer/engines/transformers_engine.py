"""Plain transformers, for machines where vLLM cannot be installed."""

from collections.abc import Sequence
from itertools import groupby

import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from nrl_trainer.devices import DTYPES, device
from nrl_trainer.engines.protocol import EngineConfig, require_all_updated
from nrl_trainer.samples import Reply, Request


class TransformersEngine:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._device = device(config.gpu)
        self._version = 0
        self._updated: set[str] = set()
        model = AutoModelForCausalLM.from_pretrained(config.model_path, dtype=DTYPES[config.precision])
        self._model = model.to(self._device).eval()

    def generate(self, requests: Sequence[Request]) -> list[Reply]:
        return [
            reply
            for prompt, group in groupby(requests, key=lambda request: request.prompt)
            for reply in self._continue(prompt, [request.seed for request in group])
        ]

    @torch.inference_mode()
    def _continue(self, prompt: list[int], seeds: list[int]) -> list[Reply]:
        """Our own loop, because `generate` has one random stream for a whole batch."""
        rollout, stops = self._config.rollout, self._config.stop_tokens
        streams = [torch.Generator(self._device).manual_seed(seed) for seed in seeds]
        tokens: list[list[int]] = [[] for _ in seeds]
        logprobs: list[list[float]] = [[] for _ in seeds]

        output = self._model(torch.tensor([prompt], device=self._device), use_cache=True, logits_to_keep=1)
        live, rows = list(range(len(seeds))), [0] * len(seeds)  # Each unfinished reply, and its row of `output`.
        while True:
            distributions = (output.logits[rows, -1].float() / rollout.temperature).log_softmax(dim=-1)
            for reply, distribution in zip(live, distributions, strict=True):
                token = int(torch.multinomial(distribution.exp(), 1, generator=streams[reply]))
                tokens[reply].append(token)
                logprobs[reply].append(float(distribution[token]))
            going = [
                (reply, row)
                for reply, row in zip(live, rows, strict=True)
                if tokens[reply][-1] not in stops and len(tokens[reply]) < rollout.max_new_tokens
            ]
            if not going:
                break
            live, rows = [reply for reply, _ in going], list(range(len(going)))
            cache = output.past_key_values
            cache.reorder_cache(torch.tensor([row for _, row in going], device=self._device))
            last = torch.tensor([tokens[reply][-1:] for reply in live], device=self._device)
            output = self._model(last, past_key_values=cache, use_cache=True)
        return [
            Reply(ids, values, ids[-1] not in stops, self._version)
            for ids, values in zip(tokens, logprobs, strict=True)
        ]

    def wants_checkpoint_names(self) -> bool:
        return False

    def load_bucket(self, bucket: bytes) -> None:
        weights = safetensors.torch.load(bucket)
        unknown = self._model.load_state_dict(weights, strict=False).unexpected_keys
        self._updated |= weights.keys() - set(unknown)

    def finish_update(self, version: int) -> None:
        require_all_updated({name for name, _ in self._model.named_parameters()}, self._updated)
        self._version, self._updated = version, set()
