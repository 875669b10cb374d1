"""The function that runs an episode: what it takes, and what it may return."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, SupportsFloat

from pydantic import TypeAdapter, ValidationError

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.schema.string_types import CurveName
from nrl_api.spec.environment import Environment
from nrl_api.spec.workflow import Workflow
from nrl_trainer import user_code
from nrl_trainer.experience import Prompt
from nrl_trainer.rewards.results import MAX_MAGNITUDE, SCORE, numeric_metrics

_NAMES = TypeAdapter(list[CurveName])
_Parameter = inspect.Parameter


@dataclass(frozen=True)
class WorkflowFn:
    """The function of a workflow or an environment: the user's own, or one of nrl's."""

    workflow: Workflow | Environment
    function: Callable[..., Any]
    field: str = "workflow"  # Its key in `Spec.workflows`.
    source: bytes = b""  # The user's, for the run's fingerprint.

    @property
    def args(self) -> dict[str, Any]:
        return (self.workflow.args or {}) if isinstance(self.workflow, Workflow) else {}

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    def require_fit(self, columns: list[str]) -> None:
        """Refuses a function that takes something which neither the data's columns nor `args` have."""
        args = self.args
        field = f"spec.{self.field}"
        offered = [*columns, "prompt", *args]
        problems = [
            f"{field}.args.{key}: the data has a column of that name too; rename one of them"
            for key in args
            if key in (*columns, "prompt")
        ]
        for parameter in user_code.required_parameters(partial(self.function, None)):
            if parameter.name not in offered:
                problems.append(
                    f"{field}: {title_of(self.workflow)} takes {parameter.name}, which is neither a column of the data "
                    f"nor in {field}.args; {suggestion(parameter.name, offered)}"
                )
        if problems:
            raise UserError(*map(one_line, problems))

    def bind(self, session: object, prompt: Prompt) -> Callable[[], Any]:
        """Returns the call for one episode. Its arguments are copies, which it is free to change."""
        session_parameter = next(iter(inspect.signature(self.function).parameters))
        offered = prompt.columns | {"prompt": prompt.content} | self.args
        offered.pop(session_parameter, None)
        return partial(self.function, session, **copy.deepcopy(user_code.accepted_arguments(self.function, offered)))

    def reward_of(self, result: object) -> tuple[float | None, dict[str, float]]:
        """Returns the reward and the named metrics in what the function returned.

        A dict's `score` is the reward. A dict without that key holds the reward's parts, which add up.
        """
        if result is None:
            return None, {}
        if isinstance(result, Mapping) and SCORE in result:
            if isinstance(result[SCORE], Mapping):
                raise UserError(one_line(f"its {SCORE} must be a number, but it gave {result!r}", 400))
            reward, _ = self.reward_of(result[SCORE])
            return reward, numeric_metrics({**result, SCORE: reward})
        named = result if isinstance(result, Mapping) else {}
        values = list(named.values()) or [result]
        try:
            names = _NAMES.validate_python(list(named))
            numbers = [float(value) for value in values if isinstance(value, SupportsFloat)]
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(one_line(f"it names a reward {problem['input']!r}: {problem['msg']}", 400)) from None
        except (TypeError, ValueError):
            numbers = []
        if len(numbers) != len(values):
            raise UserError(one_line(f"it must return None, a number or a dict of numbers, but gave {result!r}", 400))
        if not all(map(math.isfinite, numbers)):
            raise ValueError(f"it returned {result!r}")
        if max(map(abs, numbers)) > MAX_MAGNITUDE:
            raise ValueError(f"it returned {result!r}, which is past ±{MAX_MAGNITUDE:g}; scale it down")
        return math.fsum(numbers), dict(zip(names, numbers, strict=False))


def title_of(workflow: Workflow | Environment) -> str:
    """Returns what messages call a workflow or an environment."""
    if isinstance(workflow, Environment):
        return f"the {workflow.kind} environment"
    return f"the workflow {workflow.name}" if workflow.name else "the workflow"


def load_user_workflow(workflow: Workflow, project: Path, workdir: Path, spec_field: str = "workflow") -> WorkflowFn:
    """Imports the workflow from `project`, in `workdir`, and checks its signature."""
    assert workflow.name, "one without a name has built-in tools"
    project = project.absolute()
    field = f"spec.{spec_field}.name: {workflow.name}"
    with chdir(workdir):
        function = user_code.load(workflow.name, project, field)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UserError(f"{field}: is a generator; return its reward instead of yielding")
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters or parameters[0].kind not in (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD):
        raise UserError(f"{field}: must take the episode first, as in def {workflow.name.partition(':')[2]}(episode)")
    first, *other_parameters = parameters
    if by_position := [other.name for other in other_parameters if other.kind is _Parameter.POSITIONAL_ONLY]:
        raise UserError(f"{field}: takes {by_position[0]} only by position, and is called with names; remove the /")
    args = workflow.args or {}
    taken = user_code.accepted_arguments(function, args).keys() - {first.name}
    names = [parameter.name for parameter in other_parameters]
    problems = []
    for key in args:
        if key not in taken:
            advice = suggestion(key, names) if names else "remove it"
            problems.append(one_line(f"spec.{spec_field}.args.{key}: {workflow.name} does not take it; {advice}"))
    if problems:
        raise UserError(*problems)
    return WorkflowFn(workflow, function, spec_field, user_code.source_of(function))
