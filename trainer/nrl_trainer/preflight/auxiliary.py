"""Checks an auxiliary model. It is only served, so it may be of a kind that nrl could not train."""

from pathlib import Path
from typing import Any

from nrl_api.errors import UserError
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.hub.client import HubClient
from nrl_trainer.preflight import gpus
from nrl_trainer.preflight.libraries import VLLM
from nrl_trainer.rewards.auxiliary import AuxiliaryModelInfo, AuxiliarySettings

_TEMPLATE_TOKENS = 2048


def read(spec: TrainingSpec, auxiliary: AuxiliarySettings, hub: HubClient) -> AuxiliaryModelInfo:
    """Reads and checks the model's config and tokenizer. It checks the weights only if they are in a local folder."""
    from nrl_trainer.hub import weight_files
    from nrl_trainer.models import pretrained

    model = auxiliary.model
    if model.engine == "vllm" and not VLLM.folder():
        raise UserError(f"{auxiliary.field}.engine: vllm is not installed here; use transformers")
    with auxiliary.relabel_errors():
        path = Path(pretrained.fetch(auxiliary.source, hub, weights=False))
        config = pretrained.read_any_config(auxiliary.source, str(path), auxiliary.load_options)
        tokenizer = pretrained.read_tokenizer(auxiliary.source, str(path))
        chat = auxiliary.chat(tokenizer)
        if Path(model.model).is_dir():
            weight_files.stored_shapes(path)
    text_config = config.get_text_config()
    heads = getattr(text_config, "num_attention_heads", 0)
    if heads % model.tensor_parallel:
        raise UserError(f"{auxiliary.field}.tensorParallel: must divide the model's {heads} attention heads")
    parameters = _count_parameters(auxiliary, config)
    _require_gpu_fit(spec, auxiliary, parameters)
    stop_tokens = sorted({*pretrained.declared_stop_tokens(str(path), text_config, tokenizer), *chat.stop_tokens.ids})
    commit = path.name if path.parent.name == "snapshots" else None
    return AuxiliaryModelInfo(
        str(path), commit, stop_tokens, _max_prompt_tokens(spec, auxiliary, text_config), parameters
    )


def check_weights(auxiliary: AuxiliarySettings, hub: HubClient, *, download: bool) -> int:
    """Checks the weights' headers, and returns the bytes of those weight files that are left to download."""
    from nrl_trainer.hub import remote_weights, weight_files
    from nrl_trainer.models import pretrained

    with auxiliary.relabel_errors():
        folder = Path(pretrained.fetch(auxiliary.source, hub, weights=download))
        remote = remote_weights.undownloaded_files(auxiliary.source, hub, folder)
        weight_files.stored_shapes(folder, remote)
    return sum(file.size for file in remote.values())


def require_known_arguments(auxiliary: AuxiliarySettings) -> None:
    from nrl_trainer.engines.vllm import engine

    with auxiliary.relabel_errors():
        engine.require_known_arguments(auxiliary.rollout)


def _max_prompt_tokens(spec: TrainingSpec, auxiliary: AuxiliarySettings, config: Any) -> int:
    """Returns the longest prompt that it takes: by default a whole episode, as far as its context has room."""
    model = auxiliary.model
    requested = model.max_prompt_tokens or spec.max_episode_tokens + _TEMPLATE_TOKENS
    context: int = getattr(config, "max_position_embeddings", requested + model.max_new_tokens)
    room = context - model.max_new_tokens
    if room < (model.max_prompt_tokens or 1):
        field = "maxPromptTokens" if room > 0 else "maxNewTokens"
        raise UserError(
            f"{auxiliary.field}.{field}: a prompt and its completion must fit in {context} tokens; lower it"
        )
    return min(requested, room)


def _count_parameters(auxiliary: AuxiliarySettings, config: Any) -> int:
    """Returns the number of parameters, or 0 where that would not tell the weights' size."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    from nrl_trainer.models import pretrained

    quantized = getattr(config, "quantization_config", None) or "quantization" in (auxiliary.model.engine_args or ())
    if quantized or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return 0
    return int(pretrained.build_meta_model(config).num_parameters())


def _require_gpu_fit(spec: TrainingSpec, auxiliary: AuxiliarySettings, parameters: int) -> None:
    """Refuses a model whose weights alone exceed its GPUs, where both sizes are known."""
    model = auxiliary.model
    pods = spec.cluster.auxiliary
    gpu = gpus.of_pods(pods) if pods and pods.gpus else None
    if not gpu:
        return
    size = parameters * (4 if model.dtype == "float32" else 2) / model.tensor_parallel
    if size > gpu.bytes:
        raise UserError(
            f"{auxiliary.field}: its weights take {size / gpus.GIB:.1f} GiB of each GPU, but {gpu.name} has "
            f"{gpu.bytes / gpus.GIB:.1f} GiB; raise its tensorParallel, or use a smaller model"
        )
