"""Finds the functions that an algorithm's parts name, be they ours or the user's."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.spec.algorithm import Algorithm
from nrl_trainer import user_code

_HOMES = {
    "advantage": "advantages",
    "loss": "losses",
    "kl.estimator": "losses",
    "aggregation": "aggregation",
    "sampling": "sampling",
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
class Part:
    title: str
    function: Callable[..., Any]

    def __call__(self, **offered: Any) -> Any:
        return self.function(**user_code.wanted_by(self.function, offered))

    def wrong(self, wanted: str, result: object) -> UserError:
        return UserError(one_line(f"{self.title} must return {wanted}, but returned {result!r}", 400))


@dataclass(frozen=True)
class Parts:
    advantage: Part
    loss: Part
    kl: Part
    aggregation: Part
    sampling: Part

    @classmethod
    def load(cls, algorithm: Algorithm, project: Path = Path()) -> "Parts":
        names = (algorithm.advantage, algorithm.loss, algorithm.kl.estimator, algorithm.aggregation, algorithm.sampling)
        parts = []
        problems: list[str] = []
        for field, name in zip(_HOMES, names, strict=True):
            try:
                parts.append(_part(algorithm, field, name, project))
            except UserError as error:
                problems += error.problems
        if problems:
            raise UserError(*problems)
        return cls(*parts)

    @property
    def of_the_user(self) -> list[Part]:
        return [part for part in vars(self).values() if not part.function.__module__.startswith(f"{__package__}.")]


def _part(algorithm: Algorithm, field: str, name: str, project: Path) -> Part:
    title = f"spec.algorithm.{field}: {name}"
    ours = f"{__package__}.{_HOMES[field]}:{'keep_all' if name == 'all' else name.replace('-', '_')}"
    function = user_code.load(name if ":" in name else ours, project, title)
    offered = _LOSS.get(algorithm.name, _POLICY_LOSS) if field == "loss" else _OFFERED[field]
    if field == "advantage" and algorithm.has_critic:
        offered = (*offered, "values", "gae_lambda")
    for parameter in user_code.required_by(function):
        if parameter.name not in offered:
            raise UserError(
                f"{title} takes {parameter.name}, which it is not given; {suggestion(parameter.name, offered)}"
            )
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise UserError(f"{title} takes {parameter.name} only by position, and is called with names; remove the /")
    return Part(title, function)
