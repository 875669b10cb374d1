"""A training step on one device, with neither Ray nor vLLM, beside a plain one of transformers. A GPU, if any."""

import os
import random
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch.distributed import HashStore  # type: ignore[attr-defined]
from transformers import AutoConfig, AutoModelForCausalLM

from bench import work
from bench.figures import Figure
from nrl_api.algorithm import Algorithm
from nrl_api.experiment import Model, Training
from nrl_trainer import devices, pretrained
from nrl_trainer.algorithms.objectives import Lesson, Reinforcement
from nrl_trainer.algorithms.parts import Parts
from nrl_trainer.backends.fsdp import FsdpBackend
from nrl_trainer.backends.protocol import BackendConfig
from nrl_trainer.backends.trainee import accumulate
from nrl_trainer.policy import Policy
from nrl_trainer.samples import Reply, Sample

_GPU = torch.cuda.is_available()
_DEVICE, _PRECISION = devices.device(_GPU), devices.best_precision(_GPU)
_PROMPT, _REPLY = map(int, os.environ.get("BENCH_TOKENS", "100,32").split(","))
_WARM_UP, _STEPS = 2, 3


def measure() -> Iterator[Figure]:
    path = pretrained.fetch(Model.model_validate({"name": os.environ.get("BENCH_MODEL", work.MODEL)}), weights=True)
    chance, vocabulary = random.Random(0), AutoConfig.from_pretrained(path).vocab_size
    prompts = [chance.choices(range(vocabulary), k=_PROMPT) for _ in range(work.PROMPTS)]
    samples = [
        Sample(prompt, Reply(chance.choices(range(vocabulary), k=_REPLY), [0.0] * _REPLY))
        for prompt in prompts
        for _ in range(work.SAMPLES)
    ]
    lessons = [Lesson(each, 1 / (len(samples) * _REPLY), [chance.gauss(0, 1)] * _REPLY) for each in samples]
    if _GPU:
        devices.avoid_cudnn_attention()
    else:
        devices.keep_freed_memory()

    ours, plain = _seconds(_ours(path, lessons)), _seconds(_plain(path, lessons))
    tokens, name = sum(map(len, samples)), torch.cuda.get_device_name() if _GPU else "the CPU"
    yield Figure(
        f"A training step on {name}",
        "tokens/s",
        [tokens / s for s in ours],
        "transformers",
        [tokens / s for s in plain],
    )
    # Each is credited with the products that it cannot do without, so sharing a prompt does not raise its MFU.
    body, head = _weights(path)
    shared = work.PROMPTS * (_PROMPT - 1) + len(samples) * _REPLY
    needed = [6 * (body * count + head * len(samples) * _REPLY) for count in (shared, tokens)]
    peak = _peak()
    shares = [[100 * flops / s / peak for s in seconds] for flops, seconds in zip(needed, (ours, plain), strict=True)]
    yield Figure(f"Its MFU, of {peak / 1e12:.3g} TFLOP/s", "%", shares[0], "transformers", shares[1])


def _ours(path: str, lessons: list[Lesson]) -> Callable[[], object]:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("cpu:gloo,cuda:nccl" if _GPU else "gloo", store=HashStore(), rank=0, world_size=1)
    config = BackendConfig(path, _PRECISION, _GPU, Training(), shares_prompts=True)
    backend, parts = FsdpBackend(config), Parts.load(Algorithm())
    (packs,) = Policy(config, [], [0]).split(lessons)
    objective = Reinforcement(Algorithm(), parts.loss, parts.kl, None)
    return lambda: (accumulate(backend, packs, objective), backend.step(1e-6))


def _plain(path: str, lessons: list[Lesson]) -> Callable[[], object]:
    """Float32 weights under autocast, a group at a time, and logits only for the replies."""
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).to(_DEVICE)
    adam = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0, fused=True)
    tokens = torch.tensor([each.sample.prompt + each.sample.reply.tokens for each in lessons], device=_DEVICE)
    gains = torch.tensor([each.advantages for each in lessons], device=_DEVICE) * lessons[0].weight

    def step() -> None:
        for some, weights in zip(tokens.split(work.SAMPLES), gains.split(work.SAMPLES), strict=True):
            with torch.autocast(_DEVICE.type, torch.bfloat16, enabled=_PRECISION == "bfloat16"):
                logits = model(some[:, :-1], use_cache=False, logits_to_keep=_REPLY).logits
            losses = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1).float(), some[:, -_REPLY:].flatten(), reduction="none"
            )
            (losses * weights.flatten()).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        adam.step()
        adam.zero_grad()

    return step


def _weights(path: str) -> tuple[int, int]:
    """Those in the products of the layers, and of the head."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path))
    body = model.base_model.num_parameters(exclude_embeddings=True)
    return body, model.get_output_embeddings().weight.numel()


def _peak() -> float:
    """The maker's figure if it is given, and else what a large product reaches."""
    if given := os.environ.get("BENCH_PEAK_TFLOPS"):
        return float(given) * 1e12
    size = 8192 if _GPU else 2048
    matrix = torch.randn(size, size, device=_DEVICE, dtype=devices.DTYPES[_PRECISION])
    return float(2 * size**3 / min(_seconds(lambda: matrix @ matrix)))


def _seconds(step: Callable[[], object]) -> list[float]:
    found = []
    for _ in range(_WARM_UP + _STEPS):
        started = time.perf_counter()
        step()
        if _GPU:
            torch.cuda.synchronize()
        found.append(time.perf_counter() - started)
    return found[_WARM_UP:]
