"""Plain transformers, for machines where vLLM cannot be installed."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from nrl_trainer.devices import DTYPES, avoid_cudnn_attention, device
from nrl_trainer.engines.protocol import EngineConfig, Waking
from nrl_trainer.parking import Parking
from nrl_trainer.samples import Reply, Request
from nrl_trainer.weights.broadcast import Meeting
from nrl_trainer.weights.receiver import Delivery, Receiver
from nrl_trainer.weights.stored import stored_weights, tensors_of


class TransformersEngine:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._device = device(config.gpu)
        self._version = 0
        avoid_cudnn_attention()
        model = AutoModelForCausalLM.from_pretrained(config.model_path, dtype=DTYPES[config.precision])
        self._model = model.to(self._device).eval()
        tensors = tensors_of(model)
        pieces = (stored.piece(tensors[stored.source]) for stored in stored_weights(model))
        self._weights = {piece.name: piece.tensor for piece in pieces if piece}
        self._receiver = Receiver(self._device, self._load)
        self._parking = Parking()
        self._groups: deque[Iterator[dict[str, Reply]]] = deque()

    def submit(self, requests: Mapping[str, Request]) -> None:
        for (_, prompt), group in groupby(requests.items(), key=lambda item: (item[1].group, item[1].prompt)):
            self._groups.append(self._continue(prompt, {key: request.seed for key, request in group}))

    def advance(self) -> dict[str, Reply]:
        if replies := next(self._groups[0]):
            self._groups.popleft()
        return replies

    @torch.inference_mode()
    def _continue(self, prompt: list[int], seeds: dict[str, int]) -> Iterator[dict[str, Reply]]:
        """Yields nothing after each token, and at last the replies. `generate` has one random stream for a batch."""
        rollout, stops, version = self._config.rollout, self._config.stop_tokens, self._version
        streams = {key: torch.Generator(self._device).manual_seed(seed) for key, seed in seeds.items()}
        tokens: dict[str, list[int]] = {key: [] for key in seeds}
        logprobs: dict[str, list[float]] = {key: [] for key in seeds}

        output = self._model(torch.tensor([prompt], device=self._device), use_cache=True, logits_to_keep=1)
        live, rows = list(seeds), [0] * len(seeds)  # Each unfinished reply, and its row of `output`.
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
            yield {}
            live, rows = [reply for reply, _ in going], list(range(len(going)))
            cache = output.past_key_values
            cache.reorder_cache(torch.tensor([row for _, row in going], device=self._device))
            last = torch.tensor([tokens[reply][-1:] for reply in live], device=self._device)
            output = self._model(last, past_key_values=cache, use_cache=True)
        yield {key: Reply(ids, logprobs[key], ids[-1] not in stops, version) for key, ids in tokens.items()}

    def connect(self, meeting: Meeting, first_member: int) -> None:
        self._receiver.connect(meeting, first_member)

    def start_update(self) -> None:
        """There is nothing to prepare."""

    def update(self, deliveries: Sequence[Delivery]) -> None:
        self._receiver.receive(*deliveries)

    def finish_update(self, version: int) -> None:
        self._receiver.finish(self._weights)
        self._version = version

    def sleep(self) -> None:
        if self._config.gpu:
            self._parking.park(self._model.parameters(), keep=False)

    def wake(self, part: Waking) -> None:
        self._parking.restore()

    def _load(self, weights: dict[str, Tensor]) -> list[str]:
        known = [name for name in weights if name in self._weights]
        for name in known:
            self._weights[name].copy_(weights[name])
        return known
