"""Everything that can be found wrong with a run before it has any worker, all at once and the cheapest checks first.

A check is left out only when what it needs has failed. Libraries are imported where they are used, since any of them
may be what is wrong.
"""

import hashlib
import logging
import math
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nrl_api.errors import UserError
from nrl_api.spec import unused_fields
from nrl_api.spec.root import TrainingSpec
from nrl_api.storage import fs
from nrl_api.storage.run_directory import RunDirectory
from nrl_trainer import user_code
from nrl_trainer.algorithms.registry import AlgorithmFns
from nrl_trainer.buffers.buffer import ExperienceBuffer
from nrl_trainer.buffers.opening import open_buffer, require_comparable
from nrl_trainer.code_snapshot import CodeSnapshot
from nrl_trainer.data.chat import custom_template
from nrl_trainer.data.dataset import DataSets
from nrl_trainer.hub.client import HubClient
from nrl_trainer.hub.download_progress import OnDownload
from nrl_trainer.monitors.libraries import require_libraries
from nrl_trainer.preflight import disk, storage
from nrl_trainer.preflight.data import DataChecks
from nrl_trainer.preflight.findings import Findings
from nrl_trainer.preflight.image import ImageChecks
from nrl_trainer.preflight.libraries import DATASETS, RAY, TORCH, TRANSFORMERS, VLLM
from nrl_trainer.preflight.model import ModelChecks
from nrl_trainer.preflight.rewards import RewardChecks
from nrl_trainer.preflight.run_inputs import RunInputs
from nrl_trainer.resuming import experiment, run_record
from nrl_trainer.rollout.workflows.function import WorkflowFn, load_workflow

if TYPE_CHECKING:
    pass

log = logging.getLogger(__name__)


def check_run(
    spec: TrainingSpec,
    directory: RunDirectory,
    frozen: CodeSnapshot,
    set_message: Callable[[str], None],
    *,
    name: str,
    uid: str | None,
    download_weights: bool,
    thorough: bool = False,
    on_download: OnDownload | None = None,
) -> RunInputs:
    """A run without a `uid` is local. Without `weights` none are downloaded, and each worker must fetch them."""
    findings = Findings()
    local = uid is None
    project = (frozen.project or Path()).absolute()
    check = findings.check
    if frozen.problems:
        findings.add(UserError(*frozen.problems))
    image = ImageChecks(spec, findings, local=local)
    rewards = RewardChecks(spec, frozen, image, findings)
    workflow = check("spec.workflow", lambda: _workflow(spec, project, frozen))
    usable = check("the run directory", lambda: storage.usable(directory, name, uid))
    origin = check("the checkpoint to begin with", lambda: storage.origin(usable, spec))
    client = HubClient(check("the run directory", lambda: run_record.pinned_commits(usable, origin)), on_download)

    cache = usable.cache if usable and fs.on_disk(usable.path) else None
    tables = DataChecks(spec, frozen, findings, cache, client)
    if DATASETS not in image.broken:
        tables.read(set_message)
    for field, table in tables.tables.items():
        if spec.algorithm.is_online and field not in ("warmUp", "expert"):
            rewards.require_fit(field, table, tables.answer_columns[field])
            if workflow:
                check("spec.workflow", partial(workflow.require_fit, table.columns))

    set_message("Checking the libraries")
    image.try_out(thorough=thorough)
    _settings(spec, image, findings)
    parts = check("spec.algorithm", lambda: _parts(spec, project, frozen)) if image.has(TORCH) else None
    model = ModelChecks(spec, findings, client)
    critic = ModelChecks.of_the_critic(spec, findings, client)
    if image.has(TORCH, TRANSFORMERS):
        set_message(f"Checking the model {spec.model.name}")
        model.read(frozen)
        if critic:
            critic.read(frozen)
            critic.require_the_tokens_of(model)
        rewards.check_models(client, set_message)
    if image.has(TORCH) and spec.cluster.gpus:
        model.estimate_memory(critic, local=local)
    estimate = model.estimate_host_memory(critic, rewards.parameters, local=local)
    data = tables.render(model.tokenizer, model.context, model.declared_stop_tokens)
    buffer = check("spec.buffer", lambda: _buffer(spec, directory, name, uid, model))
    steps = check("spec.training.epochs", lambda: _steps(spec, data, buffer))
    check("spec.algorithm.critic", lambda: _require_learning(spec, steps))
    rows = data.fingerprint if data else None
    template = custom_template.fingerprint(model.tokenizer, spec.model)
    check("resuming", lambda: storage.require_fit(origin, spec, model.fingerprint, rows, steps, template))
    findings.raise_if_any()
    assert model.model and data and parts and steps is not None, "or a check has failed"  # noqa: PT018
    log.info("%s", image.versions())

    if not model.fingerprint:
        set_message(f"{'Fetching' if download_weights else 'Checking the weights of'} the model {spec.model.name}")
        model.check_hub_weights(download=download_weights)
        storage.require_fit(origin, spec, model.fingerprint, rows, steps, template)
    if critic and not critic.fingerprint:
        critic.check_hub_weights(download=download_weights)
    auxiliary_bytes = rewards.check_weights(client, set_message, download=download_weights)
    findings.raise_if_any()
    disk_estimate = disk.requests(
        spec,
        data=tables.disk_bytes,
        policy=model.remote_bytes,
        critic=critic.remote_bytes if critic else 0,
        auxiliary=auxiliary_bytes,
    )
    scorer = rewards.scorer()
    commit = model.model.commit
    sources = [user_code.source_of(part.function) for part in parts.user_defined]
    code = hashlib.sha256(b"".join([scorer.fingerprint.encode(), workflow.source if workflow else b"", *sources]))
    found = {"data": data.fingerprint, "code": code.hexdigest(), "model": model.fingerprint or ""}
    valuer = (critic or model).model if spec.algorithm.has_critic and spec.learns else None
    fingerprints = found | ({"modelCommit": commit} if commit else {})
    fingerprints |= {"evalData": data.eval_fingerprint} if spec.data.eval else {}
    fingerprints |= {"chatTemplate": template} if template else {}
    experiment.require_same_work(directory, spec, fingerprints)
    return RunInputs(
        *(spec, project, model.model, valuer, data, scorer, workflow, parts, buffer, steps, fingerprints),
        hub_commits=client.commits,
        memory_estimate=estimate,
        disk_estimate=None if download_weights else disk_estimate,
    )


def _workflow(spec: TrainingSpec, project: Path, frozen: CodeSnapshot) -> WorkflowFn | None:
    return load_workflow(spec.workflow, project, frozen.workdir or project) if spec.workflow else None


def _parts(spec: TrainingSpec, project: Path, frozen: CodeSnapshot) -> AlgorithmFns:
    from nrl_trainer.algorithms import dry_run

    with chdir(frozen.workdir or project):
        parts = AlgorithmFns.load(spec.algorithm, project)
        if parts.user_defined:
            dry_run.check_algorithm(spec.algorithm, parts)
    return parts


def _buffer(
    spec: TrainingSpec, directory: RunDirectory, name: str, uid: str | None, model: ModelChecks
) -> ExperienceBuffer | None:
    buffer = open_buffer(spec, directory, name, uid)
    if buffer and model.model:
        buffer.check(model.model.vocabulary_digest, writing=spec.mode != "learn")
        if spec.mode == "learn" and not buffer.exists():
            log.warning("spec.buffer: there is no such buffer yet; the run will wait for its writer")
        elif spec.mode == "learn":
            require_comparable(buffer.take(0, 1) or (), spec.algorithm)
    return buffer


def _steps(spec: TrainingSpec, data: DataSets | None, buffer: ExperienceBuffer | None) -> int | None:
    """None if it depends on what could not be read."""
    training = spec.training
    warm_up = spec.warm_up.steps if spec.warm_up else 0
    if spec.mode == "evaluate":
        return 0
    if not training.epochs:
        return warm_up + training.steps
    rows = (data.prompts or data.examples) if data else None
    count = len(rows) if rows else None
    if spec.mode == "learn" and buffer and (count := buffer.size()) is None:
        raise UserError("spec.training.epochs: the buffer's size is known only once its writer has ended; give steps")
    return warm_up + math.ceil(round(training.epochs * count / training.batch_size, 9)) if count else None


def _require_learning(spec: TrainingSpec, steps: int | None) -> None:
    idle = spec.algorithm.critic.warm_up_steps
    if spec.learns and steps and idle >= steps - (spec.warm_up.steps if spec.warm_up else 0):
        raise UserError(f"spec.algorithm.critic.warmUpSteps: {idle} leaves the policy no step; ask for more steps")


def _settings(spec: TrainingSpec, image: ImageChecks, findings: Findings) -> None:
    for warning in unused_fields.warnings(spec):
        log.warning(warning)
    findings.check("spec.monitors", lambda: require_libraries(spec))
    if image.has(TORCH):
        findings.check("spec.checkpoints.best", lambda: _require_metric(spec))
    if image.has(TORCH, RAY) and spec.has_engines:
        findings.check("spec.rollout.weightSync", lambda: _require_sync(spec))
    if image.has(TORCH, TRANSFORMERS, VLLM) and VLLM not in image.deferred:
        for name in spec.rollout.engine_args or ():
            findings.check("spec.rollout.engineArgs", partial(_require_argument, spec, name))


def _require_metric(spec: TrainingSpec) -> None:
    from nrl_trainer.metrics import definitions

    if best := spec.checkpoints.best:
        definitions.require_known(best.metric, spec)


def _require_sync(spec: TrainingSpec) -> None:
    from nrl_trainer.actors import weight_sync

    weight_sync.method_for(spec)


def _require_argument(spec: TrainingSpec, name: str) -> None:
    from nrl_trainer.engines.vllm.engine import require_known_arguments

    require_known_arguments(spec.rollout.model_copy(update={"engine_args": {name: None}}))
