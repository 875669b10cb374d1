"""vLLM, with its scheduler in this process. Under tensor parallelism it starts a process for each worker."""

import dataclasses
import inspect
import math
import os
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.spec.rollout import Rollout
from nrl_api.spec.training import Lora
from nrl_trainer import debugging
from nrl_trainer.devices import DTYPES
from nrl_trainer.engines import lora_support, scores
from nrl_trainer.engines.protocol import EngineConfig, SamplingSettings, WakeTarget
from nrl_trainer.engines.vllm import images, model_folder, released_layout
from nrl_trainer.models import architecture, lora, model_config, vision
from nrl_trainer.models.dimensions import attention_shapes
from nrl_trainer.models.pretrained import build_meta_model
from nrl_trainer.samples import Completion, Request, Routes, SamplingFilter, Scoring
from nrl_trainer.weights.broadcast import Rendezvous
from nrl_trainer.weights.receiver import BucketSource

GPU_SHARE_ALONE = 0.85
GPU_SHARE_COLOCATED = 0.75  # An offloaded trainer keeps its CUDA context and NCCL's buffers.
_MAX_CPU_CACHE_BYTES = 2**30
_CPU_BLOCK_SIZE = 32
# vLLM does not say how many tokens top-p kept, but a dropped token's log-prob is −∞. So that many are asked for.
_MAX_COUNTED_TOKENS = 16


class _RequestInfo(NamedTuple):
    """What a completion reports, and vLLM does not keep."""

    weight_version: int  # The one with which the request began.
    settings: SamplingSettings
    scoring: Scoring | None


class VllmEngine:
    """An `Engine` on vLLM's `LLMEngine`."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._version = 0
        self._in_flight: dict[str, _RequestInfo] = {}
        self._waiting_groups: deque[dict[str, Request]] = deque()  # Used only with `group_by_group`.
        # vLLM reads these as it is imported.
        os.environ.update(
            VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_WORKER_MULTIPROC_METHOD="spawn", VLLM_NO_USAGE_STATS="1"
        )
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING" if config.gpu else "ERROR")
        options = _gpu_options(config) if config.gpu else _cpu_options(config)
        from vllm import LLM

        from nrl_trainer.engines.vllm import lora as vllm_lora

        options |= _common_options(config)
        if config.is_reward_model:
            options["runner"] = "pooling"
        if config.rollout.quantization:
            options |= _fp8_options()
        hf_config = config.read_hf_config()
        processor = vision.processor_of(config.model_path)
        if processor:
            options |= images.options(vision.FAMILIES[hf_config.model_type], config.gpu)
        elif architecture.is_multimodal(hf_config):
            options["language_model_only"] = True
        text_config = hf_config.get_text_config()
        if text_config.model_type == "llama4_text":  # vLLM would go by the longest sample, and not by the config.
            options["override_generation_config"] = {"attn_temperature_tuning": text_config.attn_temperature_tuning}
        if hf_config.model_type in released_layout.MODEL_TYPES:
            options["load_format"] = released_layout.LOAD_FORMAT
        options |= config.rollout.engine_args or {}
        if tokenizer_folder := config.write_tokenizer():
            self._tokenizer_folder = tokenizer_folder
            options["tokenizer"] = tokenizer_folder.name
        if config.lora:
            # This comes before vLLM starts, which may change the model's class in transformers.
            meta_model = build_meta_model(hf_config)
            options |= _lora_options(config.lora, meta_model)
            adapter_weights = lora.inject(config.lora, meta_model)
        model_path = config.model_path
        if config_document := model_folder.config_for_vllm(model_path, config.load_options):
            self._model_folder = model_folder.create(model_path, config_document)
            model_path = self._model_folder.name
        if model_config.dequantizes(config.model_path, config.load_options):
            options["load_format"] = model_folder.DEQUANTIZING_FORMAT
        try:
            self._llm = LLM(model_path, **options)
        except (TypeError, ValueError) as error:
            field = "engineArgs" if config.rollout.engine_args else "engine"
            raise UserError(one_line(f"spec.rollout.{field}: vLLM does not start: {error}")) from error
        self._image_prompts = None
        if processor:
            self._image_prompts = images.ImagePrompts(self._llm, processor.image_token_id, hf_config.image_token_id)
        self._records_routes_itself = config.reports_routes and not config.gpu
        if self._records_routes_itself:
            self._llm.collective_rpc("record_routes")
        self._lora_request = vllm_lora.REQUEST if config.lora else None
        if config.lora:
            shapes = {weight.name: tuple(weight.view.shape) for weight in adapter_weights}
            self._llm.collective_rpc("create_adapter", args=(config.lora, shapes))

    def add_requests(self, requests: Mapping[str, Request], *, group_id: str | None = None) -> None:
        """Hands the requests to vLLM's scheduler.

        With `group_by_group` they wait here instead, until `step` passes each group again with a `group_id`.
        """
        from vllm import PoolingParams
        from vllm.inputs import tokens_input

        if self._config.group_by_group and group_id is None:
            groups = groupby(requests.items(), lambda item: item[1].group)
            self._waiting_groups.extend(dict(group) for _, group in groups)
            return
        # Each version has a prefix cache of its own, since to reset the one cache would restart every completion in
        # flight. So has a group that runs alone.
        cache_salt = f"version {self._version}" if group_id is None else f"version {self._version}, {group_id}"
        for request_id, request in requests.items():
            settings = self._config.sampling_settings(request)
            if self._config.is_reward_model:
                params = PoolingParams(task="classify", use_activation=False)
            elif request.scoring:
                params = _scoring_params(request.scoring)
            else:
                params = self._sampling_params(settings, request.seed)
            if self._image_prompts and request.images:
                prompt = self._image_prompts.prompt(settings.prompt, request.images, cache_salt)
            else:
                prompt = tokens_input(settings.prompt, cache_salt=cache_salt)
            self._llm.llm_engine.add_request(request_id, prompt, params, lora_request=self._lora_request)
            self._in_flight[request_id] = _RequestInfo(self._version, settings, request.scoring)

    def step(self) -> dict[str, Completion]:
        if self._waiting_groups and not self._in_flight:
            group = self._waiting_groups.popleft()
            self.add_requests(group, group_id=min(group))
        results = self._llm.llm_engine.step()
        return {result.request_id: self._to_completion(result) for result in results if result.finished}

    def connect(self, rendezvous: Rendezvous, first_member: int) -> None:
        self._llm.init_weight_transfer_engine({"init_info": {"rendezvous": rendezvous, "first_member": first_member}})

    def start_update(self) -> None:
        self._llm.collective_rpc("forget_weight_update")
        self._llm.start_weight_update()

    def update_weights(self, sources: Sequence[BucketSource]) -> None:
        """vLLM passes each worker its source, in `receive_weights` of `weight_transfer.py`."""
        self._llm.update_weights({"update_info": [vars(source) for source in sources]})

    def checksums(self) -> list[int]:
        return list(self._llm.collective_rpc("checksum_weights"))

    def finish_update(self, version: int) -> None:
        self._llm.finish_weight_update(str(version))
        if self._config.lora:
            self._llm.collective_rpc("activate_adapter")
        self._version = version

    def sleep(self) -> None:
        self._llm.sleep(level=2)

    def wake(self, target: WakeTarget) -> None:
        self._llm.wake_up([target] if target == "weights" else None)
        # Sleep at level 1 would keep the base weights, in a copy for each engine that a pod may have no room for. The
        # kernel's cache of the files is shared, and can be evicted. On a CPU, sleep frees nothing.
        if target == "weights" and self._config.lora and self._config.gpu:
            self._llm.collective_rpc("reload_weights")

    def _sampling_params(self, settings: SamplingSettings, seed: int) -> Any:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        sampling_filter = settings.sampling_filter or SamplingFilter()
        return SamplingParams(
            max_tokens=settings.max_tokens,
            temperature=settings.temperature,
            top_p=sampling_filter.top_p,
            top_k=sampling_filter.top_k,
            seed=seed,
            stop_token_ids=self._config.stop_tokens,
            logprobs=_MAX_COUNTED_TOKENS if settings.counts_kept else 0,
            flat_logprobs=True,
            stop=list(settings.stop),
            detokenize=bool(settings.stop),
            skip_special_tokens=False,
            spaces_between_special_tokens=False,
            skip_reading_prefix_cache=self._records_routes_itself or None,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

    def _to_completion(self, result: Any) -> Completion:
        info = self._in_flight.pop(result.request_id)
        if self._config.is_reward_model:
            return Completion([], [], reward=result.outputs.data.item())
        if info.scoring:
            prompt_logprobs = result.prompt_logprobs
            return scores.from_prompt_logprobs(prompt_logprobs.token_ids, prompt_logprobs.logprobs, info.scoring)
        (output,) = result.outputs
        if output.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM ended a completion with the reason {output.finish_reason}")
        tokens = list(output.token_ids)
        # Each position has the sampled token's log-prob, and then those of the likeliest tokens.
        logprobs = [output.logprobs.logprobs[start] for start in output.logprobs.start_indices]
        truncated = output.finish_reason == "length" and tokens[-1] not in self._config.stop_tokens
        routes = self._routes(result) if self._config.reports_routes else None
        return Completion(
            tokens,
            logprobs,
            truncated,
            info.weight_version,
            info.settings.temperature or 1,
            routes=routes,
            sampling_filter=info.settings.sampling_filter,
            kept_counts=_kept_counts(output.logprobs) if info.settings.counts_kept else None,
            version_changes=tuple(
                (span.start, int(span.version))
                for span in output.weight_versions or ()
                if span.version.isdecimal() and int(span.version) != info.weight_version  # The first is "default".
            ),
        )

    def _routes(self, result: Any) -> Routes:
        (output,) = result.outputs
        experts = output.routed_experts
        if self._records_routes_itself:
            experts = self._llm.collective_rpc("take_routes", args=(result.request_id,))[0]
        return Routes.of(experts[: len(result.prompt_token_ids) + len(output.token_ids) - 1])


def require_known_arguments(rollout: Rollout) -> None:
    """Raises `UserError` if `engineArgs` has a name that `vllm.LLM` does not take."""
    from vllm import LLM, EngineArgs

    accepted = {field.name for field in dataclasses.fields(EngineArgs)} | inspect.signature(LLM).parameters.keys()
    for name in sorted((rollout.engine_args or {}).keys() - (accepted - {"kwargs"})):
        advice = suggestion(name.replace("-", "_"), sorted(accepted))
        hint = f"; {advice}" if advice.endswith("?") else ""
        raise UserError(f"spec.rollout.engineArgs.{name}: vllm.LLM has no such argument{hint}")


def _scoring_params(scoring: Scoring) -> Any:
    """vLLM scores a prompt only as part of sampling, so it is asked for one token."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    return SamplingParams(
        max_tokens=1,
        temperature=0,
        prompt_logprobs=scoring.top_k,
        flat_logprobs=True,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def _kept_counts(flat_logprobs: Any) -> list[int]:
    """Returns how many tokens top-p and top-k kept at each position, or 0 where they kept all that were reported."""
    counts = []
    for start, end in zip(flat_logprobs.start_indices, flat_logprobs.end_indices, strict=True):
        likeliest = flat_logprobs.logprobs[start + 1 : end]
        count = sum(map(math.isfinite, likeliest))
        counts.append(count if count < len(likeliest) else 0)
    return counts


def _common_options(config: EngineConfig) -> dict[str, object]:
    """The arguments of `vllm.LLM` that are the same on GPUs and CPUs."""
    from nrl_trainer.engines.vllm.weight_transfer import BACKEND

    return {
        "dtype": config.precision,
        "max_model_len": config.max_length,
        "tensor_parallel_size": config.rollout.tensor_parallel,
        "distributed_executor_backend": "mp" if config.rollout.tensor_parallel > 1 else "uni",
        "enable_prefix_caching": True,
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": max(_MAX_COUNTED_TOKENS, config.max_scored_top_k),
        "generation_config": "vllm",  # A model's own top-p or penalty would change the distribution that we learn.
        "weight_transfer_config": {"backend": BACKEND},
        "use_tqdm_on_load": False,
        "trust_remote_code": config.load_options.trusts_remote_code,
        **debugging.vllm_options(),
    }


def _lora_options(adapter: Lora, meta_model: Any) -> dict[str, object]:
    """The options for an adapter. They follow from it, so they override `engineArgs`."""
    layers = lora.target_names(adapter, lora.adaptable_layers(meta_model))
    return {
        "enable_lora": True,
        "max_loras": 1,
        "max_lora_rank": lora_support.vllm_rank(adapter.rank),
        "lora_dtype": "auto",
        # Otherwise the embeddings and every expert would get a slot too, and kernels that add its zeros.
        "lora_target_modules": sorted({name.rpartition(".")[2] for name in layers}),
    }


def _fp8_options() -> dict[str, object]:
    from vllm.platforms import current_platform

    if not current_platform.supports_fp8():
        gpu_name = current_platform.get_device_name()
        raise UserError(
            f"spec.rollout.quantization: {gpu_name} has no FP8; use Ada, Hopper or newer GPUs, or remove it"
        )
    # A router is tiny, and its rounding would send tokens to other experts.
    return {"quantization": "fp8_per_block", "quantization_config": {"ignore": [r"re:.*\.mlp\.gate$"]}}


def _gpu_options(config: EngineConfig) -> dict[str, object]:
    share = GPU_SHARE_COLOCATED if config.sleeps else GPU_SHARE_ALONE
    return {
        "worker_extension_cls": "nrl_trainer.engines.vllm.weight_transfer.WorkerExtension",
        "enable_sleep_mode": config.sleeps,
        "gpu_memory_utilization": min(share, config.gpu_share or share),
        # Other kernels for experts rearrange their weights once loaded, which an update in place would undo.
        "moe_backend": "triton",
        "enable_return_routed_experts": config.reports_routes,
    }


def _cpu_options(config: EngineConfig) -> dict[str, object]:
    """Patches vLLM for a CPU, and returns the options for one."""
    from nrl_trainer.engines.vllm.cpu import patches

    patches.install()
    return {
        "worker_extension_cls": "nrl_trainer.engines.vllm.cpu.worker.WorkerExtension",
        "enforce_eager": True,
        "block_size": _CPU_BLOCK_SIZE,
        "kv_cache_memory_bytes": _cpu_cache_bytes(config),
        "gpu_memory_utilization": 0.01,  # On a CPU, only the share of memory that must be free at the start.
    }


def _cpu_cache_bytes(config: EngineConfig) -> int:
    """The KV cache's size: enough for a whole step if that is under the cap, and always for the longest sequence."""
    hf_config = config.read_hf_config().get_text_config()
    attention = attention_shapes(hf_config)
    numbers_per_token = sum(layer.cache_per_token() for layer in attention)
    token_bytes = numbers_per_token * DTYPES[config.precision].itemsize
    sequence_bytes: int = token_bytes * (config.max_length + 3 * _CPU_BLOCK_SIZE)
    if len(attention) < hf_config.num_hidden_layers:  # Recurrent layers keep their states in the cache too.
        return sequence_bytes + _MAX_CPU_CACHE_BYTES
    return max(sequence_bytes, min(sequence_bytes * config.requests_per_step, _MAX_CPU_CACHE_BYTES))
