"""Loads the function that runs the episodes of each of a run's workflows and environments."""

from pathlib import Path

from nrl_api.spec.environment import Environment
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.rollout.environments.registry import episode_function
from nrl_trainer.rollout.workflows import built_in_tools
from nrl_trainer.rollout.workflows.function import WorkflowFn, load_user_workflow


def load_workflows(spec: TrainingSpec, project: Path, workdir: Path) -> dict[str, WorkflowFn]:
    """Returns a function for each key of `spec.workflows`."""
    return {field: load_workflow(spec, field, project, workdir) for field in spec.workflows}


def load_workflow(spec: TrainingSpec, field: str, project: Path, workdir: Path) -> WorkflowFn:
    """Returns the function for `spec.<field>`. A user's is imported from `project`, in `workdir`."""
    settings = spec.workflows[field]
    if isinstance(settings, Environment):
        return WorkflowFn(settings, episode_function(settings, field, spec), field)
    if settings.tools:
        return WorkflowFn(settings, built_in_tools.workflow_with(settings.tools), field)
    return load_user_workflow(settings, project, workdir, field)
