"""Finds the functions that `spec.algorithm` names, be they built in or the user's."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.spec.algorithm import Algorithm
from nrl_trainer import user_code
from nrl_trainer.algorithms import advantages, aggregation, filters, losses

_FunctionsByName = dict[str, Callable[..., Any]]
_ADVANTAGES: _FunctionsByName = {
    "group-centered": advantages.group_centered,
    "group-normalized": advantages.group_normalized,
    "leave-one-out": advantages.leave_one_out,
    "leave-one-out-normalized": advantages.leave_one_out_normalized,
    "batch-normalized": advantages.batch_normalized,
    "gae": advantages.gae,
    "none": advantages.none,
}
_LOSSES: _FunctionsByName = {
    "clipped": losses.clipped,
    "sequence-clipped": losses.sequence_clipped,
    "cispo": losses.cispo,
    "reinforce": losses.reinforce,
    "likelihood": losses.likelihood,
    "sigmoid": losses.sigmoid,
}
_KL_ESTIMATORS: _FunctionsByName = {"k1": losses.k1, "k2": losses.k2, "k3": losses.k3}
_AGGREGATIONS: _FunctionsByName = {
    "token-mean": aggregation.token_mean,
    "sequence-mean": aggregation.sequence_mean,
    "sequence-sum": aggregation.sequence_sum,
    "constant": aggregation.constant,
}
_FILTERS: _FunctionsByName = {"all": filters.keep_all, "dynamic": filters.dynamic}
# For each field of `spec.algorithm` that names a function, the built-in ones by their names in a manifest.
BUILT_IN = {
    "advantage": _ADVANTAGES,
    "loss": _LOSSES,
    "kl.estimator": _KL_ESTIMATORS,
    "aggregation": _AGGREGATIONS,
    "sampling": _FILTERS,
}

# The arguments that a function may name. The docs promise them to users.
_POLICY_LOSS_ARGUMENTS = ("logprobs", "old_logprobs", "advantages", "lengths", "clip_low", "clip_high", "clip_dual")
_SFT_LOSS_ARGUMENTS = ("logprobs", "lengths")
_PAIR_LOSS_ARGUMENTS = ("chosen", "rejected", "beta", "label_smoothing")
_CRITIC_ARGUMENTS = ("values", "gae_lambda")
_ARGUMENTS = {
    "advantage": ("rewards", "token_rewards", "discount"),
    "kl.estimator": ("logprobs", "reference_logprobs"),
    "aggregation": ("lengths", "max_length"),
    "sampling": ("rewards", "completions"),
}


@dataclass(frozen=True)
class AlgorithmFn:
    """One of an algorithm's functions. A call passes on only the arguments that the function names."""

    title: str  # How an error names it.
    function: Callable[..., Any]

    def __call__(self, **arguments: Any) -> Any:
        return self.function(**user_code.accepted_arguments(self.function, arguments))

    @property
    def is_built_in(self) -> bool:
        return self.function.__module__.startswith(f"{__package__}.")

    def takes(self, argument: str) -> bool:
        """Whether a call passes on that argument, so that it is worth computing."""
        return bool(user_code.accepted_arguments(self.function, {argument: None}))

    def result_error(self, expected: str, result: object) -> UserError:
        """The error to raise when the function has returned `result` and not what is `expected`."""
        return UserError(one_line(f"{self.title} must return {expected}, but returned {result!r}", 400))


@dataclass(frozen=True)
class AlgorithmFns:
    """The functions that make up an algorithm."""

    advantage: AlgorithmFn
    loss: AlgorithmFn
    kl: AlgorithmFn
    aggregation: AlgorithmFn
    sampling: AlgorithmFn

    @classmethod
    def load(cls, algorithm: Algorithm, project: Path = Path()) -> "AlgorithmFns":
        """Imports the user's functions from `project`. Raises one `UserError` with the problems of all of them."""
        names = {  # In the order of this class's fields.
            "advantage": algorithm.advantage,
            "loss": algorithm.loss,
            "kl.estimator": algorithm.kl.estimator,
            "aggregation": algorithm.aggregation,
            "sampling": algorithm.sampling,
        }
        fns = []
        problems: list[str] = []
        for field, name in names.items():
            try:
                fns.append(_load_function(algorithm, field, name, project))
            except UserError as error:
                problems += error.problems
        if problems:
            raise UserError(*problems)
        return cls(*fns)

    @property
    def user_defined(self) -> list[AlgorithmFn]:
        """The functions that are not built in."""
        return [fn for fn in vars(self).values() if not fn.is_built_in]


def _load_function(algorithm: Algorithm, field: str, name: str, project: Path) -> AlgorithmFn:
    """Finds a function, and checks that it can be called with the arguments that `field` offers."""
    title = f"spec.algorithm.{field}: {name}"
    function = user_code.load(name, project, title) if ":" in name else BUILT_IN[field][name]
    offered = _offered_arguments(algorithm, field)
    for parameter in user_code.required_parameters(function):
        if parameter.name not in offered:
            raise UserError(
                f"{title} takes {parameter.name}, which it is not given; {suggestion(parameter.name, offered)}"
            )
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise UserError(f"{title} takes {parameter.name} only by position, and is called with names; remove the /")
    return AlgorithmFn(title, function)


def _offered_arguments(algorithm: Algorithm, field: str) -> tuple[str, ...]:
    if field == "loss" and algorithm.learns_from_pairs:
        return _PAIR_LOSS_ARGUMENTS
    if field == "loss":
        return _POLICY_LOSS_ARGUMENTS if algorithm.is_online else _SFT_LOSS_ARGUMENTS
    if field == "advantage" and algorithm.has_critic:
        return _ARGUMENTS[field] + _CRITIC_ARGUMENTS
    return _ARGUMENTS[field]
