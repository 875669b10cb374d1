"""Checks the data sets whose rows are made from their numbers: by an environment, or by a function of the user's."""

from collections.abc import Callable

from nrl_api.schema.base import FieldError
from nrl_api.spec.data import ENVIRONMENT_TASKS, Data, DataSet, EvalSet
from nrl_api.spec.environment import Environment

WorkflowOf = Callable[[str], object]  # Gives the workflow or the environment for a field under `spec.data`, if any.


def require_valid(data: Data, workflow_of: WorkflowOf) -> None:
    """Refuses tasks that have no environment, and evaluation rows that are trained on."""
    generated = {field: data_set for field, data_set in data.sets.items() if data_set.rows}
    origins = {field: _origin(field, data_set, workflow_of(field)) for field, data_set in generated.items()}
    training_sets = {field: data_set for field, data_set in generated.items() if not isinstance(data_set, EvalSet)}
    for field, data_set in generated.items():
        if field in training_sets:
            continue
        for training_field, training_set in training_sets.items():
            held_out = data_set.row_numbers
            trained = training_set.row_numbers
            overlap = held_out.start < trained.stop and trained.start < held_out.stop
            if overlap and origins[field] == origins[training_field]:
                raise FieldError(
                    f"data.{field}.firstRow",
                    f"data.{training_field} trains on the rows {trained.start} to {trained[-1]}; "
                    f"begin at {trained.stop} or later",
                )


def _origin(field: str, data_set: DataSet, workflow: object) -> object:
    """Returns a value that two sets share if they make the same row of the same number."""
    if data_set.path != ENVIRONMENT_TASKS:
        return data_set.path
    if field in ("warmUp", "expert"):
        raise FieldError(f"data.{field}.path", "an environment's tasks are no demonstrations; name a file of those")
    if not isinstance(workflow, Environment):
        raise FieldError(f"data.{field}.path", "these rows have no environment to take tasks from; give environment")
    if workflow.kind == "verifiers" and isinstance(data_set, EvalSet) and data_set.first_row is None:
        raise FieldError(
            f"data.{field}.firstRow",
            "required, since verifiers' task sets end; give the number of the first task that is not trained on",
        )
    selection = (workflow.args or {}).get("taskset") if workflow.kind == "verifiers" else workflow.args
    return workflow.kind, workflow.name or workflow.image, selection
