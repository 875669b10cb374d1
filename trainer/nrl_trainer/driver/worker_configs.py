"""Derives the configs of the training backend and of the engines from the spec and the model."""

from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.backends.protocol import BackendConfig, Packing
from nrl_trainer.devices import Precision
from nrl_trainer.engines import lora_support, route_support
from nrl_trainer.engines.protocol import EngineConfig
from nrl_trainer.models import routers
from nrl_trainer.models.dimensions import num_experts
from nrl_trainer.models.pretrained import Pretrained, build_meta_model, context_length
from nrl_trainer.preflight import memory_plan
from nrl_trainer.preflight.memory_plan import DevicePlan
from nrl_trainer.preflight.model_shape import ModelShape


def backend_config(
    spec: TrainingSpec,
    model: Pretrained,
    precision: Precision,
    critic: Pretrained | None = None,
    plan: DevicePlan | None = None,
) -> BackendConfig:
    return BackendConfig(
        model_path=model.path,
        precision=precision,
        gpu=bool(spec.cluster.trainer.gpus),
        training=spec.training,
        lora=spec.model.lora,
        sends_adapter=_engines_take_adapter(spec, model, precision),
        has_reference=spec.algorithm.has_reference and (spec.learns or not spec.algorithm.is_online),
        critic_path=critic.path if critic else None,
        packing=Packing.SHARED_PROMPTS if _shares_prompts(spec) else Packing.PACKED,
        replays_routes=replays_routes(spec, model),
        frozen_name_parts=_frozen_name_parts(spec, model),
        is_critic=spec.algorithm.trains_reward_model,
        plan=(plan or memory_plan.minimal(spec)).trainer,
        load_options=model.load_options,
        critic_load_options=(critic or model).load_options,
    )


def engine_config(
    spec: TrainingSpec, model: Pretrained, precision: Precision, plan: DevicePlan | None = None
) -> EngineConfig:
    rollout_pods = spec.cluster.rollout
    plan = plan or memory_plan.minimal(spec)
    return EngineConfig(
        model_path=model.path,
        precision=precision,
        gpu=bool((rollout_pods or spec.cluster.trainer).gpus),
        sleeps=plan.offloads,
        rollout=spec.rollout,
        max_length=_engine_length(spec, model),
        stop_tokens=model.stop_tokens,
        requests_per_step=spec.round_size * spec.algorithm.group_size,
        # Only where engines come and go, and the numbers can be exact at all.
        group_by_group=bool(rollout_pods and not rollout_pods.gpus and not spec.rollout.max_staleness),
        gpu_share=plan.engine_share,
        lora=spec.model.lora if _engines_take_adapter(spec, model, precision) else None,
        load_options=model.load_options,
        reports_routes=replays_routes(spec, model),
        tokenizer_files=model.tokenizer_files() if spec.model.tokenizer else None,
    )


def model_type(model: Pretrained) -> str:
    return str(model.read_config().model_type)


def model_shape(model: Pretrained) -> ModelShape:
    return ModelShape.of(build_meta_model(model.read_config()), model.max_length)


def has_experts(model: Pretrained) -> bool:
    return bool(num_experts(model.read_config().get_text_config()))


def replays_routes(spec: TrainingSpec, model: Pretrained) -> bool:
    return not route_support.why_not_replayed(spec, model_type(model)) and has_experts(model)


def _engine_length(spec: TrainingSpec, model: Pretrained) -> int:
    """The most tokens that an engine holds for a request. An evaluation set may need more than training does."""
    if spec.max_engine_tokens == spec.max_episode_tokens:
        return model.max_length
    return min(spec.max_engine_tokens, context_length(model.read_config()) or spec.max_engine_tokens)


def _frozen_name_parts(spec: TrainingSpec, model: Pretrained) -> tuple[str, ...]:
    return routers.weight_name_parts(build_meta_model(model.read_config())) if spec.training.freeze_router else ()


def _shares_prompts(spec: TrainingSpec) -> bool:
    """Whether the samples of a prompt share its tokens in a micro-batch."""
    training = spec.training
    if not training.share_prompts or training.backend != "megatron":
        return training.share_prompts
    has_one_sample_per_prompt = not spec.algorithm.learns_from_pairs and spec.algorithm.samples_per_row == 1
    # Megatron's context parallelism needs Transformer Engine's attention, which cannot share a prefix.
    return not has_one_sample_per_prompt and training.parallelism.context == 1


def _engines_take_adapter(spec: TrainingSpec, model: Pretrained, precision: Precision) -> bool:
    if not spec.model.lora:  # Then the model's config need not be read.
        return False
    return lora_support.takes_adapter(spec, model_type(model), precision)
