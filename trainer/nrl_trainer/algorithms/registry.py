"""Finds the functions that `spec.algorithm` names, be they built in or the user's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.spec.algorithm import Algorithm
from nrl_trainer import user_code
from nrl_trainer.algorithms import advantages, aggregation, filters, losses

# For each field of `spec.algorithm` that names a function, the built-in ones by their names in a manifest.
BUILT_IN: Mapping[str, Mapping[str, Callable[..., Any]]] = {
    "advantage": {
        "group-centered": advantages.group_centered,
        "group-normalized": advantages.group_normalized,
        "leave-one-out": advantages.leave_one_out,
        "batch-normalized": advantages.batch_normalized,
        "gae": advantages.gae,
    },
    "loss": {
        "clipped": losses.clipped,
        "sequence-clipped": losses.sequence_clipped,
        "cispo": losses.cispo,
        "reinforce": losses.reinforce,
        "likelihood": losses.likelihood,
        "sigmoid": losses.sigmoid,
    },
    "kl.estimator": {"k1": losses.k1, "k2": losses.k2, "k3": losses.k3},
    "aggregation": {
        "token-mean": aggregation.token_mean,
        "sequence-mean": aggregation.sequence_mean,
        "sequence-sum": aggregation.sequence_sum,
        "constant": aggregation.constant,
    },
    "sampling": {"all": filters.keep_all, "dynamic": filters.dynamic},
}
_POLICY_LOSS = ("logprobs", "old_logprobs", "advantages", "lengths", "clip_low", "clip_high")
_LOSS = {"sft": ("logprobs", "lengths"), "dpo": ("chosen", "rejected", "beta", "label_smoothing")}
_OFFERED = {
    "advantage": ("rewards", "token_rewards", "discount"),
    "kl.estimator": ("logprobs", "reference_logprobs"),
    "aggregation": ("lengths", "max_length"),
    "sampling": ("rewards", "completions"),
}


@dataclass(frozen=True)
class AlgorithmFn:
    title: str
    function: Callable[..., Any]

    def __call__(self, **offered: Any) -> Any:
        return self.function(**user_code.accepted_arguments(self.function, offered))

    def wrong(self, wanted: str, result: object) -> UserError:
        return UserError(one_line(f"{self.title} must return {wanted}, but returned {result!r}", 400))


@dataclass(frozen=True)
class AlgorithmFns:
    advantage: AlgorithmFn
    loss: AlgorithmFn
    kl: AlgorithmFn
    aggregation: AlgorithmFn
    sampling: AlgorithmFn

    @classmethod
    def load(cls, algorithm: Algorithm, project: Path = Path()) -> "AlgorithmFns":
        names = (algorithm.advantage, algorithm.loss, algorithm.kl.estimator, algorithm.aggregation, algorithm.sampling)
        parts = []
        problems: list[str] = []
        for field, name in zip(BUILT_IN, names, strict=True):
            try:
                parts.append(_part(algorithm, field, name, project))
            except UserError as error:
                problems += error.problems
        if problems:
            raise UserError(*problems)
        return cls(*parts)

    @property
    def user_defined(self) -> list[AlgorithmFn]:
        return [part for part in vars(self).values() if not part.function.__module__.startswith(f"{__package__}.")]


def _part(algorithm: Algorithm, field: str, name: str, project: Path) -> AlgorithmFn:
    title = f"spec.algorithm.{field}: {name}"
    function = user_code.load(name, project, title) if ":" in name else BUILT_IN[field][name]
    offered = _LOSS.get(algorithm.name, _POLICY_LOSS) if field == "loss" else _OFFERED[field]
    if field == "advantage" and algorithm.has_critic:
        offered = (*offered, "values", "gae_lambda")
    for parameter in user_code.required_parameters(function):
        if parameter.name not in offered:
            raise UserError(
                f"{title} takes {parameter.name}, which it is not given; {suggestion(parameter.name, offered)}"
            )
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise UserError(f"{title} takes {parameter.name} only by position, and is called with names; remove the /")
    return AlgorithmFn(title, function)
