"""Finds reward functions, and calls them as TRL does."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.rewards import Reward
from nrl_trainer import user_code
from nrl_trainer.data.sources import Table

_BUILT_IN = {"math": "nrl_trainer.rewards.maths:reward"}
_ALWAYS_OFFERED = ("prompts", "completions", "completion_ids")


@dataclass(frozen=True)
class RewardFunction:
    name: str
    weight: float
    function: Callable[..., Any]

    @classmethod
    def load(cls, reward: Reward, project: Path) -> "RewardFunction":
        field = f"spec.rewards: {reward.name}"
        function = user_code.load(_BUILT_IN.get(reward.name, reward.name), project, field)
        if inspect.iscoroutinefunction(function):
            raise UserError(f"{field}: must be a plain function, not an async one")
        return cls(reward.name, reward.weight, function)

    def source(self) -> bytes:
        """The file that defines it."""
        path = getattr(inspect.getmodule(self.function), "__file__", None)
        return Path(path).read_bytes() if path and Path(path).is_file() else b""

    def require_fit(self, table: Table, answer_column: str | None) -> None:
        """Whether the data has all that it takes."""
        if self.name == "math":
            _require_answers(table, answer_column)
            return
        columns = [*(name for name in table.columns if name != "prompt"), *(["answer"] if answer_column else [])]
        offered, problems = [*columns, *_ALWAYS_OFFERED], []
        for name, parameter in inspect.signature(self.function).parameters.items():
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if variadic or parameter.default is not parameter.empty:
                continue
            if name not in offered:
                way_out = (
                    "name its column in spec.data.train.columns.answer"
                    if name == "answer"
                    else suggestion(name, offered)
                )
                problems.append(f"{name}, which the data does not have; {way_out}")
            elif parameter.kind is parameter.POSITIONAL_ONLY:
                problems.append(f"{name} only by position, and is called with names; remove the /")
        if problems:
            raise UserError(*(one_line(f"spec.rewards: {self.name} takes {problem}") for problem in problems))

    def __call__(self, arguments: dict[str, list[Any]]) -> list[float | None]:
        """None is TRL's way to say that this reward does not apply to a reply."""
        expected = len(arguments["completions"])
        parameters = inspect.signature(self.function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: values for name, values in arguments.items() if name in parameters}
        try:
            result = self.function(**arguments)
        except SystemExit as error:  # Code that the model wrote and the reward ran may ask for this.
            raise RuntimeError(f"it raised {error!r}") from error
        try:
            values = [None if value is None else float(value) for value in result]
        except (TypeError, ValueError):
            values = []
        if isinstance(result, str | dict) or len(values) != expected:
            raise UserError(
                one_line(
                    f"the reward {self.name} must return a list of {expected} numbers, but returned {result!r}", 400
                )
            )
        if bad := [value for value in values if value is not None and not math.isfinite(value)]:
            raise ValueError(f"it returned {bad[0]}")
        return values


def _require_answers(table: Table, column: str | None) -> None:
    if not column:
        raise UserError(
            one_line(
                "spec.data.train.columns.answer: the reward math needs a column of answers; "
                f"choose from {', '.join(table.columns)}"
            )
        )
    for index, row in enumerate(table.rows):
        if row.get(column) in (None, ""):
            raise UserError(f"{table.locate(index)}: the reward math needs an answer, and this row has none")
