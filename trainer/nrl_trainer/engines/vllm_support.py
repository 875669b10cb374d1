"""The types of model that vLLM knows, but with which a run would go wrong or fail only once it has its GPUs."""

from nrl_api.spec.training_spec import TrainingSpec

# It uses their per-layer embeddings only when it also runs the vision and audio towers.
_WRONG_ON_TEXT_ALONE = ("gemma3n", "gemma3n_text")
_REARRANGED_ONCE_LOADED = ("deepseek_v4",)


def problem(spec: TrainingSpec, model_type: str) -> str | None:
    """Returns why vLLM cannot be this run's engine, or None if it can be or is not."""
    if not spec.has_engines or spec.rollout.engine != "vllm":
        return None
    if model_type in _WRONG_ON_TEXT_ALONE:
        return f"spec.rollout.engine: vLLM leaves out the per-layer embeddings of {model_type}; use transformers"
    if model_type in _REARRANGED_ONCE_LOADED and spec.has_train_workers:
        return f"spec.rollout.engine: vLLM cannot update the weights of {model_type}; use transformers"
    return None
