"""How replies are sampled, and how new weights reach the engines."""

from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from nrl_api.errors import divisors, either
from nrl_api.schema.base import CelRule, FieldError, Strict
from nrl_api.schema.string_types import Size, Text
from nrl_api.spec.pods import Cluster

# Arguments of vLLM that are not the user's to set, and why.
_RESERVED = {
    ("model", "tokenizer", "hf_config_path", "hf_overrides"): "the engine must run the trainer's model; set spec.model",
    ("revision",): "set spec.model.revision",
    ("dtype",): "set spec.model.dtype",
    ("max_model_len",): "it follows from the limits in spec.data and spec.rollout.maxNewTokens",
    ("tensor_parallel_size",): "set spec.rollout.tensorParallel",
    ("pipeline_parallel_size", "data_parallel_size", "distributed_executor_backend"): "nrl places the engines",
    ("logprobs_mode", "generation_config", "override_generation_config", "speculative_config"): (
        "the engine must sample from the distribution that the trainer learns"
    ),
    (
        "quantization",
        "quantization_config",
        "moe_backend",
    ): "weights are updated in place, so they must keep their form",
    ("weight_transfer_config", "worker_extension_cls", "enable_sleep_mode"): "nrl sets it for the weight sync",
}
_TURNS = "engines that share GPUs sleep while the trainer learns"


class WeightSync(Strict):
    method: Literal["auto", "ipc", "broadcast", "checkpoint"] = Field(
        default="auto",
        description="`auto` is `ipc` (shared memory) on shared devices, `broadcast` (NCCL, or gloo on CPUs) between "
        "pods, and `checkpoint` (files on the storage) where neither can work.",
    )
    every_steps: int = Field(default=1, ge=1, le=65, description="Steps between syncs: at most `maxStaleness` + 1.")
    bucket_size: Size = Field(
        default="256Mi", description="Weights sent at a time. It grows to the model's largest weight if that is more."
    )
    timeout_seconds: int = Field(default=600, ge=1, le=86400, description="A longer sync counts as a stall.")


class Rollout(Strict):
    engine: Literal["vllm", "transformers"] = Field(
        default="vllm", description="What generates. `transformers` is slower, for machines without vLLM."
    )
    max_new_tokens: int = Field(default=512, ge=1, le=2**20, description="The longest reply.")
    # vLLM raises a lower temperature to 0.01, and would then sample from another distribution than the trainer's.
    temperature: float = Field(default=1.0, ge=0.01, le=10, description="The sampling temperature.")
    stop: list[Text] | None = Field(
        default=None,
        min_length=1,
        max_length=16,
        description="A reply ends with the token that ends one of these.",
    )
    max_staleness: int = Field(
        default=0,
        ge=0,
        le=64,
        description="Steps by which a reply's weights may lag the trainer's. Above 0, generating overlaps learning.",
    )
    tensor_parallel: int = Field(
        default=1, ge=1, le=64, description="GPUs of one pod that make up an engine. Without GPUs, its processes."
    )
    engine_args: dict[str, JsonValue] | None = Field(
        default=None, description="More arguments for `vllm.LLM`, such as `gpu_memory_utilization`."
    )
    weight_sync: WeightSync = Field(default_factory=WeightSync, description="How new weights reach the engines.")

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
        for names, reason in _RESERVED.items():
            for name in set(names) & set(self.engine_args or ()):
                raise FieldError(f"engineArgs.{name}", f"cannot be given here: {reason}")
        if (every := self.weight_sync.every_steps) > self.max_staleness + 1:
            raise FieldError(
                "weightSync.everySteps", f"a sync every {every} steps needs maxStaleness: {every - 1} or more"
            )
        return self

    def require_fit(self, cluster: Cluster) -> None:
        gpus = (cluster.rollout or cluster.trainer).gpus
        method = self.weight_sync.method
        if gpus % self.tensor_parallel:
            raise FieldError(
                "rollout.tensorParallel",
                f"{self.tensor_parallel} does not divide a pod's {gpus} GPUs; it may be {either(divisors(gpus))}",
            )
        if self.max_staleness and gpus and not cluster.rollout:
            raise FieldError("rollout.maxStaleness", f"needs cluster.rollout, since {_TURNS}")
        if method == "ipc" and cluster.rollout:
            raise FieldError("rollout.weightSync.method", "ipc cannot reach the pods of cluster.rollout; use auto")
        if method == "broadcast" and not can_broadcast(cluster):
            raise FieldError(
                "rollout.weightSync.method", "broadcast needs GPUs of their own on both sides, or none at all; use auto"
            )


def can_broadcast(cluster: Cluster) -> bool:
    """NCCL takes each GPU once, and no CPU."""
    return bool(cluster.trainer.gpus) == bool(cluster.rollout and cluster.rollout.gpus)


_APART = "has(self.cluster.rollout)"
_TRAINER = "self.cluster.trainer.gpus"
_ROLLOUT = "self.cluster.rollout.gpus"
_METHOD = "rollout.weightSync.method"

# On the spec.
ROLLOUT_RULES = (
    CelRule(
        f"({_APART} ? {_ROLLOUT} : {_TRAINER}) % self.rollout.tensorParallel == 0",
        "must divide the GPUs of a pod",
        "rollout.tensorParallel",
    ),
    CelRule(
        f"self.rollout.maxStaleness == 0 || {_APART} || {_TRAINER} == 0",
        f"needs cluster.rollout, since {_TURNS}",
        "rollout.maxStaleness",
    ),
    CelRule(f"self.{_METHOD} != 'ipc' || !{_APART}", "ipc cannot reach the pods of cluster.rollout", _METHOD),
    CelRule(
        f"self.{_METHOD} != 'broadcast' || ({_TRAINER} > 0) == ({_APART} && {_ROLLOUT} > 0)",
        "broadcast needs GPUs of their own on both sides, or none at all",
        _METHOD,
    ),
)
