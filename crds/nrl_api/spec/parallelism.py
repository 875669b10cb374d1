"""`spec.training.parallelism`: how the trainer's ranks split the work."""

from typing import Self

from pydantic import Field, model_validator

from nrl_api.errors import divisors, either
from nrl_api.schema.base import CelRule, FieldError, Strict
from nrl_api.spec.pods import Workers

_FIELD = "training.parallelism"
_NEEDS_PIPELINE = "needs pipeline above 1, with backend: megatron"
CONTEXT_NEEDS = "with megatron it needs Transformer Engine, and so GPUs and bfloat16; use 1, or fsdp"


class Parallelism(Strict):
    """The size of each kind of model parallelism. The ranks that are left over are data-parallel."""

    tensor: int = Field(
        default=1,
        ge=1,
        le=1024,
        description="The tensor-parallel size: this many ranks of one pod split each layer, with sequence parallelism.",
    )
    pipeline: int = Field(
        default=1,
        ge=1,
        le=1024,
        description="The pipeline-parallel size: this many ranks split the stack of layers, as evenly as they can.",
    )
    virtual_stages: int = Field(
        default=1,
        ge=1,
        le=1024,
        description="The stages that each pipeline rank holds. Above 1, they run in Megatron's interleaved schedule, "
        "in which ranks wait less and send more. It needs `pipeline` above 1.",
    )
    context: int = Field(
        default=1,
        ge=1,
        le=1024,
        description="This many ranks split each sample. It is Ulysses sequence parallelism with `fsdp`, and context "
        "parallelism with `megatron`, where it needs Transformer Engine and bfloat16.",
    )
    expert: int = Field(
        default=1,
        ge=1,
        le=1024,
        description="The expert-parallel size: this many ranks of a stage split the experts. Above 1, `tensor` does "
        "not split an expert.",
    )

    rules = (CelRule("self.pipeline > 1 || self.virtualStages == 1", _NEEDS_PIPELINE, "virtualStages"),)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.virtual_stages > 1 and self.pipeline == 1:
            raise FieldError("virtualStages", _NEEDS_PIPELINE)
        return self

    @property
    def stages(self) -> int:
        """The stages of the whole pipeline."""
        return self.pipeline * self.virtual_stages

    @property
    def ranks_per_sample(self) -> int:
        return self.tensor * self.pipeline * self.context

    def require_fit(self, trainer: Workers) -> None:
        """Raises `FieldError`, with the sizes that would work, unless these divide the trainer's ranks."""
        misfit = self._misfit(trainer)
        if not misfit:
            return
        kind, problem = misfit
        if sizes := self._fitting_sizes(kind, trainer):
            raise FieldError(_FIELD, f"{problem}; {kind} may be {either(sizes)}")
        sizes_alone = Parallelism()._fitting_sizes(kind, trainer)
        raise FieldError(_FIELD, f"{problem}; with the other sizes at 1, {kind} may be {either(sizes_alone)}")

    def _fitting_sizes(self, kind: str, trainer: Workers) -> list[int]:
        return [size for size in divisors(trainer.ranks) if not self.model_copy(update={kind: size})._misfit(trainer)]

    def _misfit(self, trainer: Workers) -> tuple[str, str] | None:
        """Returns the first kind whose size does not divide the ranks that those before it leave, and the message."""
        ranks = f"the {trainer.ranks} trainer {'GPUs' if trainer.gpus else 'pods'}"
        ranks_per_stage = trainer.ranks // self.pipeline
        if trainer.ranks % self.ranks_per_sample:
            if trainer.ranks % self.pipeline:
                kind = "pipeline"
            elif ranks_per_stage % self.tensor:
                kind = "tensor"
            else:
                kind = "context"
            context = f" × context ({self.context})" if self.context > 1 else ""
            return kind, f"tensor ({self.tensor}) × pipeline ({self.pipeline}){context} does not divide {ranks}"
        if trainer.gpus % self.tensor:
            spans = "so a layer would span nodes"
            return "tensor", f"tensor ({self.tensor}) does not divide a pod's {trainer.gpus} GPUs, {spans}"
        if ranks_per_stage % self.expert:
            return "expert", f"expert ({self.expert}) × pipeline ({self.pipeline}) does not divide {ranks}"
        return None


def _product(*kinds: str) -> str:
    return f"({' * '.join(f'self.{_FIELD}.{kind}' for kind in kinds)})"


_GPUS = "self.cluster.trainer.gpus"
_RANKS = f"self.cluster.trainer.replicas * ({_GPUS} > 0 ? {_GPUS} : 1)"
_PER_SAMPLE = _product("tensor", "pipeline", "context")

# These are checked on the whole spec.
PARALLELISM_RULES = (
    CelRule(
        f"self.training.backend != 'megatron' || self.{_FIELD}.context == 1"
        f" || ({_GPUS} > 0 && self.model.dtype != 'float32')",
        CONTEXT_NEEDS,
        f"{_FIELD}.context",
    ),
    CelRule(f"{_RANKS} % {_PER_SAMPLE} == 0", "tensor × pipeline × context must divide the trainer's GPUs", _FIELD),
    CelRule(f"{_GPUS} % {_product('tensor')} == 0", "tensor must divide the GPUs of a trainer pod", _FIELD),
    CelRule(
        f"{_RANKS} % {_product('expert', 'pipeline')} == 0", "expert × pipeline must divide the trainer's GPUs", _FIELD
    ),
    CelRule(
        "has(self.entrypoint) || !has(self.algorithm.groupSize)"
        f" || self.training.batchSize * self.algorithm.groupSize * {_PER_SAMPLE} >= {_RANKS}",
        "batchSize × groupSize must be at least the number of data-parallel ranks",
        "training.batchSize",
    ),
)
