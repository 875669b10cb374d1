"""Whether a run's engines report which experts they choose, so that the trainer can replay that."""

import os

from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.engines import engine_args

# A type is listed once a test shows that its router gives the engine's log-probs under replay. DeepSeek-V2's cannot,
# since it has no weight for an expert outside the groups that it would choose.
REPLAY_FAMILIES = (
    "deepseek_v3",
    "deepseek_v32",
    "gemma4",
    "gemma4_text",
    "glm4_moe",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "gpt_oss",
    "granitemoe",
    "granitemoehybrid",
    "kimi_k25",
    "lfm2_moe",
    "llama4",
    "llama4_text",
    "minimax_m2",
    "mixtral",
    "nemotron_h",
    "olmoe",
    "qwen2_moe",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_vl_moe",
)
# With any other value of these arguments, vLLM may refuse to report routes.
_COMPATIBLE_ARGUMENTS: dict[str, tuple[object, ...]] = {
    "enable_prefix_caching": (True,),
    "enable_return_routed_experts": (True,),
    "speculative_config": (None,),
    "moe_backend": ("triton",),
    "model_impl": ("auto", "vllm"),
    "decode_context_parallel_size": (1,),
    "prefill_context_parallel_size": (1,),
}


def why_not_replayed(spec: TrainingSpec, model_type: str) -> str | None:
    """Returns why the routes of a model with experts are not replayed in this run, or None if they are."""
    if not spec.training.router_replay:
        return "spec.training.routerReplay is false"
    if not (spec.learns and spec.has_engines):
        return "the run does not learn from its own rollouts"
    if model_type not in REPLAY_FAMILIES:
        return f"the router of {model_type} is not known to allow it"
    if spec.rollout.engine != "vllm":
        return None
    if os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "0":
        return "VLLM_USE_V2_MODEL_RUNNER is 0"
    return engine_args.conflict(spec.rollout, _COMPATIBLE_ARGUMENTS)
