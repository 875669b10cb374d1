"""Shrinks a run until CPUs can take a few steps of it: the same family, layout, data and rewards."""

import logging
import math
import shutil
from collections.abc import Sequence
from itertools import chain, cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from nrl_api.errors import UserError
from nrl_api.protocol.events import AttemptEnded
from nrl_api.schema.base import Json
from nrl_api.spec.parallelism import Parallelism
from nrl_api.spec.rewards import WITH_MODEL
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.models import model_config, pretrained, remote_code
from nrl_trainer.models.megatron import registry
from nrl_trainer.preflight.parallelism import checked_config
from nrl_trainer.samples import Sample

log = logging.getLogger(__name__)
_MAX_PROCESSES = 16
_TOLERATED_GAP = 1e-3  # In float32.
_MIN_WIDTH = 32  # The smallest head, and the smallest slice of an expert, that vLLM takes on a CPU.
# Fields that a config may have.
_MLP_SIZES = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
_WIDTHS = ("q_lora_rank", "qk_nope_head_dim", "v_head_dim", "linear_key_head_dim", "linear_value_head_dim")


def shrink(spec: TrainingSpec, folder: Path) -> TrainingSpec:
    """Returns the rehearsal's spec, and saves a miniature of the model with random weights in `folder`.

    The parallelism is first checked against the real model's config.
    """
    if spec.mode != "train":
        raise UserError(f"spec.mode: rehearse takes the mode train, not {spec.mode}")
    source = pretrained.fetch(spec.model, weights=False)
    config = checked_config(spec, source)
    if remote_code.model_class(config):
        raise UserError(f"{remote_code.FIELD}: rehearse cannot shrink a model that runs its own code; try --local")
    if config.model_type not in registry.model_types():
        raise UserError(
            f"spec.model.name: rehearse can shrink {', '.join(registry.model_types())}, not {config.model_type}"
        )
    if config.get_text_config() is not config and spec.training.backend != "megatron":
        raise UserError(
            f"spec.model.name: rehearse cannot shrink the vision tower of {config.model_type}, which fsdp trains; "
            "it can rehearse the language model with backend: megatron"
        )
    small_spec = _shrunk_spec(spec, folder)
    _save_miniature(config.get_text_config(), small_spec, folder)
    if spec.model.tokenizer:
        pretrained.read_tokenizer(spec.model, source).save_pretrained(folder)
    else:
        model_config.read_tokenizer(source, model_config.LoadOptions.of(spec.model)).save_pretrained(folder)
    for file in Path(source).glob("generation_config.json"):
        shutil.copyfile(file, folder / file.name)
    return small_spec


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
    """Returns arbitrary rewards. A random model earns the same real reward every time, and would have no gradient."""
    return [sum(ids) % 101 / 100 for ids in completion_ids]


def noise_for_judges(completion_ids: list[list[int]], auxiliary_models: object) -> list[float]:
    """Does the same in place of judges. It takes their models, since a model that no reward takes is refused."""
    del auxiliary_models
    return noise(completion_ids)


def _shrunk_spec(spec: TrainingSpec, folder: Path) -> TrainingSpec:
    parallelism = spec.training.parallelism
    rollout = spec.rollout
    document = spec.document()
    if spec.training.backend == "megatron" and parallelism.context > 1:
        log.warning("Context parallelism needs Transformer Engine and GPUs, so the rehearsal goes without it")
        parallelism = parallelism.model_copy(update={"context": 1})
    ranks = math.lcm(parallelism.ranks_per_sample, parallelism.expert * parallelism.pipeline)
    ranks = max(ranks, min(2, spec.cluster.trainer.ranks))
    disaggregated = bool(spec.cluster.rollout)
    if spec.has_engines and not disaggregated and ranks * (1 + rollout.tensor_parallel) > _MAX_PROCESSES:
        log.warning("An engine colocated with each rank would be too many, so the rehearsal has one separate engine")
        disaggregated = True
        document["rollout"]["weightSync"]["method"] = "auto"
    processes = ranks
    if spec.has_engines:
        engines = 1 if disaggregated else ranks
        processes += engines * rollout.tensor_parallel
    if processes > _MAX_PROCESSES:
        raise UserError(
            f"the layout fits the model, but to rehearse it would take {processes} processes, and the limit is "
            f"{_MAX_PROCESSES}; rehearse a smaller one with --set"
        )
    log.info("Rehearsing on %d CPU ranks, with %s", ranks, _in_words(parallelism))
    document["model"] |= {"name": str(folder), "revision": None, "tokenizer": None, "dtype": "float32"}
    document["model"]["configOverrides"] = None  # The miniature's own config has them.
    document["rollout"]["weightSync"].pop("delta", None)  # It needs bfloat16.
    document["cluster"] = {"trainer": {"replicas": ranks}}
    if disaggregated:
        document["cluster"]["rollout"] = {}
    document |= dict.fromkeys(("resumeFrom", "buffer", "monitors"))  # It must leave no trace outside its folder.
    steps = 1 + rollout.weight_sync.every_steps + min(rollout.max_staleness, 2)
    document["training"] |= {"steps": steps, "epochs": None, "batchSize": max(2, ranks), "learningRate": 1e-3}
    document["training"]["parallelism"] = parallelism.document()
    for eval_set in document["data"].get("eval", ()):
        eval_set |= {"maxRows": 2, "maxNewTokens": None}
    if spec.warm_up:
        document["warmUp"] = {"steps": 1}
    if spec.has_engines:
        _shrink_generation(spec, document)
    return TrainingSpec.model_validate(document)


def _in_words(parallelism: Parallelism) -> str:
    sizes = [f"{kind} {size}" for kind, size in parallelism if kind != "virtual_stages"]
    if parallelism.virtual_stages > 1:
        sizes.append(f"{parallelism.virtual_stages} virtual stages")
    return ", ".join(sizes)


def _shrink_generation(spec: TrainingSpec, document: Json) -> None:
    """Changes the rewards, the auxiliary models and the lengths in `document`, so that the miniature can use them."""
    data = document["data"]
    listed_sets = [*data.get("mixture", ()), *data.get("eval", ())]
    some_set_has_no_rewards = "train" in data or any("rewards" not in data_set for data_set in listed_sets)
    if "rewards" in document or (spec.workflows and some_set_has_no_rewards):
        _add_noise_reward(document)
    for data_set in listed_sets:
        if "rewards" in data_set:
            _add_noise_reward(data_set)
    for model in document.get("auxiliaryModels", ()):
        log.warning(
            "The miniature stands in for the auxiliary model %s, and no judge or reward model is asked", model["name"]
        )
        model |= {
            "model": document["model"]["name"],
            "engine": "transformers",
            "dtype": "float32",
            "maxNewTokens": 8,
            "tensorParallel": 1,
            "revision": None,
            "engineArgs": None,
            "templateArgs": None,
        }
    if "curriculum" in data:
        data["curriculum"]["metric"] = None  # It may name a reward that has been removed.
    algorithm = document["algorithm"]
    algorithm |= {"groupSize": 4, "roundSize": None, "filterMetric": None}
    algorithm["updates"] |= {"miniBatches": min(2, spec.algorithm.updates.mini_batches), "miniBatchSize": None}
    if spec.algorithm.has_critic:
        algorithm["critic"] |= {"model": None, "revision": None, "warmUpSteps": 0}
    if document["rollout"].pop("quantization", None):
        log.warning("FP8 rollouts need GPUs, so the rehearsal goes without them")
    document["rollout"] |= {"maxNewTokens": min(8, spec.rollout.max_new_tokens), "engineArgs": None}


def _add_noise_reward(section: Json) -> None:
    """Adds `noise` to the section's `rewards`, and removes those that ask a model: a miniature gives no scores."""
    rewards = section.get("rewards", [])
    kept = [reward for reward in rewards if reward["name"] not in WITH_MODEL]
    function = noise if kept == rewards else noise_for_judges
    section["rewards"] = [*kept[:15], {"name": f"{__name__}:{function.__name__}"}]  # A list may have 16.


def _save_miniature(config: Any, spec: TrainingSpec, folder: Path) -> None:
    """Saves a tiny model with the real one's numbers of heads and experts, which are what parallelism splits."""
    parallelism = spec.training.parallelism
    mlp_size = _MIN_WIDTH * math.lcm(parallelism.tensor, spec.rollout.tensor_parallel)
    config.num_hidden_layers = max(2, parallelism.stages)
    heads = config.num_attention_heads
    # Latent attention has head sizes of its own, and the sections of a multimodal RoPE must add up to the real one.
    if not hasattr(config, "kv_lora_rank") and "mrope_section" not in config.rope_parameters:
        config.head_dim = _MIN_WIDTH
    # vLLM works out the size of a qwen2 head from the hidden size.
    config.hidden_size = _MIN_WIDTH * heads if config.model_type == "qwen2" else math.lcm(_MIN_WIDTH, heads)
    limits = dict.fromkeys(_WIDTHS, _MIN_WIDTH) | {"first_k_dense_replace": 1}
    for name, limit in limits.items():
        if size := getattr(config, name, None):
            setattr(config, name, min(size, limit))
    for name in _MLP_SIZES:
        if hasattr(config, name):
            setattr(config, name, mlp_size)
    for name in ("layer_types", "mlp_layer_types"):
        if kinds := getattr(config, name, None):  # Each kind of layer stays.
            setattr(config, name, list(islice(cycle(dict.fromkeys(kinds)), config.num_hidden_layers)))
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
