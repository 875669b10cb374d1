"""Finds reward functions, and calls them as TRL does."""

import importlib
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.spec import Reward

_BUILT_IN = {"math": "nrl_trainer.rewards.maths:reward"}


def _import_from_working_folder(name: str) -> ModuleType:
    """The folder comes first for this import and last afterwards, so that no file in it hides a library from us."""
    folder = str(Path.cwd())
    sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    finally:
        sys.path[:] = [*(entry for entry in sys.path if entry != folder), folder]


@dataclass(frozen=True)
class RewardFunction:
    name: str
    weight: float
    function: Callable[..., Any]

    @classmethod
    def load(cls, reward: Reward) -> "RewardFunction":
        module_name, _, attribute = _BUILT_IN.get(reward.name, reward.name).partition(":")
        field = f"spec.rewards: {reward.name}"
        try:
            module = _import_from_working_folder(module_name)
        except Exception as error:  # The user's module can raise anything.
            raise UserError(
                one_line(f"{field}: cannot import {module_name}: {type(error).__name__}: {error}")
            ) from error
        function = getattr(module, attribute, None)
        if not callable(function):
            known = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
            hint = f"; {suggestion(attribute, known)}" if known else ""
            raise UserError(
                one_line(f"{field}: {getattr(module, '__file__', None) or module} has no function {attribute}{hint}")
            )
        if inspect.iscoroutinefunction(function):
            raise UserError(f"{field}: must be a plain function, not an async one")
        return cls(reward.name, reward.weight, function)

    def source(self) -> bytes:
        """The file that defines it."""
        path = getattr(inspect.getmodule(self.function), "__file__", None)
        return Path(path).read_bytes() if path and Path(path).is_file() else b""

    def require_arguments(self, offered: list[str]) -> None:
        for name, parameter in inspect.signature(self.function).parameters.items():
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if not variadic and parameter.default is parameter.empty and name not in offered:
                raise UserError(
                    one_line(
                        f"spec.rewards: {self.name} takes {name}, which the data does not have; "
                        f"it can take {', '.join(offered)}"
                    )
                )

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
