"""Everything that can be found wrong with a run before it has any worker, the cheapest checks first."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from nrl_api.base import Json
from nrl_api.errors import UserError, suggestion
from nrl_api.run_directory import RunDirectory
from nrl_api.spec import TrainingSpec
from nrl_trainer import layout, resume, sync
from nrl_trainer.data import sources
from nrl_trainer.data.prompts import Prompts
from nrl_trainer.engines.vllm_engine import require_known_arguments
from nrl_trainer.frozen import Frozen
from nrl_trainer.pretrained import Pretrained
from nrl_trainer.report import METRICS
from nrl_trainer.rewards.scoring import Scorer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    model: Pretrained
    prompts: Prompts
    scorer: Scorer
    identity: Json
    fingerprints: dict[str, str]

    @classmethod
    def open(
        cls, spec: TrainingSpec, directory: RunDirectory, frozen: Frozen, doing: Callable[[str], None]
    ) -> "Inputs":
        if problems := layout.library_problems(spec):
            raise UserError(*problems)
        sync.method_for(spec)
        if (best := spec.checkpoints.best) and best.metric not in METRICS:
            raise UserError(f"spec.checkpoints.best.metric: no such metric; {suggestion(best.metric, METRICS)}")
        scorer = Scorer(spec.rewards, frozen.project)
        origin = next(resume.origins(directory, spec), None)

        doing(f"Reading the data {spec.data.train.path}")
        table = sources.read(spec.data.train, frozen.data)
        doing(f"Fetching the model {spec.model.name}")
        model = Pretrained.open(spec, resume.model_commit(origin, spec))
        limit = model.max_length - spec.rollout.max_new_tokens
        prompts = Prompts(table, spec.data, model.tokenizer, limit, spec.training.seed)
        scorer.require_fit(prompts)
        log.info("%d prompts; %d more were dropped for having over %d tokens", len(prompts), prompts.dropped, limit)
        if spec.rollout.engine_args:
            require_known_arguments(spec.rollout)
        found = {"data": prompts.fingerprint, "code": scorer.fingerprint, "model": model.fingerprint()}
        identity = resume.identity(spec, found["model"], found["data"])
        if origin:
            resume.require_fit(origin, identity, spec.training.steps)
        return cls(model, prompts, scorer, identity, found | ({"modelCommit": model.commit} if model.commit else {}))
