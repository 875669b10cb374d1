"""Sets an attempt up, and runs it."""

import logging
from pathlib import Path

from nrl_api.assignment import Assignment
from nrl_api.channel import Channel
from nrl_api.events import Ended
from nrl_api.run_directory import RunDirectory
from nrl_trainer import loop, placement, rehearsal, resume, workers
from nrl_trainer.checks import Inputs
from nrl_trainer.report import Report
from nrl_trainer.run import Run

log = logging.getLogger(__name__)


def attempt(assignment: Assignment, channel: Channel) -> Ended:
    if assignment.purpose == "rehearsal":
        small = rehearsal.shrink(assignment.spec, Path(assignment.channel, "model"))
        assignment = assignment.model_copy(update={"spec": small})
    spec, directory = assignment.spec, RunDirectory(Path(assignment.run_directory))
    steps = spec.training.steps
    report = Report(channel, directory, steps)
    directory.require_owner(assignment.name, assignment.uid)
    inputs = Inputs.open(spec, directory, report.doing)
    fingerprints = {"data": inputs.prompts.fingerprint, "code": inputs.scorer.fingerprint, "model": inputs.model.commit}
    record = resume.describe(assignment, fingerprints)
    checkpoint = resume.starting_point(directory, record)
    if assignment.purpose == "preflight":
        return Ended(outcome="Succeeded", message="The preflight found nothing wrong")

    resume.begin(directory, record, checkpoint)
    report.checkpoints()
    finished = Ended(outcome="Succeeded", message=f"Finished {steps} steps; the model is in {directory.model}")
    if checkpoint and checkpoint.step == steps == directory.exported_step():
        report.position(steps)
        return finished

    with placement.connected(assignment):
        report.doing("Loading the model into the trainer and the engines")
        policy, rollouts, weights = workers.start(spec, inputs.model, directory.sync)
        log.info(
            "%s computes in %s and %s generates; weights go by %s, in buckets of up to %.1f MiB",
            *(spec.training.backend, policy.config.precision, spec.rollout.engine, weights.method),
            max(bucket.size for bucket in weights.buckets) / 2**20,
        )
        run = Run(spec, directory, report, inputs.model, inputs.prompts, inputs.scorer, policy, rollouts, weights)
        if checkpoint:
            run.restore(checkpoint.step, checkpoint.cursor)
        report.position(run.step)
        loop.train(run, lambda: channel.stop_requested)
        if run.step < steps:
            return Ended(outcome="Stopped", message=f"Stopped after step {run.step} of {steps}")
        run.export()
        return rehearsal.verdict(run) if assignment.purpose == "rehearsal" else finished
