"""The parts of an evaluation: its chunks, between which the run can stop, and the recording of its results."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise

from nrl_api.spec.data import EvalSet
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.data.dataset import RowSource
from nrl_trainer.driver.background_evaluation import BackgroundEvaluation
from nrl_trainer.driver.run import Run
from nrl_trainer.experience import Prompt
from nrl_trainer.metrics import definitions
from nrl_trainer.metrics.stopwatch import Stopwatch
from nrl_trainer.rollout.manager import RolloutManager
from nrl_trainer.rollout.sampler import RolloutRequest
from nrl_trainer.samples import SamplingFilter
from nrl_trainer.stored_rollouts.rows import GeneratedRows

log = logging.getLogger(__name__)
_MAX_CHUNK_SIZE = 1024  # In completions, or in rows of demonstrations.


def even_chunks(count: int, max_size: int) -> Iterator[tuple[int, int]]:
    """Returns the bounds of chunks of about equal size.

    A small last chunk would fail the run on one bad row, since errors are tolerated as a share of each chunk.
    """
    num_chunks = math.ceil(count / max_size)
    return pairwise(count * index // num_chunks for index in range(num_chunks + 1))


def rollout_requests(spec: TrainingSpec, eval_set: EvalSet, prompts: RowSource[Prompt]) -> Iterator[RolloutRequest]:
    """Yields a request for each chunk. Every evaluation has the same seeds, so that less of a change is luck."""
    group_size = eval_set.samples or 1
    top_k = spec.rollout.top_k if eval_set.top_k is None else eval_set.top_k
    sampling_filter = SamplingFilter(eval_set.top_p or spec.rollout.top_p or 1.0, top_k or 0)
    for start, end in even_chunks(len(prompts), max(1, _MAX_CHUNK_SIZE // group_size)):
        seed = (spec.training.seed, "eval", start)
        yield RolloutRequest(
            prompts.take(start, end - start),
            group_size,
            seed,
            eval_set.temperature,
            eval_filter=sampling_filter,
            max_new_tokens=eval_set.max_new_tokens,
        )


def supervised_metrics(run: Run, eval_set: EvalSet, stopwatch: Stopwatch) -> dict[str, float]:
    """Returns the loss and the other metrics of SFT or DPO, as means over the set."""
    algorithm = run.spec.algorithm
    rows = run.inputs.data.eval_examples[eval_set.name]
    weighs_tokens = algorithm.name == "sft" and algorithm.aggregation == "token-mean"
    chunk_size = min(_MAX_CHUNK_SIZE, 4 * run.spec.training.batch_size)
    weighted_sums = Counter[str]()
    total_weight = 0
    for start in range(0, len(rows), chunk_size):
        run.watchdog.check()
        examples = rows.take(start, min(chunk_size, len(rows) - start))
        with stopwatch.phase("score"):
            result = run.measure_loss(examples)
        weight = len(examples)
        if weighs_tokens:
            weight = sum(example.samples[0].completion.num_loss_tokens for example in examples)
        metrics = {"loss": result.loss} | result.means
        weighted_sums.update({name: weight * value for name, value in metrics.items()})
        total_weight += weight
    return {name: weighted_sum / total_weight for name, weighted_sum in weighted_sums.items()}


def begin_in_background(run: Run, rollouts: RolloutManager) -> BackgroundEvaluation:
    """Sets the engines, which hold the weights of the last finished step, to work on its evaluation."""
    log.info("Evaluating step %d in the background", run.step)
    requests = (
        (eval_set, request)
        for eval_set in run.spec.data.eval or ()
        for request in rollout_requests(run.spec, eval_set, run.inputs.data.eval_prompts[eval_set.name])
    )
    return BackgroundEvaluation(run.step, requests, rollouts)


def record_from_background(run: Run, ended: BackgroundEvaluation) -> None:
    """Records the completions and the metrics of a background evaluation, unless it was abandoned."""
    if ended.is_abandoned:
        log.warning("Step %d is not evaluated, since all engines with its weights were lost", ended.step)
        return
    metrics_by_set = {}
    for eval_set in run.spec.data.eval or ():
        generated = ended.generated[eval_set.name]
        scored = ended.scored[eval_set.name]
        run.rollout_writer.add(GeneratedRows(ended.step, "eval", generated, scored))
        metrics_by_set[eval_set.name] = definitions.evaluation_metrics(scored, len(generated), eval_set, run.spec)
    record(run, ended.step, metrics_by_set)


def record(run: Run, step: int, metrics_by_set: Mapping[str, Mapping[str, float]]) -> None:
    """Puts an evaluation's results into the run directory, the status, the monitors and the step's checkpoint."""
    metrics = {
        f"eval/{set_name}/{name}": value
        for set_name, set_metrics in metrics_by_set.items()
        for name, value in set_metrics.items()
    }
    run.rollout_writer.flush()  # An evaluation that has its metrics is not repeated.
    run.metrics_writer.add_evaluation(step, metrics)
    run.reporter.evaluation(step, run.metrics_writer.evaluations)
    if run.checkpointer and step:
        run.checkpointer.add_metrics(step, metrics)


def may_make_best_checkpoint(run: Run) -> bool:
    """Whether an evaluation of the last finished step has, or will have, the metric that chooses the best one."""
    metric = run.spec.best_checkpoint.metric
    if run.background_evaluation and run.background_evaluation.step == run.step:
        return metric.startswith("eval/")
    return metric in run.metrics_writer.evaluation(run.step)


def complete_last_checkpoint(run: Run) -> None:
    """Gives the last evaluated checkpoint its results, in case the attempt before this one died before it could."""
    step = run.metrics_writer.last_evaluated_step
    if run.checkpointer and step:
        run.checkpointer.add_metrics(step, run.metrics_writer.evaluation(step))
