"""Reads an auxiliary model. It is only served, so it may be of a kind that we could not train."""

from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line
from nrl_api.spec.root import TrainingSpec
from nrl_trainer.hub.client import HubClient
from nrl_trainer.preflight import gpus
from nrl_trainer.preflight.libraries import VLLM
from nrl_trainer.rewards.auxiliary import AuxiliaryModelInfo, AuxiliarySettings

_ROOM_FOR_A_TEMPLATE = 2048


def read(spec: TrainingSpec, auxiliary: AuxiliarySettings, client: HubClient) -> AuxiliaryModelInfo:
    """Downloads no weights. Those of a folder are there to be checked."""
    from transformers import AutoConfig

    from nrl_trainer.hub import weight_files
    from nrl_trainer.models import pretrained

    model = auxiliary.model
    if model.engine == "vllm" and not VLLM.folder():
        raise UserError(f"{auxiliary.field}.engine: vllm is not installed here; use transformers")
    with auxiliary.relabel_errors():
        path = Path(pretrained.fetch(auxiliary.source, client, weights=False))
        try:
            config = AutoConfig.from_pretrained(path, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(
                one_line(f"spec.model.name: cannot read the config of {model.model}: {error}", 400)
            ) from None
        tokenizer = pretrained.read_tokenizer(auxiliary.source, str(path))
        chat = auxiliary.chat(tokenizer)
        if Path(model.model).is_dir():
            weight_files.headers(path)
    text = config.get_text_config()
    if (heads := getattr(text, "num_attention_heads", 0)) % model.tensor_parallel:
        raise UserError(f"{auxiliary.field}.tensorParallel: must divide the model's {heads} attention heads")
    parameters = _count_parameters(auxiliary, config)
    _require_room(spec, auxiliary, parameters)
    stop_tokens = sorted({*pretrained.declared_stop_tokens(str(path), text, tokenizer), *chat.stop_tokens.ids})
    commit = path.name if path.parent.name == "snapshots" else None
    return AuxiliaryModelInfo(str(path), commit, stop_tokens, _longest_question(spec, auxiliary, text), parameters)


def check_weights(auxiliary: AuxiliarySettings, client: HubClient, *, download: bool) -> int:
    """Returns the bytes of those weight files that are left to download."""
    from nrl_trainer.hub import remote_weights, weight_files
    from nrl_trainer.models import pretrained

    with auxiliary.relabel_errors():
        folder = Path(pretrained.fetch(auxiliary.source, client, weights=download))
        remote = remote_weights.undownloaded_files(auxiliary.source, client, folder)
        weight_files.headers(folder, remote)
    return sum(file.size for file in remote.values())


def require_known_arguments(auxiliary: AuxiliarySettings) -> None:
    from nrl_trainer.engines.vllm import engine

    with auxiliary.relabel_errors():
        engine.require_known_arguments(auxiliary.rollout)


def _longest_question(spec: TrainingSpec, auxiliary: AuxiliarySettings, config: Any) -> int:
    model = auxiliary.model
    wanted = model.max_prompt_tokens or spec.max_episode_tokens + _ROOM_FOR_A_TEMPLATE
    context: int = getattr(config, "max_position_embeddings", wanted + model.max_new_tokens)
    if (room := context - model.max_new_tokens) < (model.max_prompt_tokens or 1):
        field = "maxPromptTokens" if room > 0 else "maxNewTokens"
        raise UserError(f"{auxiliary.field}.{field}: a question and its answer must fit in {context} tokens; lower it")
    return min(wanted, room)


def _count_parameters(auxiliary: AuxiliarySettings, config: Any) -> int:
    """0 where the count would not tell the weights' size."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    from nrl_trainer.models import pretrained

    quantized = getattr(config, "quantization_config", None) or "quantization" in (auxiliary.model.engine_args or ())
    if quantized or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return 0
    return int(pretrained.build_meta_model(config).num_parameters())


def _require_room(spec: TrainingSpec, auxiliary: AuxiliarySettings, parameters: int) -> None:
    """For the weights alone, where their size and that of the GPUs are known."""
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
