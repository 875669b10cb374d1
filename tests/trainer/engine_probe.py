"""Puts one engine through a weight update, and prints what it saw. A process of its own, as vLLM wants."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from nrl_api.spec import Rollout
from nrl_trainer.engines.protocol import EngineConfig
from nrl_trainer.engines.transformers_engine import TransformersEngine
from nrl_trainer.engines.vllm_engine import VllmEngine
from nrl_trainer.samples import Request, Sample
from tests.trainer import naive
from tests.trainer.ranks import GPU, TEMPERATURE, backend, groups, process_group, shares

STOPS = [1, 5, 6]
# Longer than two of vLLM's blocks, so that the prefix cache is in use.
PROMPTS = [[3 + at % 40 for at in range(length)] for length in (70, 5)]
REQUESTS = [Request(prompt, seed) for prompt in PROMPTS for seed in range(6)]


def main(name, path, folder):
    # The trainer's part comes first, since vLLM sets up a process group of its own.
    with process_group(folder, gpu=GPU):
        fsdp = backend(path, gpu=GPU)
        fsdp.learn(*shares(groups())[0])
        buckets = [fsdp.bucket(index, checkpoint_names=name == "vllm") for index in range(fsdp.bucket_count())]
        fsdp.save(folder / "saved")

    rollout = Rollout.model_validate({"maxNewTokens": 12, "temperature": TEMPERATURE})
    config = EngineConfig(str(path), "float32", GPU, True, rollout, 128, STOPS, len(REQUESTS))
    engine = {"vllm": VllmEngine, "transformers": TransformersEngine}[name](config)
    before = engine.generate(REQUESTS)
    for bucket in buckets[:-1]:
        engine.load_bucket(bucket)
    try:
        engine.finish_update(1)
        refusal = None
    except RuntimeError as error:
        refusal = str(error)
    engine.load_bucket(buckets[-1])
    engine.finish_update(1)
    after = engine.generate(REQUESTS)

    stock = AutoModelForCausalLM.from_pretrained(path)
    first_gap = max(
        (naive.logprobs(stock, request.prompt, reply.tokens, TEMPERATURE) - torch.tensor(reply.logprobs)).abs().max()
        for request, reply in zip(REQUESTS, before, strict=True)
    )
    seen = {
        "gap_to_transformers": first_gap.item(),
        "refusal": refusal,
        "versions": [sorted({reply.weight_version for reply in replies}) for replies in (before, after)],
        "tokens": [reply.tokens for reply in after],
        "cut_off": [reply.cut_off for reply in after],
        "alone": engine.generate(REQUESTS[3:4])[0].tokens,
    }
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    (folder / "again").mkdir()
    with process_group(folder / "again", gpu=GPU):
        fsdp = backend(path, gpu=GPU)
        fsdp.load(folder / "saved")
        for key, replies in (("stale_gap", before), ("gap", after)):
            samples = [Sample(request.prompt, reply, 0) for request, reply in zip(REQUESTS, replies, strict=True)]
            seen[key] = fsdp.backward([samples], 1)[1]
    seen["stand_ins"] = "nrl_trainer.engines.vllm_cpu" in sys.modules
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
