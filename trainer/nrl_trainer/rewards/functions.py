"""The user's reward functions."""

import asyncio
import copy
import inspect
import random
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import groupby
from typing import Any

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.spec.rewards import Reward
from nrl_trainer import debugging, user_code
from nrl_trainer.rewards.auxiliary_client import AuxiliaryModelClient
from nrl_trainer.rewards.call_log import CallLog
from nrl_trainer.rewards.protocol import (
    AuxiliaryTransports,
    RewardFailure,
    RewardInput,
    RewardOutcome,
    Score,
    missing_answers_hint,
)
from nrl_trainer.rewards.results import SCORE, numeric_metrics
from nrl_trainer.rewards.signatures import signature_of
from nrl_trainer.rewards.time_limit import overdue, time_limit

_MODELS = "auxiliary_models"
_AT_ONCE = 128  # Calls of an async function.


class FunctionReward:
    def __init__(self, reward: Reward, function: Callable[..., Any], field: str) -> None:
        self.function = function
        self._reward = reward
        self._args = reward.args or {}
        self._signature = signature_of(function)
        self._named = list(inspect.signature(function).parameters)
        self.asks_models = _MODELS in self._named
        for name in sorted(self._args.keys() - user_code.accepted_arguments(function, self._args).keys()):
            raise UserError(one_line(f"{field}: does not take the argument {name}; {suggestion(name, self._named)}"))
        for name in sorted(self._args.keys() & {*self._signature.names, *self._signature.for_the_call, _MODELS}):
            raise UserError(f"{field}: nrl gives it {name}; remove that from args")

    def takes(self, name: str) -> bool:
        """Whether it has a parameter of that name."""
        return name in self._named

    def problems(self, columns: Sequence[str], field: str) -> list[str]:
        ours = [name for name in self._signature.names if name != self._signature.answer or "answer" in columns]
        ours += self._signature.for_the_call
        offered = [*(name for name in columns if name != "prompt"), *ours, *self._args, _MODELS]
        found = []
        for parameter in user_code.required_parameters(self.function):
            if (name := parameter.name) not in offered:
                way_out = (
                    missing_answers_hint(columns, field)
                    if name == self._signature.answer
                    else suggestion(name, offered)
                )
                found.append(f"takes {name}, which the data does not have; {way_out}")
            elif parameter.kind is parameter.POSITIONAL_ONLY:
                found.append(f"takes {name} only by position, and is called with names; remove the /")
        return found

    def __call__(self, entries: Sequence[RewardInput], models: AuxiliaryTransports) -> list[RewardOutcome]:
        """A call for many replies that fails is made for each group and then for each reply, to find those at fault."""
        found: dict[int, RewardOutcome] = {}
        parts = [list(entries)] if self._signature.batched else [[each] for each in entries]
        while parts:
            tried = zip(parts, self._try_all(parts, models), strict=True)
            parts = []
            for part, result in tried:
                if not isinstance(result, RewardFailure):
                    found.update(zip(map(id, part), result, strict=True))
                elif len(part) == 1:
                    found[id(part[0])] = result
                else:
                    groups = [list(group) for _, group in groupby(part, lambda each: each.group)]
                    parts += groups if len(groups) > 1 else [[each] for each in part]
        return [found[id(each)] for each in entries]

    def _try_all(
        self, parts: list[list[RewardInput]], models: AuxiliaryTransports
    ) -> list[list[RewardOutcome] | RewardFailure]:
        if inspect.iscoroutinefunction(self.function):
            return _run(self._try_together(parts, models))  # type: ignore[no-any-return]
        return [self._try(part, models) for part in parts]

    def _try(self, part: list[RewardInput], models: AuxiliaryTransports) -> list[RewardOutcome] | RewardFailure:
        seconds = self._reward.timeout_seconds
        failures = list[RewardFailure]()
        arguments = self._begin(part, models, call_log := CallLog())
        with _noting(failures):
            with time_limit(debugging.debug_timeout(seconds)) if seconds else nullcontext():
                result = self.function(**arguments)
                result = _run(result) if inspect.isawaitable(result) else result  # Of a plain decorator's wrapper.
            return self._read(result, len(part), call_log)
        return failures[0]

    async def _try_together(
        self, parts: list[list[RewardInput]], models: AuxiliaryTransports
    ) -> list[list[RewardOutcome] | RewardFailure]:
        room = asyncio.Semaphore(_AT_ONCE)
        seconds = self._reward.timeout_seconds

        async def one(part: list[RewardInput]) -> list[RewardOutcome] | RewardFailure:
            failures: list[RewardFailure] = []
            async with room:
                arguments = self._begin(part, models, call_log := CallLog())
                with _noting(failures):
                    async with asyncio.timeout(seconds and debugging.debug_timeout(seconds)) as limit:
                        result = await self.function(**arguments)
                    if not limit.expired():  # Or it has swallowed the cancellation.
                        return self._read(result, len(part), call_log)
            return RewardFailure.of(overdue(seconds)) if seconds and limit.expired() else failures[0]

        return await asyncio.gather(*map(one, parts))

    def _begin(self, part: list[RewardInput], models: AuxiliaryTransports, call_log: CallLog) -> dict[str, Any]:
        """A function that draws random numbers gets the same ones in any process, and after a resume."""
        import numpy
        import torch

        seed = part[0].seed % 2**32
        random.seed(seed)
        numpy.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        arguments = self._signature.arguments(part, self._named) | copy.deepcopy(self._args)
        values = (part[0].trainer_state, call_log.log_metric, call_log.log_extra)
        arguments |= zip(self._signature.for_the_call, values, strict=False)
        asked = (
            {_MODELS: {name: AuxiliaryModelClient(each, seed) for name, each in models.items()}}
            if self.asks_models
            else {}
        )
        return user_code.accepted_arguments(self.function, arguments) | asked

    def _read(self, result: Any, count: int, call_log: CallLog) -> list[RewardOutcome]:
        batched = self._signature.batched
        try:
            read = [_numbers(each) for each in (result if batched else [result])]
        except (TypeError, ValueError, KeyError):
            read = []
        if len(read) != count or (batched and isinstance(result, str | dict)):
            wanted = f"a list of {count} numbers" if batched else "a number, or a dict with one under score"
            raise _Misshapen(
                one_line(f"the reward {self._reward.name} must return {wanted}, but returned {result!r}", 400)
            )
        for column, values in call_log.columns.items():
            if len(values) != count:
                problem = f"must give log_extra {count} values for {column}, but gave {len(values)}"
                raise _Misshapen(one_line(f"the reward {self._reward.name} {problem}"))
        logged_curves = call_log.curves
        outcomes: list[RewardOutcome] = []
        for index, (value, curves) in enumerate(read):
            logged = {column: values[index] for column, values in call_log.columns.items()}
            outcomes.append(None if value is None else Score(value, logged_curves | curves, logged))
        return outcomes


class _Misshapen(UserError):
    """It would be no different for other replies."""


def _numbers(result: Any) -> tuple[float | None, dict[str, float]]:
    """The reward, and the numbers that are only for curves."""
    values = dict(result) if isinstance(result, Mapping) else {SCORE: result}
    score = values.pop(SCORE)
    return None if score is None else float(score), numeric_metrics(values)


@contextmanager
def _noting(failures: list[RewardFailure]) -> Iterator[None]:
    try:
        yield
    except _Misshapen as error:
        raise UserError(*error.problems) from None
    except SystemExit as error:  # Code that the model wrote and the reward ran may ask for this.
        failure = RuntimeError(f"it raised {error!r}")
        failure.__cause__ = error
        failures.append(RewardFailure.of(failure))
    except Exception as error:  # noqa: BLE001 - the user's code can raise anything, and each error is reported
        failures.append(RewardFailure.of(error))


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for good, since a client that a module keeps is bound to the loop that first used it."""
    return asyncio.new_event_loop()


def _run(work: Awaitable[Any]) -> Any:
    task = asyncio.ensure_future(work, loop=_loop())
    try:
        return _loop().run_until_complete(task)
    finally:
        task.cancel()
