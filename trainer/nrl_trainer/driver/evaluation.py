"""Divides an evaluation set into chunks, between which the run can stop and within which memory stays bounded."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from nrl_api.spec.data import EvalSet
from nrl_api.spec.training_spec import TrainingSpec
from nrl_trainer.data.dataset import RowSource
from nrl_trainer.driver.run import Run
from nrl_trainer.experience import Prompt
from nrl_trainer.metrics.stopwatch import Stopwatch
from nrl_trainer.rollout.sampler import RolloutRequest
from nrl_trainer.samples import SamplingFilter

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
