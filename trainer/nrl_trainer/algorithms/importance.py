"""Importance sampling: the weights that correct for the gap between the engine's policy and the trainer's."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from nrl_api.spec.algorithm import DEFAULT_CAP, DPPO_THRESHOLD, ICEPOP_CAP, ICEPOP_FLOOR
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.devices import Precision


@dataclass(frozen=True)
class ImportanceSampling:
    """A way to weigh tokens by their importance ratios.

    A token's ratio is its probability under the trainer, before the step's first update, over that under the engine.
    """

    kind: Literal["truncated", "icepop", "dppo"]
    cap: float
    floor: float = ICEPOP_FLOOR
    threshold: float = DPPO_THRESHOLD

    @classmethod
    def of(cls, spec: TrainingSpec, precision: Precision) -> "ImportanceSampling | None":
        """Returns what the spec asks for, or else truncation if the engine is known to differ from the trainer."""
        algorithm = spec.algorithm
        kind = algorithm.importance_sampling
        if kind is None and (algorithm.importance_cap or _engine_differs(spec, precision)):
            kind = "truncated"
        if kind is None or kind == "none":
            return None
        return cls(
            kind,
            cap=algorithm.importance_cap or (ICEPOP_CAP if kind == "icepop" else DEFAULT_CAP),
            floor=algorithm.importance_floor or ICEPOP_FLOOR,
            threshold=algorithm.dppo_threshold or DPPO_THRESHOLD,
        )

    def token_weights(
        self, logprobs: Tensor, old_logprobs: Tensor, rollout_logprobs: Tensor, advantages: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the weights, which have no gradient, and a boolean mask for each metric. All are [loss token]."""
        log_importance_ratios = old_logprobs - rollout_logprobs
        ratios = log_importance_ratios.exp()
        weights = ratios.clamp(max=self.cap)
        metrics = {"cappedShare": ratios >= self.cap}
        if self.kind == "truncated":
            return weights, metrics
        if self.kind == "icepop":
            masked = (ratios < self.floor) | (ratios > self.cap)
        else:  # DPPO masks a token that has already moved too far in the direction of its advantage.
            probability_shift = logprobs.detach().exp() - rollout_logprobs.exp()
            masked = probability_shift * torch.sign(advantages) > self.threshold
        return weights.masked_fill(masked, 0), metrics | {"maskedShare": masked}


def _engine_differs(spec: TrainingSpec, precision: Precision) -> bool:
    """Whether samples come from older weights, or from vLLM's kernels in low precision, which round otherwise."""
    if spec.rollout.max_staleness or spec.mode == "learn":
        return True
    has_quantized_cache = (spec.rollout.engine_args or {}).get("kv_cache_dtype", "auto") != "auto"
    return spec.rollout.engine == "vllm" and (precision != "float32" or has_quantized_cache)
