"""`spec.rollout`: how completions are sampled, and how new weights reach the engines."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from nrl_api.errors import divisors, either
from nrl_api.schema.base import CelRule, FieldError, Strict
from nrl_api.schema.markers import Needs, ReadBy, UsedBy
from nrl_api.schema.string_types import Size, Text
from nrl_api.spec.cluster import Cluster

# Arguments of vLLM that are not the user's to set, and why.
_RESERVED_ENGINE_ARGS = {
    ("model", "tokenizer", "hf_config_path"): "the engine must run the trainer's model; set spec.model",
    ("hf_overrides",): "the engine must run the trainer's model; set spec.model.configOverrides",
    ("revision",): "set spec.model.revision",
    ("dtype",): "set spec.model.dtype",
    ("max_model_len",): "it follows from the limits in spec.data and spec.rollout.maxNewTokens",
    ("tensor_parallel_size",): "set spec.rollout.tensorParallel",
    ("pipeline_parallel_size", "data_parallel_size", "distributed_executor_backend"): "nrl places the engines",
    ("logprobs_mode", "speculative_config"): "the engine must sample from the distribution that the trainer learns",
    ("generation_config", "override_generation_config"): (
        "the engine must sample from the distribution that the trainer learns; set temperature, topP and topK"
    ),
    ("quantization", "quantization_config"): "weight updates must know of it; set spec.rollout.quantization",
    ("moe_backend",): "weights are updated in place, so they must keep their form",
    ("weight_transfer_config", "worker_extension_cls", "enable_sleep_mode"): "nrl sets it for the weight sync",
}
DEFAULT_STORED_SIZE = "10Gi"
_COLOCATED_ENGINES_SLEEP = "engines that share GPUs sleep while the trainer learns"


class WeightSync(Strict):
    """How and when the trainer's weights are sent to the engines."""

    method: Literal["auto", "ipc", "broadcast", "checkpoint"] = Field(
        default="auto",
        description="Says how weights are sent. `auto` is `ipc` (shared memory) to colocated engines, `broadcast` "
        "(NCCL, or gloo on CPUs) between pods, and `checkpoint` (files on the storage) where neither can "
        "work.",
    )
    every_steps: int = Field(
        default=1,
        ge=1,
        le=65,
        description="The number of steps between syncs, which may be at most `maxStaleness` + 1.",
    )
    bucket_size: Size = Field(
        default="256Mi",
        description="The size of the buckets in which weights are sent. It grows to the model's largest weight if "
        "that is more.",
    )
    delta: Annotated[bool | None, ReadBy.TRAINER] = Field(
        default=None,
        description="Whether only the weights that have changed are sent to `cluster.rollout`. By default they are if "
        "a trial finds that quicker.",
    )
    timeout_seconds: int = Field(
        default=600, ge=1, le=86400, description="A sync that takes longer than this counts as a stall."
    )


class Rollout(Strict):
    """The inference engines and their sampling parameters."""

    engine: Literal["vllm", "transformers"] = Field(
        default="vllm", description="The inference engine. `transformers` is slower, and is for machines without vLLM."
    )
    max_new_tokens: int = Field(default=512, ge=1, le=2**20, description="The most tokens in a completion.")
    # vLLM raises a lower temperature to 0.01, and would then sample from another distribution than the trainer's.
    temperature: float = Field(default=1.0, ge=0.01, le=10, description="The sampling temperature.")
    top_p: Annotated[float | None, ReadBy.TRAINER, Needs.ROLLOUTS] = Field(
        default=None,
        gt=0,
        le=1,
        description="Samples only from the fewest likeliest tokens whose probabilities add up to this. The trainer "
        "renormalizes its log-probs in the same way. Defaults to 1, which keeps all tokens.",
    )
    top_k: Annotated[int | None, ReadBy.TRAINER, Needs.ROLLOUTS] = Field(
        default=None,
        ge=0,
        le=2**20,
        description="Samples only from this many of the likeliest tokens, to which `topP` then applies. Defaults to "
        "0, which keeps all tokens.",
    )
    stop: Annotated[list[Text] | None, ReadBy.TRAINER, Needs.ROLLOUTS] = Field(
        default=None,
        min_length=1,
        max_length=16,
        description="The stop strings. A completion ends with the token that ends one of them.",
    )
    max_staleness: int = Field(
        default=0,
        ge=0,
        le=64,
        description="The most steps by which the weights that sampled a completion may lag the trainer's. Above 0, "
        "generating overlaps training, which is then off-policy.",
    )
    tensor_parallel: int = Field(
        default=1,
        ge=1,
        le=64,
        description="The number of GPUs of one pod that make up an engine. Without GPUs, it counts processes.",
    )
    quantization: Annotated[Literal["fp8"] | None, ReadBy.TRAINER, Needs.ROLLOUTS] = Field(
        default=None,
        description="With `fp8`, vLLM generates with block-wise FP8 weights, which it quantizes again at each weight "
        "sync. It needs GPUs that have FP8. The trainer's precision stays as it is.",
    )
    engine_args: Annotated[dict[str, JsonValue] | None, ReadBy.TRAINER, Needs.ROLLOUTS] = Field(
        default=None, description="Additional arguments for `vllm.LLM`, such as `gpu_memory_utilization`."
    )
    store_completions: Annotated[bool | None, ReadBy.TRAINER, Needs.ROLLOUTS] = Field(
        default=None,
        description="Unless this is false, `rollouts/` in the run directory gets a row for each completion.",
    )
    max_stored_size: Annotated[Size | None, ReadBy.TRAINER, Needs.ROLLOUTS] = Field(
        default=None,
        description=f"Past this size, the oldest files of `rollouts/` are removed. Defaults to {DEFAULT_STORED_SIZE}.",
    )
    weight_sync: Annotated[WeightSync, UsedBy.TRAIN_WORKERS] = Field(
        default_factory=WeightSync, description="Says how new weights reach the engines."
    )

    rules = (
        # The API server rounds a schema's minimum down when the value is a whole number.
        CelRule("self.temperature >= 0.01", "must be at least 0.01", "temperature"),
        CelRule("self.engine == 'vllm' || self.tensorParallel == 1", "needs engine: vllm", "tensorParallel"),
        CelRule("self.engine == 'vllm' || !has(self.engineArgs)", "needs engine: vllm", "engineArgs"),
        CelRule(
            "self.weightSync.everySteps <= self.maxStaleness + 1",
            "may be at most maxStaleness + 1",
            "weightSync.everySteps",
        ),
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.engine != "vllm" and (self.tensor_parallel > 1 or self.engine_args is not None):
            raise FieldError("tensorParallel" if self.tensor_parallel > 1 else "engineArgs", "needs engine: vllm")
        for names, reason in _RESERVED_ENGINE_ARGS.items():
            for name in set(names) & set(self.engine_args or ()):
                raise FieldError(f"engineArgs.{name}", f"cannot be given here: {reason}")
        interval = self.weight_sync.every_steps
        if interval > self.max_staleness + 1:
            raise FieldError(
                "weightSync.everySteps", f"a sync every {interval} steps needs maxStaleness: {interval - 1} or more"
            )
        return self

    def require_fit(self, cluster: Cluster) -> None:
        """Makes the checks of `ROLLOUT_RULES` offline: the engines and the weight sync must suit the pods."""
        gpus = (cluster.rollout or cluster.trainer).gpus
        method = self.weight_sync.method
        if gpus % self.tensor_parallel:
            raise FieldError(
                "rollout.tensorParallel",
                f"{self.tensor_parallel} does not divide a pod's {gpus} GPUs; it may be {either(divisors(gpus))}",
            )
        if self.max_staleness and gpus and not cluster.rollout:
            raise FieldError("rollout.maxStaleness", f"needs cluster.rollout, since {_COLOCATED_ENGINES_SLEEP}")
        if method == "ipc" and cluster.rollout:
            raise FieldError("rollout.weightSync.method", "ipc cannot reach the pods of cluster.rollout; use auto")
        if method == "broadcast" and not can_broadcast(cluster):
            raise FieldError(
                "rollout.weightSync.method", "broadcast needs GPUs of their own on both sides, or none at all; use auto"
            )


def can_broadcast(cluster: Cluster) -> bool:
    """Whether the trainer and the engines can share a process group. NCCL takes each GPU once, and no CPU."""
    return bool(cluster.trainer.gpus) == bool(cluster.rollout and cluster.rollout.gpus)


_IS_DISAGGREGATED = "has(self.cluster.rollout)"
_TRAINER_GPUS = "self.cluster.trainer.gpus"
_ROLLOUT_GPUS = "self.cluster.rollout.gpus"
_METHOD = "rollout.weightSync.method"

# These are checked on the whole spec.
ROLLOUT_RULES = (
    CelRule(
        f"({_IS_DISAGGREGATED} ? {_ROLLOUT_GPUS} : {_TRAINER_GPUS}) % self.rollout.tensorParallel == 0",
        "must divide the GPUs of a pod",
        "rollout.tensorParallel",
    ),
    CelRule(
        f"self.rollout.maxStaleness == 0 || {_IS_DISAGGREGATED} || {_TRAINER_GPUS} == 0",
        f"needs cluster.rollout, since {_COLOCATED_ENGINES_SLEEP}",
        "rollout.maxStaleness",
    ),
    CelRule(
        f"self.{_METHOD} != 'ipc' || !{_IS_DISAGGREGATED}", "ipc cannot reach the pods of cluster.rollout", _METHOD
    ),
    CelRule(
        f"self.{_METHOD} != 'broadcast' || ({_TRAINER_GPUS} > 0) == ({_IS_DISAGGREGATED} && {_ROLLOUT_GPUS} > 0)",
        "broadcast needs GPUs of their own on both sides, or none at all",
        _METHOD,
    ),
)
