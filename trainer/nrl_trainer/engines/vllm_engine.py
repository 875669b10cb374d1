"""vLLM, in this process."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import AutoConfig

from nrl_trainer.devices import DTYPES
from nrl_trainer.engines.protocol import EngineConfig, require_all_updated
from nrl_trainer.samples import Reply, Request

_GPU_SHARE_ALONE = 0.85
_GPU_SHARE_BESIDE_TRAINER = 0.3
_GPU_ROOM_BYTES = 6 * 2**30  # For the cache and the activations.
_CPU_CACHE_BYTES = 2**30
_CPU_BLOCK = 32


class VllmEngine:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._version = 0
        self._updated: set[str] = set()
        # vLLM reads these as it is imported. In this process, buckets reach the model without being pickled.
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING" if config.gpu else "ERROR")
        if config.gpu:
            # Other kernels for experts rearrange their weights once loaded, which an update in place would undo.
            options: dict[str, object] = {"gpu_memory_utilization": _gpu_share(config), "moe_backend": "triton"}
        else:
            from nrl_trainer.engines import vllm_cpu

            vllm_cpu.install()
            options = {
                "enforce_eager": True,
                "block_size": _CPU_BLOCK,
                "kv_cache_memory_bytes": _cpu_cache_bytes(config),
                "gpu_memory_utilization": 0.01,  # On a CPU, only the share of memory that must be free at the start.
            }
        from vllm import LLM

        self._llm = LLM(
            config.model_path,
            dtype=config.precision,
            max_model_len=config.max_length,
            enable_prefix_caching=True,
            logprobs_mode="processed_logprobs",
            generation_config="vllm",  # A model's own top-p or penalty would change the distribution that we learn.
            use_tqdm_on_load=False,
            **options,
        )

    def generate(self, requests: Sequence[Request]) -> list[Reply]:
        from vllm import SamplingParams

        rollout = self._config.rollout
        parameters = [
            SamplingParams(
                max_tokens=rollout.max_new_tokens,
                temperature=rollout.temperature,
                seed=request.seed,
                stop_token_ids=self._config.stop_tokens,
                logprobs=0,
                detokenize=False,
            )
            for request in requests
        ]
        prompts = [{"prompt_token_ids": request.prompt} for request in requests]
        return [self._reply(result.outputs[0]) for result in self._llm.generate(prompts, parameters, use_tqdm=False)]

    def _reply(self, output: Any) -> Reply:
        tokens = list(output.token_ids)
        logprobs = [choices[token].logprob for token, choices in zip(tokens, output.logprobs, strict=True)]
        return Reply(tokens, logprobs, tokens[-1] not in self._config.stop_tokens, self._version)

    def wants_checkpoint_names(self) -> bool:
        return True

    def load_bucket(self, bucket: bytes) -> None:
        weights = safetensors.torch.load(bucket)
        (loaded,) = self._llm.apply_model(lambda model: model.load_weights(weights.items()))
        self._updated |= loaded

    def finish_update(self, version: int) -> None:
        (expected,) = self._llm.apply_model(lambda model: {name for name, _ in model.named_parameters()})
        require_all_updated(expected, self._updated)
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept a prefix cache that the old weights computed")
        self._version, self._updated = version, set()


def _gpu_share(config: EngineConfig) -> float:
    if not config.shares_device:
        return _GPU_SHARE_ALONE
    weights = sum(path.stat().st_size for path in Path(config.model_path).glob("*.safetensors"))
    needed: float = (weights + _GPU_ROOM_BYTES) / torch.cuda.get_device_properties(0).total_memory
    return min(_GPU_SHARE_ALONE, max(_GPU_SHARE_BESIDE_TRAINER, needed))


def _cpu_cache_bytes(config: EngineConfig) -> int:
    """Room for a whole step if that is under the cap, and always for the longest sequence."""
    model = AutoConfig.from_pretrained(config.model_path)
    head = getattr(model, "head_dim", None) or model.hidden_size // model.num_attention_heads
    heads = getattr(model, "num_key_value_heads", None) or model.num_attention_heads
    token = 2 * model.num_hidden_layers * heads * head * DTYPES[config.precision].itemsize
    sequence: int = token * (config.max_length + 3 * _CPU_BLOCK)
    return max(sequence, min(sequence * config.requests_per_step, _CPU_CACHE_BYTES))
