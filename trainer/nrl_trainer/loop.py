"""The training loop, for every algorithm and mode. All of it runs in the driver's main thread.

    prompts ──> engines ──> rewards ──> advantages ──> train workers ──> checkpoint
                   ^      (or a buffer, or demonstrations)    │
                   └──────────────── weights ─────────────────┘

With `rollout.maxStaleness`, the engines work on later steps' prompts and on evaluations while the train workers learn.
A mode leaves out what it has no part for: `generate` has no learner, and SFT has no rollouts. A request to stop raises
`Interrupted` from `watchdog.check`, and `attempt.py` then saves the last finished step.
"""

import time

from nrl_trainer.buffers.opening import require_comparable
from nrl_trainer.driver import evaluation
from nrl_trainer.driver.batches import Batch, BatchBuilder, read_demonstrations
from nrl_trainer.driver.run import Run
from nrl_trainer.driver.streaming import RolloutStream, Round
from nrl_trainer.experience import Group
from nrl_trainer.metrics import definitions
from nrl_trainer.metrics.stopwatch import Stopwatch
from nrl_trainer.rollout.manager import RolloutManager
from nrl_trainer.rollout.sampler import RolloutRequest
from nrl_trainer.stored_rollouts.rows import GeneratedRows

_BUFFER_POLL_SECONDS = 1
_STREAM_POLL_SECONDS = 0.05


def train(run: Run) -> None:
    """Takes all of the run's remaining steps."""
    stopwatch = run.time_next_step()
    evaluation.complete_last_checkpoint(run)
    evaluate_if_due(run, stopwatch)
    while run.step < run.total_steps:
        run.watchdog.check()
        with run.trace_if_due():
            if run.schedule.is_supervised(run.step + 1):
                with stopwatch.phase("read"):
                    batch = read_demonstrations(run.inputs, run.state)
            elif run.rollouts and run.inputs.data.prompts:
                batch = generate_batch(run, run.rollouts, stopwatch)
                run.write_to_buffer(batch, stopwatch)
            else:
                batch = read_buffer(run, stopwatch)
            result = run.learn(batch, stopwatch)  # Advantages, forward and backward passes, and optimizer steps.
        run.finish_step(batch, result, stopwatch)
        run.raise_error_of_rollouts()

        stopwatch = run.time_next_step()
        run.wait_for_save_before_offloading(stopwatch)
        evaluate_if_due(run, stopwatch)
        save_if_due(run, stopwatch)


def generate_batch(run: Run, rollouts: RolloutManager, stopwatch: Stopwatch) -> Batch:
    """Returns the next step's scored groups. Dynamic sampling may take several rounds to fill the batch."""
    version = run.step if run.spec.learns else 0
    builder = BatchBuilder(run.inputs, run.state)
    while builder.needs_groups:
        sync_weights(run, rollouts, version, stopwatch)
        if run.stream:
            with stopwatch.phase("generate"):
                run.stream.top_up(builder, version, run.total_steps)
            streamed = wait_for_round(run, rollouts, run.stream, stopwatch)
            builder.add(streamed.scored, streamed.generated, streamed.positions)
            continue
        with stopwatch.phase("generate"):
            request = builder.next_request()
            rollouts.submit(request)
            groups = wait_for_rollouts(run, rollouts, request, version)
        builder.add(score(run, rollouts, request, groups, version, stopwatch), generated=groups)
    return builder.build()


def sync_weights(run: Run, rollouts: RolloutManager, version: int, stopwatch: Stopwatch) -> None:
    """Gives the engines newer weights if that is due. For an evaluation it is put off, as far as staleness allows."""
    if version - rollouts.weight_version > run.spec.rollout.max_staleness and run.background_evaluation:
        with stopwatch.between_steps("evaluate"):
            finish_background_evaluation(run)
    with stopwatch.phase("sync"):
        if run.background_evaluation and run.background_evaluation.needs_weights:
            rollouts.replace_lost_engines(version)
        else:
            rollouts.update_weights(version)


def wait_for_round(run: Run, rollouts: RolloutManager, stream: RolloutStream, stopwatch: Stopwatch) -> Round:
    """Returns the oldest finished groups. It scores each group as it ends, while the engines work on the others."""
    while True:
        with stopwatch.phase("generate"):
            if ready := stream.take_round(run.step):
                return ready
            while not stream.has_unscored_groups:
                serve_while_waiting(run, rollouts, run.step, has_advanced=run.collect_rollouts(_STREAM_POLL_SECONDS))
        with stopwatch.phase("score"), run.watchdog.interruptible():
            stream.score(run.trainer_state(run.step))


def score(
    run: Run, rollouts: RolloutManager, request: RolloutRequest, groups: list[Group], version: int, stopwatch: Stopwatch
) -> list[Group]:
    """Returns the groups with their rewards, and without what could not be scored."""
    with stopwatch.phase("score"), run.watchdog.interruptible():
        return rollouts.score(request, groups, run.trainer_state(version))


def wait_for_rollouts(run: Run, rollouts: RolloutManager, request: RolloutRequest, version: int) -> list[Group]:
    """Returns a request's groups, once all are there."""
    while True:
        progress = rollouts.poll(request, version)
        if progress.groups is not None:
            return progress.groups
        serve_while_waiting(run, rollouts, version, has_advanced=progress.advanced)


def serve_while_waiting(run: Run, rollouts: RolloutManager, version: int, *, has_advanced: bool) -> None:
    """Does what cannot wait for the rollouts: a stop, a save that a user asks for, and replacing engines."""
    if has_advanced:
        run.watchdog.advance()
    run.watchdog.check()
    run.save_if_requested()
    rollouts.replace_lost_engines(version)


def read_buffer(run: Run, stopwatch: Stopwatch) -> Batch:
    """Returns the next step's groups from the buffer, and waits for the run that writes them if it is behind."""
    buffer = run.inputs.buffer
    assert buffer, "the mode learn needs one"
    builder = BatchBuilder(run.inputs, run.state)
    has_waited = False
    while builder.needs_groups:
        with stopwatch.phase("read"):
            while (groups := buffer.take(builder.cursor, run.spec.round_size)) is None:
                if not has_waited:
                    run.reporter.set_message(f"Waiting for the buffer to hold the batch of step {run.step + 1}")
                    has_waited = True
                run.watchdog.check()
                run.save_if_requested()
                advance_background_evaluation(run)
                time.sleep(_BUFFER_POLL_SECONDS)
        require_comparable(groups, run.spec.algorithm)
        builder.add(groups)
    return builder.build()


def evaluate_if_due(run: Run, stopwatch: Stopwatch) -> None:
    """Evaluates the last finished step, or begins to, if it is due. One that a stop cut short is due again."""
    if not run.spec.data.eval:
        return
    with stopwatch.between_steps("evaluate"):  # Also if none is due, so that every step has the metric.
        is_due = run.schedule.evaluates(run.state)
        if is_due or run.step == run.total_steps:
            finish_background_evaluation(run)
        advance_background_evaluation(run)
        if run.background_evaluation or run.metrics_writer.evaluation(run.step):
            return
        if not is_due and not run.schedule.is_evaluation_overdue(run.step, run.metrics_writer.last_evaluated_step):
            return
        if run.rollouts and run.schedule.evaluates_in_background(run.state):
            run.watchdog.advance(f"syncing weights for the evaluation of step {run.step}")
            run.rollouts.update_weights(run.step, allow_stale=False)
            run.background_evaluation = evaluation.begin_in_background(run, run.rollouts)
        else:
            evaluate(run, run.step)


def evaluate(run: Run, step: int) -> None:
    """Measures the trainer's weights on each evaluation set, and records the results as those of `step`."""
    run.reporter.evaluating(step)
    metrics_by_set = {}
    for eval_set in run.spec.data.eval or ():
        stopwatch = Stopwatch(run.watchdog.advance, f"the evaluation of step {step} on {eval_set.name}")
        if run.rollouts:
            prompts = run.inputs.data.eval_prompts[eval_set.name]
            groups = []
            num_generated = 0
            for request in evaluation.rollout_requests(run.spec, eval_set, prompts):
                generated = generate_with_newest_weights(run, run.rollouts, request, step, stopwatch)
                scored = score(run, run.rollouts, request, generated, step, stopwatch)
                run.rollout_writer.add(GeneratedRows(step, "eval", generated, scored, first_group_index=num_generated))
                num_generated += len(generated)
                groups += scored
            metrics_by_set[eval_set.name] = definitions.evaluation_metrics(groups, len(prompts), eval_set, run.spec)
        else:
            metrics_by_set[eval_set.name] = evaluation.supervised_metrics(run, eval_set, stopwatch)
    if run.rollouts:
        run.rollouts.offload_engines()
    evaluation.record(run, step, metrics_by_set)


def finish_background_evaluation(run: Run) -> None:
    """Waits for the one under way, if there is one, and records its results."""
    if run.background_evaluation:
        run.watchdog.advance(f"generating for the evaluation of step {run.background_evaluation.step}")
    while run.background_evaluation:
        run.watchdog.check()
        run.save_if_requested()
        advance_background_evaluation(run, _STREAM_POLL_SECONDS)


def advance_background_evaluation(run: Run, seconds: float = 0) -> None:
    """Scores what the one under way has generated after up to `seconds`, and records its results if it has ended."""
    under_way = run.background_evaluation
    if not (under_way and run.rollouts):
        return
    if run.collect_rollouts(seconds):
        run.watchdog.advance(f"generating for the evaluation of step {under_way.step}")
    if under_way.is_generating:
        run.rollouts.replace_lost_engines(run.step)
    while under_way.has_unscored_chunks:
        run.watchdog.advance(f"scoring for the evaluation of step {under_way.step}")
        with run.watchdog.interruptible():
            under_way.score_next_chunk(run.trainer_state(under_way.step))
    if not under_way.is_generating:
        evaluation.record_from_background(run, under_way)
        run.background_evaluation = None


def generate_with_newest_weights(
    run: Run, rollouts: RolloutManager, request: RolloutRequest, version: int, stopwatch: Stopwatch
) -> list[Group]:
    """Returns groups that measure the trainer's weights, and are not learned from."""
    with stopwatch.phase("sync"):
        rollouts.update_weights(version, allow_stale=False)
    with stopwatch.phase("generate"):
        rollouts.submit(request)
        return wait_for_rollouts(run, rollouts, request, version)


def save_if_due(run: Run, stopwatch: Stopwatch) -> None:
    """Begins a checkpoint of the last finished step if one is due or requested. The last step's is waited for."""
    checkpointer = run.checkpointer
    if not checkpointer:
        return
    with stopwatch.between_steps("save"):
        checkpointer.poll()
        may_be_best = evaluation.may_make_best_checkpoint(run)
        guards_long_step = run.schedule.next_step_needs_checkpoint(run.step, run.metrics_writer.rows[-1])
        if checkpointer.is_requested(run.step) or checkpointer.is_due(run.step) or may_be_best or guards_long_step:
            run.save(wait=run.step == run.total_steps)
    checkpointer.give_up_if_hopeless(run.spec.deadlines.stall_seconds)
