"""Sets an attempt up, the cheapest checks first, and runs it."""

import logging
from importlib.util import find_spec
from pathlib import Path

from nrl_api.assignment import Assignment
from nrl_api.channel import Channel
from nrl_api.errors import UserError
from nrl_api.events import Ended
from nrl_api.run_directory import RunDirectory
from nrl_trainer import loop, placement, resume, workers
from nrl_trainer.data import sources
from nrl_trainer.data.prompts import Prompts
from nrl_trainer.pretrained import Pretrained
from nrl_trainer.report import Report
from nrl_trainer.rewards.scoring import Scorer
from nrl_trainer.run import Run

log = logging.getLogger(__name__)


def attempt(assignment: Assignment, channel: Channel) -> Ended:
    spec, directory = assignment.spec, RunDirectory(Path(assignment.run_directory))
    steps = spec.training.steps
    report = Report(channel, directory, steps)
    if obstacles := spec.obstacles(on_cluster=not assignment.local):
        raise UserError(*obstacles)
    if spec.rollout.engine == "vllm" and not find_spec("vllm"):
        raise UserError("spec.rollout.engine: vllm is not installed here; use transformers")
    directory.require_owner(assignment.name, assignment.uid)
    scorer = Scorer(spec.rewards)

    report.doing(f"Reading the data {spec.data.train.path}")
    table = sources.read(spec.data.train)
    report.doing(f"Fetching the model {spec.model.name}")
    model = Pretrained.open(spec, resume.model_commit(directory, spec))
    limit = model.max_length - spec.rollout.max_new_tokens
    prompts = Prompts(table, spec.data, model.tokenizer, limit, spec.training.seed)
    scorer.require_fit(prompts)
    log.info("%d prompts; %d more were dropped for having over %d tokens", len(prompts), prompts.dropped, limit)

    record = resume.describe(
        assignment, {"data": prompts.fingerprint, "code": scorer.fingerprint, "model": model.commit}
    )
    checkpoint = resume.begin(directory, record)
    report.checkpoints()
    finished = Ended(outcome="Succeeded", message=f"Finished {steps} steps; the model is in {directory.model}")
    if checkpoint and checkpoint.step == steps == directory.exported_step():
        report.position(steps)
        return finished

    with placement.connected(assignment):
        report.doing("Loading the model into the trainer and the engines")
        policy, rollouts = workers.start(spec, model)
        log.info("Computing in %s, with %s generating", policy.precision, spec.rollout.engine)
        run = Run(spec, directory, report, model, prompts, scorer, policy, rollouts)
        if checkpoint:
            run.restore(checkpoint.step, checkpoint.cursor)
        report.position(run.step)
        loop.train(run, lambda: channel.stop_requested)
        if run.step < steps:
            return Ended(outcome="Stopped", message=f"Stopped after step {run.step} of {steps}")
        run.export()
    return finished
