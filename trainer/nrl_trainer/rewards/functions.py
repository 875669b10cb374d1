"""Calls the user's reward functions, and checks what they return."""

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
from nrl_trainer.rewards.calling_conventions import convention_of
from nrl_trainer.rewards.protocol import (
    AuxiliaryTransports,
    RewardFailure,
    RewardInput,
    RewardOutcome,
    Score,
    missing_answers_hint,
)
from nrl_trainer.rewards.results import SCORE, numeric_metrics
from nrl_trainer.rewards.time_limit import time_limit, timeout_error

_MODELS_ARGUMENT = "auxiliary_models"
_MAX_CONCURRENT_CALLS = 128  # Of an async function.

_Batch = list[RewardInput]  # The completions of one call.
_CallResult = list[RewardOutcome] | RewardFailure


class FunctionReward:
    """A `RewardFn` that calls a user's function, plain or async, in TRL's or verl's calling convention."""

    def __init__(self, reward: Reward, function: Callable[..., Any], field: str) -> None:
        self.function = function
        self._reward = reward
        self._args = reward.args or {}
        self._convention = convention_of(function)
        self._parameter_names = list(inspect.signature(function).parameters)
        self.uses_auxiliary_models = _MODELS_ARGUMENT in self._parameter_names
        self._require_valid_args(field)

    def takes(self, name: str) -> bool:
        """Whether the function has a parameter of that name."""
        return name in self._parameter_names

    def problems(self, columns: Sequence[str], field: str) -> list[str]:
        convention = self._convention
        offered = [name for name in columns if name != "prompt"]
        offered += [name for name in convention.names if name != convention.answer_name or "answer" in columns]
        offered += [*convention.per_call_names, *self._args, _MODELS_ARGUMENT]
        problems = []
        for parameter in user_code.required_parameters(self.function):
            name = parameter.name
            if name not in offered:
                is_answer = name == convention.answer_name
                hint = missing_answers_hint(columns, field) if is_answer else suggestion(name, offered)
                problems.append(f"takes {name}, which the data does not have; {hint}")
            elif parameter.kind is parameter.POSITIONAL_ONLY:
                problems.append(f"takes {name} only by position, and is called with names; remove the /")
        return problems

    def __call__(self, inputs: Sequence[RewardInput], models: AuxiliaryTransports) -> list[RewardOutcome]:
        """Scores the inputs. A call that fails is repeated on smaller batches, to find the completions at fault."""
        outcomes: dict[int, RewardOutcome] = {}  # By the `id` of each input.
        batches = [list(inputs)] if self._convention.batched else [[reward_input] for reward_input in inputs]
        while batches:
            retries = []
            for batch, result in zip(batches, self._call_all(batches, models), strict=True):
                if not isinstance(result, RewardFailure):
                    outcomes.update(zip(map(id, batch), result, strict=True))
                elif len(batch) == 1:
                    outcomes[id(batch[0])] = result
                else:
                    retries += _split(batch)
            batches = retries
        return [outcomes[id(reward_input)] for reward_input in inputs]

    def _require_valid_args(self, field: str) -> None:
        accepted = user_code.accepted_arguments(self.function, self._args)
        if unknown := self._args.keys() - accepted.keys():
            name = min(unknown)
            hint = suggestion(name, self._parameter_names)
            raise UserError(one_line(f"{field}: does not take the argument {name}; {hint}"))
        reserved = {*self._convention.names, *self._convention.per_call_names, _MODELS_ARGUMENT}
        if clashing := self._args.keys() & reserved:
            raise UserError(f"{field}: nrl gives it {min(clashing)}; remove that from args")

    def _call_all(self, batches: list[_Batch], models: AuxiliaryTransports) -> list[_CallResult]:
        if inspect.iscoroutinefunction(self.function):
            return _run_to_completion(self._call_concurrently(batches, models))  # type: ignore[no-any-return]
        return [self._call(batch, models) for batch in batches]

    def _call(self, batch: _Batch, models: AuxiliaryTransports) -> _CallResult:
        seconds = self._reward.timeout_seconds
        failures: list[RewardFailure] = []
        call_log = CallLog()
        arguments = self._prepare_call(batch, models, call_log)
        with _recording_failure(failures):
            with time_limit(debugging.debug_timeout(seconds)) if seconds else nullcontext():
                result = self.function(**arguments)
                if inspect.isawaitable(result):  # An async function in a plain decorator's wrapper.
                    result = _run_to_completion(result)
            return self._parse_result(result, len(batch), call_log)
        return failures[0]

    async def _call_concurrently(self, batches: list[_Batch], models: AuxiliaryTransports) -> list[_CallResult]:
        semaphore = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)
        seconds = self._reward.timeout_seconds

        async def call(batch: _Batch) -> _CallResult:
            failures: list[RewardFailure] = []
            async with semaphore:
                call_log = CallLog()
                arguments = self._prepare_call(batch, models, call_log)
                with _recording_failure(failures):
                    async with asyncio.timeout(seconds and debugging.debug_timeout(seconds)) as timeout:
                        result = await self.function(**arguments)
                    if not timeout.expired():  # Otherwise the function has swallowed the cancellation.
                        return self._parse_result(result, len(batch), call_log)
            if seconds and timeout.expired():
                return RewardFailure.of(timeout_error(seconds))
            return failures[0]

        return await asyncio.gather(*map(call, batches))

    def _prepare_call(self, batch: _Batch, models: AuxiliaryTransports, call_log: CallLog) -> dict[str, Any]:
        """Seeds the global random generators, and returns the call's arguments."""
        seed = batch[0].seed % 2**32
        _seed_global_generators(seed)
        offered = self._convention.arguments(batch, self._parameter_names) | copy.deepcopy(self._args)
        per_call_values = (batch[0].trainer_state, call_log.log_metric, call_log.log_extra)
        offered |= zip(self._convention.per_call_names, per_call_values, strict=False)
        arguments = user_code.accepted_arguments(self.function, offered)
        if self.uses_auxiliary_models:
            clients = {name: AuxiliaryModelClient(transport, seed) for name, transport in models.items()}
            arguments[_MODELS_ARGUMENT] = clients
        return arguments

    def _parse_result(self, result: Any, count: int, call_log: CallLog) -> list[RewardOutcome]:
        """Returns an outcome for each of the call's `count` completions."""
        batched = self._convention.batched
        try:
            parsed = [_score_and_metrics(item) for item in (result if batched else [result])]
        except (TypeError, ValueError, KeyError):
            parsed = []
        if len(parsed) != count or (batched and isinstance(result, str | dict)):
            expected = f"a list of {count} numbers" if batched else "a number, or a dict with one under score"
            raise _MalformedResult(
                one_line(f"the reward {self._reward.name} must return {expected}, but returned {result!r}", 400)
            )
        for column, values in call_log.columns.items():
            if len(values) != count:
                problem = f"must give log_extra {count} values for {column}, but gave {len(values)}"
                raise _MalformedResult(one_line(f"the reward {self._reward.name} {problem}"))
        logged_metrics = call_log.metrics
        outcomes: list[RewardOutcome] = []
        for index, (value, metrics) in enumerate(parsed):
            logged = {column: values[index] for column, values in call_log.columns.items()}
            outcomes.append(None if value is None else Score(value, logged_metrics | metrics, logged))
        return outcomes


class _MalformedResult(UserError):
    """A function returned the wrong shape. That ends the run, since it would be no different for other completions."""


def _split(batch: _Batch) -> list[_Batch]:
    """Splits a batch into its groups, or a single group into its completions."""
    groups = [list(group) for _, group in groupby(batch, lambda reward_input: reward_input.group)]
    return groups if len(groups) > 1 else [[reward_input] for reward_input in batch]


def _seed_global_generators(seed: int) -> None:
    """Makes a function that draws random numbers get the same ones in any process, and after a resume."""
    import numpy
    import torch

    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _score_and_metrics(result: Any) -> tuple[float | None, dict[str, float]]:
    """Splits the result for one completion into the reward and the numbers that are only metrics."""
    values = dict(result) if isinstance(result, Mapping) else {SCORE: result}
    score = values.pop(SCORE)
    return (None if score is None else float(score)), numeric_metrics(values)


@contextmanager
def _recording_failure(failures: list[RewardFailure]) -> Iterator[None]:
    """Swallows an error of the user's function, and appends it to `failures`."""
    try:
        yield
    except _MalformedResult as error:
        raise UserError(*error.problems) from None
    except SystemExit as error:  # Code that the model wrote and the reward ran may ask for this.
        failure = RuntimeError(f"it raised {error!r}")
        failure.__cause__ = error
        failures.append(RewardFailure.of(failure))
    except Exception as error:  # noqa: BLE001 - the user's code can raise anything, and each error is reported
        failures.append(RewardFailure.of(error))


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the process's one loop for rewards. A client that a module keeps is bound to the first loop it used."""
    return asyncio.new_event_loop()


def _run_to_completion(awaitable: Awaitable[Any]) -> Any:
    task = asyncio.ensure_future(awaitable, loop=_event_loop())
    try:
        return _event_loop().run_until_complete(task)
    finally:
        task.cancel()
