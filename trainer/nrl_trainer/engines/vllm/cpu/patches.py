"""Puts our kernels and layers in the place of those that vLLM would use on a CPU."""

import os
import warnings
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

import torch

from nrl_api.errors import UserError
from nrl_trainer.engines.vllm.cpu import delta_net, kernels, layers

_WRITTEN_FOR = "0.32.0"


@cache
def install() -> None:
    """Patches vLLM for this process. Call it before anything imports vLLM."""
    installed = version("vllm")
    if installed != _WRITTEN_FOR:
        raise UserError(
            f"spec.rollout.engine: on a CPU, vllm must be {_WRITTEN_FOR}, not {installed}; or use transformers"
        )
    os.environ.update(
        VLLM_TARGET_DEVICE="cpu",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        TORCHDYNAMO_DISABLE="1",
        HUMMING_DISABLE_PARALLEL_BUILD="1",
    )
    warnings.filterwarnings("ignore", category=FutureWarning, module="vllm.triton_utils.dispatcher")
    from vllm.utils import cpu_triton_utils

    cpu_triton_utils._compute_slot_mapping_kernel_impl = kernels.map_slots

    from vllm import _custom_ops
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
    from vllm.model_executor.layers import utils as linear
    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
    from vllm.platforms import current_platform

    current_platform.register_triton_kernel_overrides()
    layers.override_forward(RotaryEmbedding, layers.rotate)
    layers.override_forward(RMSNorm, layers.norm)
    linear.cpu_unquantized_gemm = layers.linear
    PunicaWrapperCPU.add_lora_linear = layers.add_adapter
    _custom_ops.cpu_attn_get_scheduler_metadata = kernels.plan_attention
    _custom_ops.cpu_attn_reshape_and_cache = kernels.store
    _custom_ops.cpu_attention_with_kv_cache = kernels.attend
    _custom_ops.mla_decode_kvcache_cpu = kernels.attend_to_latents
    gdn_attention.register_cpu_gdn_attention_ops()  # It does so only once, and would trip over a function of ours.
    torch.ops.vllm.cpu_gdn_attention_core = delta_net.gated_delta_net  # type: ignore[attr-defined]
    # Kernels for AMX and oneDNN keep repacked copies of the weights, which an update would not reach.
    linear.check_cpu_sgl_kernel = lambda *_: False
    _custom_ops._supports_onednn = False
    del _custom_ops.causal_conv1d_weight_pack
    native_ops = {
        "init_cpu_memory_env": lambda _nodes: None,
        "causal_conv1d_update_cpu_vec": kernels.convolve_next_token,
        "cpu_fused_moe": kernels.mix_experts,
        "prepack_moe_weight": lambda weight, packed, _instruction_set: packed.copy_(weight),
        "fused_gumbel_argmax": kernels.sample,
        "greedy_argmax": lambda logits: logits.argmax(dim=-1),
        # vLLM looks these up as it builds a layer, and then uses its own PyTorch versions.
        **dict.fromkeys(("gelu_fast", "gelu_new", "gelu_quick")),
    }
    for name, kernel in native_ops.items():
        setattr(torch.ops._C, name, kernel)

    from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadataBuilder
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    CPUModelRunner.sample_tokens = _without_generators_in_prefill(CPUModelRunner.sample_tokens)
    CPUAttentionMetadataBuilder.build = _with_whole_images(CPUAttentionMetadataBuilder.build)
    CPURouter.__init__ = _with_one_group(CPURouter.__init__)


def _with_whole_images(build: Callable[..., Any]) -> Callable[..., Any]:
    """Hands on where attention is not causal, as within Gemma 3's images. vLLM's backend for a CPU drops that."""

    def build_metadata(
        builder: Any, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        metadata = build(builder, common_prefix_len, common_attn_metadata, fast_build)
        images = common_attn_metadata.mm_req_doc_ranges
        if images and any(images.values()):
            kernels.show_whole_images(metadata.scheduler_metadata, images)
        return metadata

    return build_metadata


def _with_one_group(initialize: Callable[..., None]) -> Callable[..., None]:
    """Makes one group of all experts where a router has a bias or a sigmoid. On a CPU, only groups get those."""

    def initialize_router(router: Any, *arguments: Any, **options: Any) -> None:
        initialize(router, *arguments, **options)
        has_own_way = router.use_grouped_topk or router.custom_routing_function or router.scoring_func == "sqrtsoftplus"
        if not has_own_way and (router.e_score_correction_bias is not None or router.scoring_func == "sigmoid"):
            router.use_grouped_topk = True
            router.num_expert_group = router.topk_group = 1

    return initialize_router


def _without_generators_in_prefill(sample_tokens: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a request's random numbers for when its whole prompt has been read.

    vLLM samples after each chunk of a prompt, and then winds the generator back, which only CUDA's allows.
    """

    def sample(runner: Any, *arguments: Any, **options: Any) -> Any:
        generators = runner.input_batch.generators
        in_prefill = [row for row in generators if runner.discard_request_mask.np[row]]
        set_aside = {row: generators.pop(row) for row in in_prefill}
        try:
            return sample_tokens(runner, *arguments, **options)
        finally:
            generators.update(set_aside)

    return sample
