"""Everything that can be found wrong with a run before it has any worker, all at once and the cheapest checks first.

A check is left out only when what it needs has failed. Libraries are imported where they are used, since any of them
may be what is wrong.
"""

import logging
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nrl_api.base import Json
from nrl_api.errors import UserError, suggestion
from nrl_api.run_directory import RunDirectory
from nrl_api.spec import TrainingSpec
from nrl_trainer import resume
from nrl_trainer.data import columns, sources
from nrl_trainer.data.prompts import Prompts, require_contents, require_rows, require_template
from nrl_trainer.data.sources import Table
from nrl_trainer.frozen import Frozen
from nrl_trainer.preflight import storage
from nrl_trainer.preflight.findings import Findings
from nrl_trainer.preflight.image import Image
from nrl_trainer.preflight.libraries import DATASETS, RAY, TORCH, TRANSFORMERS, VLLM
from nrl_trainer.preflight.model import ModelParts
from nrl_trainer.rewards.functions import RewardFunction
from nrl_trainer.rewards.scoring import Scorer
from nrl_trainer.user_code import Unimportable

if TYPE_CHECKING:
    from nrl_trainer.pretrained import Pretrained

log = logging.getLogger(__name__)
_DATA = "spec.data.train"


@dataclass(frozen=True)
class Inputs:
    model: "Pretrained"
    prompts: Prompts
    scorer: Scorer
    identity: Json
    fingerprints: dict[str, str]

    @classmethod
    def open(
        cls,
        spec: TrainingSpec,
        directory: RunDirectory,
        frozen: Frozen,
        doing: Callable[[str], None],
        *,
        name: str,
        uid: str | None,
        weights: bool,
        thorough: bool = False,
    ) -> "Inputs":
        """A run without a `uid` is local. Without `weights` none are downloaded, and the result cannot be trained."""
        findings, local = Findings(), uid is None
        if frozen.problems:
            findings.add(UserError(*frozen.problems))
        image = Image(spec, findings, local=local)
        functions = _rewards(spec, frozen, image, findings)
        usable = findings.check("the run directory", lambda: storage.usable(directory, name, uid))
        origin = findings.check("the checkpoint to begin with", lambda: storage.origin(usable, spec))

        doing(f"Reading the data {spec.data.train.path}")
        table = None if DATASETS in image.broken else findings.check(_DATA, lambda: _table(spec, frozen))
        column = _columns(spec, table, functions, findings) if table else None

        doing("Checking the libraries")
        image.try_out(thorough=thorough)
        _settings(spec, image, findings)
        parts = ModelParts(spec, findings)
        if image.has(TORCH, TRANSFORMERS):
            doing(f"Checking the model {spec.model.name}")
            parts.read(resume.model_commit(origin, spec))
        if image.has(TORCH) and spec.cluster.gpus:
            parts.estimate_memory(local=local)
        prompts = _prompts(spec, table, column, parts, findings)
        if origin:
            rows = prompts.fingerprint if prompts else None
            findings.check("resuming", lambda: storage.require_fit(origin, spec, parts.fingerprint, rows))
        findings.conclude()
        assert parts.model, "or a check has failed"
        assert prompts
        log.info("%s", image.versions())

        if weights and not parts.fingerprint:
            doing(f"Fetching the model {spec.model.name}")
            parts.download()
            if origin:
                storage.require_fit(origin, spec, parts.fingerprint, prompts.fingerprint)
        scorer, commit = Scorer(spec.rewards, frozen.project, frozen.workdir), parts.model.commit
        found = {"data": prompts.fingerprint, "code": scorer.fingerprint, "model": parts.fingerprint or ""}
        identity = resume.identity(spec, found["model"], found["data"])
        return cls(parts.model, prompts, scorer, identity, found | ({"modelCommit": commit} if commit else {}))


def _rewards(spec: TrainingSpec, frozen: Frozen, image: Image, findings: Findings) -> list[RewardFunction]:
    """Those that can be imported. One that fails for a fault that is known already is no further problem."""
    project, functions = (frozen.project or Path()).absolute(), []
    missing = {library.module for library in image.broken}
    for reward in spec.rewards:
        try:
            with chdir(frozen.workdir or project):
                functions.append(RewardFunction.load(reward, project))
        except (UserError, OSError) as error:
            echo = isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name in missing
            if not echo and not (frozen.problems and isinstance(error, Unimportable | OSError)):
                findings.add(error, "spec.rewards")
    return functions


def _table(spec: TrainingSpec, frozen: Frozen) -> Table:
    table = sources.read(spec.data.train, frozen.data)
    require_rows(table, spec.data)
    return table


def _columns(spec: TrainingSpec, table: Table, functions: list[RewardFunction], findings: Findings) -> str | None:
    """Returns that of the prompts."""
    wanted = spec.data.train.columns
    prompt = findings.check(_DATA, lambda: columns.prompt_column(wanted, table.columns))
    answer = findings.check(_DATA, lambda: columns.answer_column(wanted, table.columns))
    for function in functions:
        # A mistyped column of answers is one problem, and not another for each reward that takes it.
        if answer or not wanted.answer or function.name != "math":
            findings.check(
                f"spec.rewards: {function.name}", partial(function.require_fit, table, wanted.answer or answer)
            )
    return prompt


def _prompts(
    spec: TrainingSpec, table: Table | None, column: str | None, parts: ModelParts, findings: Findings
) -> Prompts | None:
    data, tokenizer, prompts = spec.data, parts.tokenizer, None
    if tokenizer is not None:
        findings.check("spec.data.systemPrompt", lambda: require_template(spec.data, tokenizer))
    if not table or not column:
        return None
    if data.train.columns.answer not in (None, *table.columns):  # That is reported, and the prompts do not need it.
        only_prompts = data.train.columns.model_copy(update={"answer": None})
        data = data.model_copy(update={"train": data.train.model_copy(update={"columns": only_prompts})})
    limit = parts.length - spec.rollout.max_new_tokens if parts.length else data.max_prompt_tokens
    if tokenizer is not None:
        prompts = findings.check(_DATA, lambda: Prompts(table, data, tokenizer, limit, spec.training.seed))
    if prompts:
        log.info("%d prompts; %d more were dropped for having over %d tokens", len(prompts), prompts.dropped, limit)
    else:
        findings.check(_DATA, lambda: require_contents(table, column))
    return prompts


def _settings(spec: TrainingSpec, image: Image, findings: Findings) -> None:
    if image.has(TORCH):
        findings.check("spec.checkpoints.best", lambda: _require_metric(spec))
    if image.has(TORCH, RAY):
        findings.check("spec.rollout.weightSync", lambda: _require_sync(spec))
    if image.has(TORCH, TRANSFORMERS, VLLM) and VLLM not in image.deferred:
        for name in spec.rollout.engine_args or ():
            findings.check("spec.rollout.engineArgs", partial(_require_argument, spec, name))


def _require_metric(spec: TrainingSpec) -> None:
    from nrl_trainer.report import METRICS

    if (best := spec.checkpoints.best) and best.metric not in METRICS:
        raise UserError(f"spec.checkpoints.best.metric: no such metric; {suggestion(best.metric, METRICS)}")


def _require_sync(spec: TrainingSpec) -> None:
    from nrl_trainer import sync

    sync.method_for(spec)


def _require_argument(spec: TrainingSpec, name: str) -> None:
    from nrl_trainer.engines.vllm_engine import require_known_arguments

    require_known_arguments(spec.rollout.model_copy(update={"engine_args": {name: None}}))
