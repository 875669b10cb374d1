"""Runs the FSDP2 backend without Ray. As a module, it is one rank of several."""

import os
import random
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from nrl_api.spec import Training
from nrl_trainer.algorithms import grpo
from nrl_trainer.backends.fsdp import FsdpBackend
from nrl_trainer.backends.packing import pack
from nrl_trainer.backends.protocol import BackendConfig
from nrl_trainer.samples import Reply, Sample

TEMPERATURE = 0.7
GPU = torch.cuda.is_available()


@contextmanager
def process_group(folder, rank=0, ranks=1, gpu=False):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("cpu:gloo,cuda:nccl" if gpu else "gloo", store=store, rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def backend(model, precision="float32", gpu=False, **training):
    settings = Training.model_validate({"learningRate": 0.01} | training)
    return FsdpBackend(BackendConfig(str(model), precision, gpu, settings, TEMPERATURE, bucket_bytes=40_000))


def groups(seed=0):
    """Of uneven lengths, with special tokens in any place, and one group whose rewards are equal."""
    chance = random.Random(seed)

    def tokens():
        return [chance.randrange(40) for _ in range(chance.randint(1, 12))]

    rewards = ([0.0, 1.0, 0.25], [0.1, 0.1, 0.1], [3.0, -1.0, 0.0])
    return [(tokens(), [tokens() for _ in scores], scores) for scores in rewards]


def shares(batch, ranks=1, budget=4096):
    """Each rank's arguments to `learn`."""
    samples = [
        Sample(prompt, Reply(reply, [0.0] * len(reply), False, 0), advantage)
        for prompt, replies, rewards in batch
        for reply, advantage in zip(replies, grpo.advantages(rewards), strict=True)
    ]
    return [(packs, sum(len(sample.reply.tokens) for sample in samples)) for packs in pack(samples, ranks, budget)]


def gradients(fsdp):
    return {name: parameter.grad.full_tensor().cpu() for name, parameter in fsdp.model.lm.named_parameters()}


if __name__ == "__main__":
    model, folder, rank, ranks = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
    with process_group(folder, rank, ranks):
        fsdp = backend(model)
        # So small a budget that each of the nine samples goes alone, and one rank is left with an empty pack.
        loss, _ = fsdp.backward(*shares(groups(), ranks, budget=1)[rank])
        torch.save((loss, gradients(fsdp)), folder / f"rank-{rank}.pt")
