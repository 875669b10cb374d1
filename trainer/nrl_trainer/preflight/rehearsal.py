"""Shrinks a run until CPUs can take a few steps of it: the same family, layout, data and rewards."""

import logging
import math
import shutil
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nrl_api.errors import UserError
from nrl_api.protocol.events import AttemptEnded
from nrl_api.schema.base import Json
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.models import megatron_families, pretrained
from nrl_trainer.preflight.parallelism import checked_config
from nrl_trainer.samples import Sample

log = logging.getLogger(__name__)
_MAX_PROCESSES = 16
_TOLERATED_GAP = 1e-3  # In float32.
_WIDTH = 32  # The smallest head, and the smallest slice of an expert, that vLLM takes on a CPU.


def shrink(spec: TrainingSpec, folder: Path) -> TrainingSpec:
    """Checks the layout against the real model's config, and leaves a miniature with random weights in `folder`."""
    if spec.mode != "train":
        raise UserError(f"spec.mode: rehearse takes the mode train, not {spec.mode}")
    source = pretrained.fetch(spec.model, weights=False)
    config = checked_config(spec, source)
    if config.model_type not in megatron_families.FAMILIES:
        raise UserError(
            f"spec.model.name: rehearse can shrink {', '.join(megatron_families.FAMILIES)}, not {config.model_type}"
        )
    small = _small_spec(spec, folder)
    _save_miniature(config, small, folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    for generation in Path(source).glob("generation_config.json"):
        shutil.copyfile(generation, folder / generation.name)
    return small


def verdict(steps: int, samples: Sequence[Sample], trainer_logprobs: Sequence[Sequence[float]]) -> AttemptEnded:
    """Returns the result of a rehearsal of `steps` steps, or raises if the engine and the trainer disagree.

    `samples` are one more batch from the newest weights: with staleness, no step has had one since the weights changed.
    A run without engines has none. `trainer_logprobs` has the trainer's log-probs of each sample's loss tokens.
    """
    message = f"The rehearsal passed: {steps} steps, a checkpoint and an export"
    if not samples:
        return AttemptEnded(outcome="Succeeded", message=message)
    from_trainer = chain.from_iterable(trainer_logprobs)
    from_engine = chain.from_iterable(sample.completion.rollout_logprobs for sample in samples)
    gap = fmean(abs(trainer - engine) for trainer, engine in zip(from_trainer, from_engine, strict=True))
    if gap > _TOLERATED_GAP:
        raise UserError(f"in the rehearsal, the engine's log-probs differ from the trainer's by {gap:.2g}")
    return AttemptEnded(outcome="Succeeded", message=f"{message}, with a log-prob gap of {gap:.1g}")


def noise(completion_ids: list[list[int]], **_: object) -> list[float]:
    """A model that babbles earns the same real reward every time, and would have no gradient to test."""
    return [sum(ids) % 101 / 100 for ids in completion_ids]


def noise_for_judges(completion_ids: list[list[int]], auxiliary_models: object) -> list[float]:
    """Takes the models of the judges that it replaces, as a model that no reward takes is refused."""
    del auxiliary_models
    return noise(completion_ids)


def _small_spec(spec: TrainingSpec, folder: Path) -> TrainingSpec:
    layout = spec.training.parallelism
    rollout = spec.rollout
    document = spec.document()
    if spec.training.backend == "megatron" and layout.context > 1:
        log.warning("Context parallelism needs Transformer Engine and GPUs, so the rehearsal goes without it")
        layout = layout.model_copy(update={"context": 1})
    ranks = math.lcm(layout.ranks_per_sample, layout.expert * layout.pipeline)
    ranks = max(ranks, min(2, spec.cluster.trainer.ranks))
    apart = bool(spec.cluster.rollout)
    if spec.has_engines and not apart and ranks * (1 + rollout.tensor_parallel) > _MAX_PROCESSES:
        log.warning("An engine beside each rank would be too many, so the rehearsal has one engine apart")
        apart = True
        document["rollout"]["weightSync"]["method"] = "auto"
    if (processes := ranks + spec.has_engines * rollout.tensor_parallel * (1 if apart else ranks)) > _MAX_PROCESSES:
        raise UserError(
            f"the layout fits the model, but to rehearse it would take {processes} processes, and the limit is "
            f"{_MAX_PROCESSES}; rehearse a smaller one with --set"
        )
    log.info("Rehearsing on %d CPU ranks, with %s", ranks, ", ".join(f"{kind} {size}" for kind, size in layout))
    document["model"] |= {"name": str(folder), "revision": None, "dtype": "float32"}
    document["cluster"] = {"trainer": {"replicas": ranks}} | ({"rollout": {}} if apart else {})
    document |= dict.fromkeys(("resumeFrom", "buffer", "monitors"))  # It must leave no trace outside its folder.
    steps = 1 + rollout.weight_sync.every_steps + min(rollout.max_staleness, 2)
    document["training"] |= {"steps": steps, "epochs": None, "batchSize": max(2, ranks), "learningRate": 1e-3}
    document["training"]["parallelism"] = layout.document()
    for held_out in document["data"].get("eval", ()):
        held_out["maxRows"] = 2
    if spec.warm_up:
        document["warmUp"] = {"steps": 1}
    if spec.has_engines:
        _shrink_the_replies(spec, document)
    return TrainingSpec.model_validate(document)


def _shrink_the_replies(spec: TrainingSpec, document: Json) -> None:
    algorithm = document["algorithm"]
    data = document["data"]
    holders = [document, *data.get("mixture", ()), *data.get("eval", ())]
    for holder in (each for each in holders if "rewards" in each or (each is document and spec.workflow)):
        rewards = holder.get("rewards", [])
        kept = [each for each in rewards if each["name"] != "judge"]  # A miniature's verdicts would hold no score.
        noisy = noise if kept == rewards else noise_for_judges
        holder["rewards"] = [*kept[:15], {"name": f"{__name__}:{noisy.__name__}"}]
    for each in document.get("auxiliaryModels", ()):
        log.warning("The miniature stands in for the auxiliary model %s, and no judge is asked", each["name"])
        each |= {"model": document["model"]["name"], "engine": "transformers", "dtype": "float32", "maxNewTokens": 8}
        each |= {"tensorParallel": 1} | dict.fromkeys(("revision", "engineArgs", "templateArgs"))
    algorithm["groupSize"] = 4
    algorithm["updates"]["miniBatches"] = min(2, spec.algorithm.updates.mini_batches)
    if spec.algorithm.has_critic:
        algorithm["critic"] |= {"model": None, "revision": None, "warmUpSteps": 0}
    document["rollout"] |= {"maxNewTokens": min(8, spec.rollout.max_new_tokens), "engineArgs": None}


def _save_miniature(config: Any, spec: TrainingSpec, folder: Path) -> None:
    """Keeps the numbers of heads and experts, which are what a layout splits."""
    layout = spec.training.parallelism
    units = _WIDTH * math.lcm(layout.tensor, spec.rollout.tensor_parallel)
    config.num_hidden_layers = max(2, layout.pipeline)
    heads = config.num_attention_heads
    config.head_dim = _WIDTH
    # vLLM works out the size of a qwen2 head from the hidden size.
    config.hidden_size = _WIDTH * heads if config.model_type == "qwen2" else math.lcm(_WIDTH, heads)
    config.intermediate_size = units
    if hasattr(config, "moe_intermediate_size"):
        config.moe_intermediate_size = units
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
