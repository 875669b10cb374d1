"""Finds everything that is wrong with a run before it has any worker, all at once and the cheapest checks first.

A check is left out only when what it needs has failed, and its result is then None. Libraries are imported where they
are used, since any of them may be what is wrong.
"""

import hashlib
import logging
from collections.abc import Callable, Iterable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nrl_api.errors import UserError, one_line, suggestion
from nrl_api.spec.training_spec import TrainingSpec
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer import user_code
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.chat import custom_template
from nrl_trainer.hub.client import HubClient
from nrl_trainer.hub.download_progress import OnDownload
from nrl_trainer.preflight import disk, settings, storage
from nrl_trainer.preflight.data import DataChecks
from nrl_trainer.preflight.findings import Findings
from nrl_trainer.preflight.image import ImageChecks
from nrl_trainer.preflight.libraries import DATASETS, TORCH, TRANSFORMERS
from nrl_trainer.preflight.model import ModelChecks
from nrl_trainer.preflight.rewards import RewardChecks
from nrl_trainer.preflight.run_inputs import RunInputs
from nrl_trainer.resuming import experiment, run_record
from nrl_trainer.rewards.scorer import Scorer
from nrl_trainer.rollout.workflow_loading import load_workflow
from nrl_trainer.rollout.workflows.function import WorkflowFn
from nrl_trainer.sandboxes.bubblewrap import require_bubblewrap
from nrl_trainer.sandboxes.row_image import image_columns

if TYPE_CHECKING:
    from nrl_trainer.algorithms.registry import AlgorithmFns

log = logging.getLogger(__name__)


def check_run(
    spec: TrainingSpec,
    directory: RunDirectory,
    code_snapshot: CodeSnapshot,
    set_message: Callable[[str], None],
    *,
    name: str,
    uid: str | None,
    download_weights: bool,
    thorough: bool = False,
    on_download: OnDownload | None = None,
) -> RunInputs:
    """Returns the run's inputs, or raises one error with all of its problems.

    A run without a `uid` is local. Without `download_weights`, each worker must fetch the weights itself. To be
    `thorough` is to import also what only the workers do.
    """
    findings = Findings()
    check = findings.check
    local = uid is None
    project = (code_snapshot.project or Path()).absolute()
    workdir = code_snapshot.workdir or project

    # What is installed, and the user's code.
    if code_snapshot.problems:
        findings.add(UserError(*code_snapshot.problems))
    image = ImageChecks(spec, findings, local=local)
    rewards = RewardChecks(spec, code_snapshot, image, findings)
    loaded = {
        field: check(f"spec.{field}", partial(load_workflow, spec, field, project, workdir)) for field in spec.workflows
    }
    workflows = {field: workflow for field, workflow in loaded.items() if workflow}
    if local and spec.sandbox_pool:
        check("spec.sandbox", require_bubblewrap)

    # The storage.
    usable_directory = check("the run directory", lambda: storage.require_usable(directory, name, uid))
    resume_point = check("the checkpoint to begin with", lambda: storage.find_resume_point(usable_directory, spec))
    pinned_commits = check("the run directory", lambda: run_record.pinned_commits(usable_directory, resume_point))
    hub = HubClient(pinned_commits, on_download)

    # The data's files and columns.
    cache = usable_directory.cache if usable_directory and fs.on_disk(usable_directory.path) else None
    data_checks = DataChecks(spec, code_snapshot, findings, cache, hub)
    if DATASETS not in image.broken:
        data_checks.read(set_message)
    _check_columns(spec, data_checks, rewards, workflows, findings)
    check("spec.sandbox.imageColumn", lambda: _require_image_column(spec, data_checks))

    # The heavy libraries, and the settings that need them.
    set_message("Checking the libraries")
    image.check_imports(thorough=thorough)
    settings.check(spec, image, findings)
    algorithm_fns = None
    if image.has(TORCH):
        algorithm_fns = check("spec.algorithm", lambda: _load_algorithm_fns(spec, project, workdir))

    # The models' configs and tokenizers, and the memory that they need.
    policy = ModelChecks(spec, findings, hub)
    critic = ModelChecks.for_critic(spec, findings, hub)
    if image.has(TORCH, TRANSFORMERS):
        set_message(f"Checking the model {spec.model.name}")
        policy.read(code_snapshot)
        if critic:
            critic.read(code_snapshot)
            critic.check_compatible_with(policy)
        rewards.check_auxiliary_models(hub, set_message)
        if policy.model:
            rewards.check_teachers(policy.model)
    if image.has(TORCH) and spec.cluster.gpus:
        policy.check_gpu_memory(critic, local=local)
    memory_estimate = policy.check_host_memory(critic, rewards.auxiliary_parameters, local=local)
    if not local:
        policy.check_alternatives(critic, rewards.auxiliary_parameters)

    # What needs both the data and the model.
    data = data_checks.render(policy.tokenizer, policy.context_length, policy.declared_stop_tokens)
    buffer = check("spec.buffer", lambda: storage.checked_buffer(spec, directory, name, uid, policy.model))
    total_steps = check("spec.training.epochs", lambda: settings.total_steps(spec, data, buffer, resume_point))
    check("spec.algorithm.critic", lambda: settings.require_policy_steps(spec, total_steps))
    template_fingerprint = custom_template.fingerprint(policy.tokenizer, spec.model)

    def require_resumable() -> None:
        data_fingerprint = data.fingerprint if data else None
        storage.require_resumable(
            resume_point, spec, policy.fingerprint, data_fingerprint, template_fingerprint, total_steps
        )

    check("resuming", require_resumable)
    findings.raise_if_any()
    assert policy.model and data and algorithm_fns and total_steps is not None, "or a check has failed"  # noqa: PT018
    log.info("%s", image.versions())

    # The weights on the hub come last, since they can take an hour to download.
    if not policy.fingerprint:
        action = "Fetching" if download_weights else "Checking the weights of"
        set_message(f"{action} the model {spec.model.name}")
        policy.require_hub_weights(download=download_weights)
        require_resumable()  # The model's fingerprint is known only now.
    if critic and not critic.fingerprint:
        critic.require_hub_weights(download=download_weights)
    auxiliary_bytes = rewards.check_auxiliary_weights(hub, set_message, download=download_weights)
    findings.raise_if_any()
    disk_estimate = disk.requests(
        spec,
        data=data_checks.disk_bytes,
        policy=policy.remote_bytes,
        critic=critic.remote_bytes if critic else 0,
        auxiliary=auxiliary_bytes,
    )

    scorer = rewards.build_scorer()
    fingerprints = {
        "data": data.fingerprint,
        "code": _code_fingerprint(scorer, workflows.values(), algorithm_fns),
        "model": policy.fingerprint or "",
    }
    if policy.model.commit:
        fingerprints["modelCommit"] = policy.model.commit
    if spec.data.eval:
        fingerprints["evalData"] = data.eval_fingerprint
    if template_fingerprint:
        fingerprints["chatTemplate"] = template_fingerprint
    experiment.require_same_work(directory, spec, fingerprints)

    trains_critic = spec.algorithm.has_critic and spec.learns
    return RunInputs(
        spec=spec,
        project=project,
        workdir=workdir.absolute(),
        model=policy.model,
        critic=(critic or policy).model if trains_critic else None,
        data=data,
        scorer=scorer,
        algorithm_fns=algorithm_fns,
        buffer=buffer,
        total_steps=total_steps,
        fingerprints=fingerprints,
        hub_commits=hub.commits,
        memory_estimate=memory_estimate,
        disk_estimate=None if download_weights else disk_estimate,
    )


def _check_columns(
    spec: TrainingSpec,
    data_checks: DataChecks,
    rewards: RewardChecks,
    workflows: dict[str, WorkflowFn],
    findings: Findings,
) -> None:
    """Checks that each set of prompts has the columns that the rewards and the workflow take."""
    for field, table in data_checks.tables.items():
        if spec.algorithm.is_online and field not in ("warmUp", "expert"):
            rewards.check_columns(field, table, data_checks.answer_columns[field])
            if workflow := workflows.get(spec.workflow_field(field) or ""):
                findings.check(f"spec.{workflow.field}", partial(workflow.require_fit, table.columns))


def _require_image_column(spec: TrainingSpec, data_checks: DataChecks) -> None:
    """Refuses a column that no set has, since every row would get the pool's own image without a word."""
    if not spec.sandbox or not spec.sandbox.image_column:
        return
    has_read_every_set = bool(data_checks.tables) and len(data_checks.tables) == len(spec.data.sets)
    columns = [column for table in data_checks.tables.values() for column in table.columns]
    if has_read_every_set and not image_columns(spec.sandbox, columns):
        name = spec.sandbox.image_column
        hint = suggestion(name, columns)
        raise UserError(one_line(f"spec.sandbox.imageColumn: the data has no column {name}; {hint}"))


def _load_algorithm_fns(spec: TrainingSpec, project: Path, workdir: Path) -> "AlgorithmFns":
    """Loads the algorithm's functions, and tries them on a small batch if any is the user's."""
    from nrl_trainer.algorithms import dry_run
    from nrl_trainer.algorithms.registry import AlgorithmFns

    with chdir(workdir):
        algorithm_fns = AlgorithmFns.load(spec.algorithm, project)
        if algorithm_fns.user_defined:
            dry_run.check_algorithm(spec.algorithm, algorithm_fns)
    return algorithm_fns


def _code_fingerprint(scorer: Scorer, workflows: Iterable[WorkflowFn], algorithm_fns: "AlgorithmFns") -> str:
    """Returns a digest of the files that define the user's rewards, workflow and algorithm functions."""
    digest = hashlib.sha256(scorer.fingerprint.encode())
    for workflow in workflows:
        digest.update(workflow.source)
    for algorithm_fn in algorithm_fns.user_defined:
        digest.update(user_code.source_of(algorithm_fn.function))
    return digest.hexdigest()
