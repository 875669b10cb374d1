"""vLLM, with its scheduler in this process. Under tensor parallelism it starts a process for each worker."""

import dataclasses
import inspect
import os
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from transformers import AutoConfig

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.spec.rollout import Rollout
from nrl_api.spec.training import Lora
from nrl_trainer import debugging
from nrl_trainer.devices import DTYPES
from nrl_trainer.engines import lora_support
from nrl_trainer.engines.protocol import EngineConfig, WakeTarget
from nrl_trainer.engines.vllm import images
from nrl_trainer.models import lora, vision
from nrl_trainer.models.dimensions import head_size
from nrl_trainer.models.pretrained import build_meta_model
from nrl_trainer.samples import Completion, Request
from nrl_trainer.weights.broadcast import Rendezvous
from nrl_trainer.weights.receiver import BucketSource

GPU_SHARE_ALONE = 0.85
GPU_SHARE_COLOCATED = 0.75  # An offloaded trainer keeps its CUDA context and NCCL's buffers.
_CPU_CACHE_BYTES = 2**30
_CPU_BLOCK = 32


class VllmEngine:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._version = 0
        self._began_at: dict[str, tuple[int, float]] = {}  # The version, and the temperature.
        self._waiting: deque[dict[str, Request]] = deque()
        # vLLM reads these as it is imported.
        os.environ.update(
            VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_WORKER_MULTIPROC_METHOD="spawn", VLLM_NO_USAGE_STATS="1"
        )
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING" if config.gpu else "ERROR")
        options = _gpu_options(config) if config.gpu else _cpu_options(config)
        from vllm import LLM

        from nrl_trainer.engines.vllm import lora as vllm_lora
        from nrl_trainer.engines.vllm.weight_transfer import BACKEND

        options |= {
            "dtype": config.precision,
            "max_model_len": config.max_length,
            "tensor_parallel_size": config.rollout.tensor_parallel,
            "distributed_executor_backend": "mp" if config.rollout.tensor_parallel > 1 else "uni",
            "enable_prefix_caching": True,
            "logprobs_mode": "processed_logprobs",
            "generation_config": "vllm",  # A model's own top-p or penalty would change the distribution that we learn.
            "weight_transfer_config": {"backend": BACKEND},
            "use_tqdm_on_load": False,
            **debugging.vllm_options(),
        }
        model = AutoConfig.from_pretrained(config.model_path)
        if sees := model.model_type in vision.FAMILIES:
            options |= images.OPTIONS | {"skip_mm_profiling": not config.gpu}
        options |= config.rollout.engine_args or {}
        if config.lora:
            # Before vLLM starts, which may change the model's class in transformers.
            meta_model = build_meta_model(model)
            options |= _lora_options(config.lora, meta_model)
            adapter_weights = lora.inject(config.lora, meta_model)
        try:
            self._llm = LLM(config.model_path, **options)
        except (TypeError, ValueError) as error:
            field = "engineArgs" if config.rollout.engine_args else "engine"
            raise UserError(one_line(f"spec.rollout.{field}: vLLM does not start: {error}")) from error
        self._images = images.ImagePrompts(self._llm, model.image_token_id) if sees else None
        self._lora_request = vllm_lora.REQUEST if config.lora else None
        if config.lora:
            shapes = {weight.name: tuple(weight.view.shape) for weight in adapter_weights}
            self._llm.collective_rpc("create_adapter", args=(config.lora, shapes))

    def add_requests(self, requests: Mapping[str, Request]) -> None:
        if self._config.group_by_group:
            self._waiting.extend(dict(group) for _, group in groupby(requests.items(), lambda item: item[1].group))
        else:
            self._add(requests, cache="")

    def _add(self, requests: Mapping[str, Request], cache: str) -> None:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        for key, request in requests.items():
            sampling = self._config.settled(request)
            parameters = SamplingParams(
                max_tokens=sampling.max_tokens,
                temperature=sampling.temperature,
                seed=request.seed,
                stop_token_ids=self._config.stop_tokens,
                logprobs=0,
                stop=list(sampling.stop),
                detokenize=bool(sampling.stop),
                skip_special_tokens=False,
                spaces_between_special_tokens=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            # A prefix cache for each version. Resetting the one cache would restart every reply under way.
            salt = f"version {self._version}{cache}"
            if self._images and request.images:
                prompt = self._images.prompt(request.prompt, request.images, salt)
            else:
                prompt = tokens_input(request.prompt, cache_salt=salt)
            self._llm.llm_engine.add_request(key, prompt, parameters, lora_request=self._lora_request)
            self._began_at[key] = self._version, sampling.temperature or 1

    def step(self) -> dict[str, Completion]:
        if self._waiting and not self._began_at:
            group = self._waiting.popleft()
            self._add(group, cache=f", {min(group)}")
        return {result.request_id: self._reply(result) for result in self._llm.llm_engine.step() if result.finished}

    def _reply(self, result: Any) -> Completion:
        (output,) = result.outputs
        if output.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM ended a reply with the reason {output.finish_reason}")
        tokens = list(output.token_ids)
        logprobs = [choices[token].logprob for token, choices in zip(tokens, output.logprobs, strict=True)]
        truncated = output.finish_reason == "length" and tokens[-1] not in self._config.stop_tokens
        return Completion(tokens, logprobs, truncated, *self._began_at.pop(result.request_id))

    def connect(self, meeting: Rendezvous, first_member: int) -> None:
        self._llm.init_weight_transfer_engine({"init_info": {"meeting": meeting, "first_member": first_member}})

    def start_update(self) -> None:
        self._llm.collective_rpc("forget_weight_update")
        self._llm.start_weight_update()

    def update_weights(self, deliveries: Sequence[BucketSource]) -> None:
        self._llm.update_weights({"update_info": [vars(delivery) for delivery in deliveries]})

    def finish_update(self, version: int) -> None:
        self._llm.finish_weight_update(str(version))
        if self._config.lora:
            self._llm.collective_rpc("activate_adapter")
        self._version = version

    def sleep(self) -> None:
        self._llm.sleep(level=2)

    def wake(self, part: WakeTarget) -> None:
        self._llm.wake_up([part] if part == "weights" else None)
        # Sleep at level 1 would keep them, in a copy for each engine that a pod may have no room for. The kernel's
        # cache of the files is shared, and gives way. On a CPU, sleep frees nothing.
        if part == "weights" and self._config.lora and self._config.gpu:
            self._llm.collective_rpc("reload_weights")


def require_known_arguments(rollout: Rollout) -> None:
    from vllm import LLM, EngineArgs

    known = {field.name for field in dataclasses.fields(EngineArgs)} | inspect.signature(LLM).parameters.keys()
    for name in sorted((rollout.engine_args or {}).keys() - (known - {"kwargs"})):
        advice = suggestion(name.replace("-", "_"), sorted(known))
        ending = f"; {advice}" if advice.endswith("?") else ""
        raise UserError(f"spec.rollout.engineArgs.{name}: vllm.LLM has no such argument{ending}")


def _lora_options(wanted: Lora, meta_model: Any) -> dict[str, object]:
    """They follow from the adapter, so they override `engineArgs`."""
    layers = lora.target_names(wanted, lora.adaptable_layers(meta_model))
    return {
        "enable_lora": True,
        "max_loras": 1,
        "max_lora_rank": lora_support.vllm_rank(wanted.rank),
        "lora_dtype": "auto",
        # Otherwise the embeddings and every expert would get a slot too, and kernels that add its zeros.
        "lora_target_modules": sorted({name.rpartition(".")[2] for name in layers}),
    }


def _gpu_options(config: EngineConfig) -> dict[str, object]:
    share = GPU_SHARE_COLOCATED if config.colocated else GPU_SHARE_ALONE
    return {
        "worker_extension_cls": "nrl_trainer.engines.vllm.weight_transfer.WorkerExtension",
        "enable_sleep_mode": config.colocated,
        "gpu_memory_utilization": min(share, config.gpu_share or share),
        # Other kernels for experts rearrange their weights once loaded, which an update in place would undo.
        "moe_backend": "triton",
    }


def _cpu_options(config: EngineConfig) -> dict[str, object]:
    from nrl_trainer.engines.vllm import cpu

    cpu.install()
    return {
        "worker_extension_cls": "nrl_trainer.engines.vllm.cpu.worker.WorkerExtension",
        "enforce_eager": True,
        "block_size": _CPU_BLOCK,
        "kv_cache_memory_bytes": _cpu_cache_bytes(config),
        "gpu_memory_utilization": 0.01,  # On a CPU, only the share of memory that must be free at the start.
    }


def _cpu_cache_bytes(config: EngineConfig) -> int:
    """Room for a whole step if that is under the cap, and always for the longest sequence."""
    model = AutoConfig.from_pretrained(config.model_path).get_text_config()
    heads = getattr(model, "num_key_value_heads", None) or model.num_attention_heads
    token = 2 * model.num_hidden_layers * heads * head_size(model) * DTYPES[config.precision].itemsize
    sequence: int = token * (config.max_length + 3 * _CPU_BLOCK)
    return max(sequence, min(sequence * config.requests_per_step, _CPU_CACHE_BYTES))
