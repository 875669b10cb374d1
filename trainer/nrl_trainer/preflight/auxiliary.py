"""Checks an auxiliary model. It is only served, so it may be of a kind that nrl could not train."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from nrl_api.errors import UserError
from nrl_api.spec.auxiliary_models import AuxiliaryModel
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.hub.client import HubClient
from nrl_trainer.preflight import gpus
from nrl_trainer.preflight.libraries import VLLM
from nrl_trainer.rewards.auxiliary import AuxiliaryModelInfo, AuxiliarySettings

if TYPE_CHECKING:
    from nrl_trainer.models.pretrained import Pretrained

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
    if auxiliary.is_reward_model:
        _require_fit_to_score(auxiliary, config)
    text_config = config.get_text_config()
    heads = getattr(text_config, "num_attention_heads", 0)
    if heads % model.tensor_parallel:
        raise UserError(f"{auxiliary.field}.tensorParallel: must divide the model's {heads} attention heads")
    parameters = _count_parameters(auxiliary, config)
    _require_gpu_fit(spec, auxiliary, parameters)
    stop_tokens = sorted({*pretrained.declared_stop_tokens(str(path), text_config, tokenizer), *chat.stop_tokens.ids})
    commit = path.name if path.parent.name == "snapshots" else None
    max_prompt_tokens, max_length = _length_limits(spec, auxiliary, text_config)
    return AuxiliaryModelInfo(str(path), commit, stop_tokens, max_prompt_tokens, max_length, parameters)


def require_fit_to_teach(auxiliary: AuxiliarySettings, info: AuxiliaryModelInfo, policy: "Pretrained") -> None:
    """Raises unless the teacher can read every sample of the policy, and takes each token id for the same token."""
    from nrl_trainer.models import architecture, pretrained

    field = auxiliary.field
    with auxiliary.relabel_errors():
        config = pretrained.read_any_config(auxiliary.source, info.path, auxiliary.load_options)
        vocabulary = pretrained.read_tokenizer(auxiliary.source, info.path).get_vocab()
    has_other_head = any(name.endswith("Classification") for name in config.architectures or ())
    if has_other_head or not architecture.model_class(config):
        raise UserError(
            f"{field}.model: a teacher must be a causal language model, which {auxiliary.model.model} is not"
        )
    by_id = sorted(policy.tokenizer.get_vocab().items(), key=lambda item: item[1])
    if differing := [(token, token_id) for token, token_id in by_id if vocabulary.get(token) != token_id]:
        token, token_id = differing[0]
        raise UserError(
            f"{field}.model: its tokenizer is not the policy's: {len(differing)} tokens differ, such as {token!r}, "
            f"which is {token_id} for the policy and {vocabulary.get(token, 'unknown')} for the teacher; name a "
            "teacher of the policy's family"
        )
    vocab_size = config.get_text_config().vocab_size
    if vocab_size < policy.vocab_size:
        raise UserError(
            f"{field}.model: it has embeddings for {vocab_size} tokens, and the policy may sample any of "
            f"{policy.vocab_size}; name a teacher with at least as many"
        )
    if auxiliary.teacher_top_k > vocab_size:
        raise UserError(f"spec.algorithm.teacherTopK: may be at most the {vocab_size} tokens of {auxiliary.model.name}")
    if info.max_prompt_tokens < policy.max_length:
        raise UserError(
            f"{field}: it reads up to {info.max_prompt_tokens} tokens, and a prompt with its completion may have "
            f"{policy.max_length}; lower spec.data.maxTokens, or raise its maxPromptTokens"
        )


def check_weights(auxiliary: AuxiliarySettings, hub: HubClient, *, download: bool) -> int:
    """Checks the weights' headers, and returns the bytes of those weight files that are left to download."""
    from nrl_trainer.hub import remote_weights, weight_files
    from nrl_trainer.models import pretrained, reward_models

    with auxiliary.relabel_errors():
        folder = Path(pretrained.fetch(auxiliary.source, hub, weights=download))
        remote = remote_weights.undownloaded_files(auxiliary.source, hub, folder)
        shapes = weight_files.stored_shapes(folder, remote)
    if auxiliary.is_reward_model and reward_models.HEAD not in shapes:
        raise UserError(f"{auxiliary.field}.model: its files lack {reward_models.HEAD}, which gives the score")
    return sum(file.size for file in remote.values())


def require_known_arguments(auxiliary: AuxiliarySettings) -> None:
    from nrl_trainer.engines.vllm import engine

    with auxiliary.relabel_errors():
        engine.require_known_arguments(auxiliary.rollout)


def _require_fit_to_score(auxiliary: AuxiliarySettings, config: Any) -> None:
    """Raises unless the model is a reward model. An engine would give any other a random head."""
    from nrl_trainer.models import reward_models

    model = auxiliary.model
    if not reward_models.is_classifier(config) or config.num_labels != 1:
        raise UserError(
            f"{auxiliary.field}.model: {model.model} is no sequence classifier with one label, as the reward "
            "reward-model needs; train one with algorithm.name: reward-model, or use the reward judge"
        )
    if obstacle := reward_models.obstacle(config):
        raise UserError(f"{auxiliary.field}.model: {model.model} cannot be served: {obstacle}; choose another model")
    defaults = AuxiliaryModel(name=model.name, model=model.model).document()
    for name in ("maxNewTokens", "temperature"):
        if model.document()[name] != defaults[name]:
            raise UserError(f"{auxiliary.field}.{name}: a reward model generates nothing; remove it")


def _length_limits(spec: TrainingSpec, auxiliary: AuxiliarySettings, config: Any) -> tuple[int, int]:
    """Returns the most tokens of a prompt, and of that with its completion.

    By default a prompt may be a whole episode, as far as the context has room.
    """
    model = auxiliary.model
    requested = model.max_prompt_tokens or spec.max_engine_tokens + _TEMPLATE_TOKENS
    context: int = getattr(config, "max_position_embeddings", requested + model.max_new_tokens)
    only_reads = auxiliary.is_teacher or auxiliary.is_reward_model
    room = context - (1 if only_reads else model.max_new_tokens)  # vLLM samples a token even for a teacher's scores.
    if room < (model.max_prompt_tokens or 1):
        field = "maxPromptTokens" if room > 0 else "maxNewTokens"
        raise UserError(
            f"{auxiliary.field}.{field}: a prompt and its completion must fit in {context} tokens; lower it"
        )
    max_prompt_tokens = min(requested, room)
    return max_prompt_tokens, min(max_prompt_tokens + model.max_new_tokens, context)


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
