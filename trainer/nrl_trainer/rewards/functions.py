"""Calls the user's reward functions, and checks what they return."""

import asyncio
import copy
import inspect
import random
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from itertools import groupby
from typing import Any

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.spec.rewards import Reward
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer import debugging, user_code
from nrl_trainer.infrastructure import InfrastructureFault, is_lost_service
from nrl_trainer.rewards.auxiliary_client import AuxiliaryModelClient
from nrl_trainer.rewards.call_log import CallLog
from nrl_trainer.rewards.calling_conventions import convention_of
from nrl_trainer.rewards.leases import RewardSandbox
from nrl_trainer.rewards.protocol import (
    RewardFailure,
    RewardInput,
    RewardOutcome,
    RewardResources,
    Score,
    missing_answers_hint,
)
from nrl_trainer.rewards.replays import Batch, InfrastructureError, with_replays
from nrl_trainer.rewards.results import SCORE, numeric_metrics
from nrl_trainer.rewards.time_limit import time_limit, timeout_error
from nrl_trainer.sandboxes.async_sandbox import AsyncSandbox, await_in_thread

_MODELS_ARGUMENT = "auxiliary_models"
_SANDBOX_ARGUMENT = "sandbox"
_MAX_CONCURRENT_CALLS = 128  # Of an async function that takes no sandbox.

_Lease = AbstractContextManager[RewardSandbox | None]
_CallResult = list[RewardOutcome] | RewardFailure


class FunctionReward:
    """A `RewardFn` that calls a user's function, plain or async, in TRL's or verl's calling convention."""

    def __init__(self, reward: Reward, function: Callable[..., Any], field: str, spec: TrainingSpec) -> None:
        self.function = function
        self._reward = reward
        self._args = reward.args or {}
        self._convention = convention_of(function)
        self._parameter_names = list(inspect.signature(function).parameters)
        self.uses_auxiliary_models = _MODELS_ARGUMENT in self._parameter_names
        self._services = spec.services
        # In a run without a pool, or if `args` has it, `sandbox` is a name like any other.
        wants_sandbox = _SANDBOX_ARGUMENT in self._parameter_names and _SANDBOX_ARGUMENT not in self._args
        self._sandbox_settings = spec.sandbox_pool if wants_sandbox else None
        self.uses_sandbox = self._sandbox_settings is not None
        self._require_valid_args(field)

    def takes(self, name: str) -> bool:
        """Whether the function has a parameter of that name."""
        return name in self._parameter_names

    def problems(self, columns: Sequence[str], field: str) -> list[str]:
        convention = self._convention
        offered = [name for name in columns if name != "prompt"]
        offered += [name for name in convention.names if name != convention.answer_name or "answer" in columns]
        offered += [*convention.per_call_names, *self._args, _MODELS_ARGUMENT]
        if self.uses_sandbox:
            offered.append(_SANDBOX_ARGUMENT)
        problems = []
        for parameter in user_code.required_parameters(self.function):
            name = parameter.name
            if name == _SANDBOX_ARGUMENT and name not in offered:
                problems.append("takes sandbox, and the run has none; add spec.sandbox: {}")
            elif name not in offered:
                is_answer = name == convention.answer_name
                hint = missing_answers_hint(columns, field) if is_answer else suggestion(name, offered)
                problems.append(f"takes {name}, which the data does not have; {hint}")
            elif parameter.kind is parameter.POSITIONAL_ONLY:
                problems.append(f"takes {name} only by position, and is called with names; remove the /")
        return problems

    def __call__(self, inputs: Sequence[RewardInput], resources: RewardResources) -> list[RewardOutcome]:
        """Scores the inputs. A call that fails is repeated on smaller batches, to find the completions at fault."""
        outcomes: dict[int, RewardOutcome] = {}  # By the `id` of each input.
        # Completions share no sandbox, or one's code could change another's reward.
        takes_many = self._convention.batched and not self.uses_sandbox
        batches = [list(inputs)] if takes_many else [[reward_input] for reward_input in inputs]
        while batches:
            retries = []
            results = with_replays(batches, partial(self._call_all, resources=resources), resources)
            for batch, result in zip(batches, results, strict=True):
                if not isinstance(result, RewardFailure):
                    outcomes.update(zip(map(id, batch), result, strict=True))
                elif len(batch) == 1 or isinstance(result.error, InfrastructureError):
                    outcomes.update(dict.fromkeys(map(id, batch), result))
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

    def _call_all(self, batches: list[Batch], resources: RewardResources) -> list[_CallResult | InfrastructureFault]:
        if inspect.iscoroutinefunction(self.function):
            return _run_to_completion(self._call_concurrently(batches, resources))  # type: ignore[no-any-return]
        return [self._call(batch, resources) for batch in batches]

    def _call(self, batch: Batch, resources: RewardResources) -> _CallResult | InfrastructureFault:
        seconds = self._reward.timeout_seconds
        failures: list[RewardFailure | InfrastructureFault] = []
        call_log = CallLog()
        with self._recording_failure(failures), self._lease(batch, resources) as sandbox:
            arguments = self._prepare_call(batch, resources, call_log, sandbox)
            with time_limit(debugging.debug_timeout(seconds)) if seconds else nullcontext():
                result = self.function(**arguments)
                if inspect.isawaitable(result):  # An async function in a plain decorator's wrapper.
                    result = _run_to_completion(result)
            return self._parse_result(result, len(batch), call_log)
        return failures[0]

    async def _call_concurrently(
        self, batches: list[Batch], resources: RewardResources
    ) -> list[_CallResult | InfrastructureFault]:
        semaphore = asyncio.Semaphore(self._sandbox_settings.size if self._sandbox_settings else _MAX_CONCURRENT_CALLS)

        async def call(batch: Batch) -> _CallResult | InfrastructureFault:
            failures: list[RewardFailure | InfrastructureFault] = []
            async with semaphore:
                with self._recording_failure(failures), await self._lease_async(batch, resources) as sandbox:
                    call_log = CallLog()
                    result = await self._await_in_time(self._prepare_call(batch, resources, call_log, sandbox))
                    return self._parse_result(result, len(batch), call_log)
            return failures[0]

        return await asyncio.gather(*map(call, batches))

    async def _await_in_time(self, arguments: dict[str, Any]) -> Any:
        """Calls an async function. Once its time is up, it makes no difference what it returns or raises."""
        seconds = self._reward.timeout_seconds
        if not seconds:
            return await self.function(**arguments)
        try:
            async with asyncio.timeout(debugging.debug_timeout(seconds)) as timeout:
                result = await self.function(**arguments)
        except Exception:
            if not timeout.expired():
                raise
        if timeout.expired():
            raise timeout_error(seconds)
        return result

    def _lease(self, batch: Batch, resources: RewardResources) -> _Lease:
        """Waits for a sandbox, if the function takes one. The wait is no part of its `timeoutSeconds`."""
        settings = self._sandbox_settings
        return RewardSandbox.acquire(resources, settings, batch[0]) if settings else nullcontext()

    async def _lease_async(self, batch: Batch, resources: RewardResources) -> _Lease:
        if not self.uses_sandbox:
            return nullcontext()
        return await await_in_thread(partial(self._lease, batch, resources))

    @contextmanager
    def _recording_failure(self, failures: list[RewardFailure | InfrastructureFault]) -> Iterator[None]:
        """Swallows an error of the user's function, and appends it to `failures`."""
        try:
            yield
        except _MalformedResult as error:
            raise UserError(*error.problems) from None
        except SystemExit as error:  # Code that the model wrote and the reward ran may ask for this.
            failure = RuntimeError(f"it raised {error!r}")
            failure.__cause__ = error
            failures.append(RewardFailure.of(failure))
        except InfrastructureFault as fault:
            failures.append(fault)
        except Exception as error:  # noqa: BLE001 - the user's code can raise anything, and each error is reported
            failure_of_call = RewardFailure.of(error)
            if is_lost_service(error, self._services):
                failures.append(InfrastructureFault(f"a service was lost: {failure_of_call.summary}"))
            else:
                failures.append(failure_of_call)
        except BaseExceptionGroup as group:  # From the function's own TaskGroup.
            if not group.subgroup(InfrastructureFault):
                raise
            failures.append(InfrastructureFault("a sandbox was lost"))

    def _prepare_call(
        self, batch: Batch, resources: RewardResources, call_log: CallLog, sandbox: RewardSandbox | None
    ) -> dict[str, Any]:
        """Seeds the global random generators, and returns the call's arguments."""
        seed = batch[0].seed % 2**32
        _seed_global_generators(seed)
        offered = self._convention.arguments(batch, self._parameter_names) | copy.deepcopy(self._args)
        per_call_values = (batch[0].trainer_state, call_log.log_metric, call_log.log_extra)
        offered |= zip(self._convention.per_call_names, per_call_values, strict=False)
        arguments = user_code.accepted_arguments(self.function, offered)
        if self.uses_auxiliary_models:
            clients = {name: AuxiliaryModelClient(transport, seed) for name, transport in resources.models.items()}
            arguments[_MODELS_ARGUMENT] = clients
        if sandbox:
            is_async = any(map(inspect.iscoroutinefunction, (self.function, inspect.unwrap(self.function))))
            arguments[_SANDBOX_ARGUMENT] = AsyncSandbox(sandbox) if is_async else sandbox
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


def _split(batch: Batch) -> list[Batch]:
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
