"""How the trainer's ranks split the work."""

from pydantic import Field

from nrl_api.base import FieldError, Rule, Strict
from nrl_api.errors import divisors, either
from nrl_api.pods import Workers

_FIELD = "training.parallelism"


class Parallelism(Strict):
    tensor: int = Field(
        default=1, ge=1, le=1024, description="Ranks of one pod that split each layer, with sequence parallelism."
    )
    pipeline: int = Field(default=1, ge=1, le=1024, description="Stages that split the stack of layers.")
    context: int = Field(
        default=1,
        ge=1,
        le=1024,
        description="Ranks that split each sample: Ulysses sequence parallelism with `fsdp`, and context parallelism "
        "with `megatron`, where it needs Transformer Engine and bfloat16.",
    )
    expert: int = Field(
        default=1,
        ge=1,
        le=1024,
        description="Ranks of a stage that share out the experts. Above 1, `tensor` leaves each expert whole.",
    )

    @property
    def ranks_per_sample(self) -> int:
        return self.tensor * self.pipeline * self.context

    def require_fit(self, trainer: Workers) -> None:
        """Blames the first size that does not divide what those before it leave."""
        ranks = f"the {trainer.ranks} trainer {'GPUs' if trainer.gpus else 'pods'}"
        stage = trainer.ranks // self.pipeline
        if trainer.ranks % self.ranks_per_sample:
            kind, fits = "context", divisors(stage // self.tensor)
            if trainer.ranks % self.pipeline:
                kind, fits = "pipeline", divisors(trainer.ranks)
            elif stage % self.tensor:
                kind, fits = "tensor", divisors(stage, trainer.gpus)
            context = f" × context ({self.context})" if self.context > 1 else ""
            product = f"tensor ({self.tensor}) × pipeline ({self.pipeline}){context}"
            raise FieldError(_FIELD, f"{product} does not divide {ranks}; {kind} may be {either(fits)}")
        if trainer.gpus % self.tensor:
            raise FieldError(
                _FIELD,
                f"tensor ({self.tensor}) does not divide a pod's {trainer.gpus} GPUs, so a layer would span nodes; "
                f"tensor may be {either(divisors(stage // self.context, trainer.gpus))}",
            )
        if stage % self.expert:
            product = f"expert ({self.expert}) × pipeline ({self.pipeline})"
            raise FieldError(_FIELD, f"{product} does not divide {ranks}; expert may be {either(divisors(stage))}")


def _product(*kinds: str) -> str:
    return f"({' * '.join(f'self.{_FIELD}.{kind}' for kind in kinds)})"


_GPUS = "self.cluster.trainer.gpus"
_RANKS = f"self.cluster.trainer.replicas * ({_GPUS} > 0 ? {_GPUS} : 1)"
_PER_SAMPLE = _product("tensor", "pipeline", "context")

# On the spec.
PARALLELISM_RULES = (
    Rule(f"{_RANKS} % {_PER_SAMPLE} == 0", "tensor × pipeline × context must divide the trainer's GPUs", _FIELD),
    Rule(f"{_GPUS} % {_product('tensor')} == 0", "tensor must divide the GPUs of a trainer pod", _FIELD),
    Rule(
        f"{_RANKS} % {_product('expert', 'pipeline')} == 0", "expert × pipeline must divide the trainer's GPUs", _FIELD
    ),
    Rule(
        "!has(self.algorithm.groupSize)"
        f" || self.training.batchSize * self.algorithm.groupSize * {_PER_SAMPLE} >= {_RANKS}",
        "batchSize × groupSize must be at least the number of data-parallel ranks",
        "training.batchSize",
    ),
)
