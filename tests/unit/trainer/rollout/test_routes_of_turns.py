"""The routes of a conversation, of which an engine reports all again in each turn."""

import numpy as np

from nrl_trainer.backends.packed_batch import PackedBatch
from nrl_trainer.rollout.workflows.turn_tree import RecordedTurn, samples_of
from nrl_trainer.samples import Completion, Routes, Sample


def completion(tokens, prompt, expert):
    """Returns a turn in which the engine has sent every token that it read to one expert."""
    routes = np.full((len(prompt) + len(tokens) - 1, 1, 1), expert, dtype=np.uint8)
    return Completion(tokens, [0.0] * len(tokens), loss_mask=[True] * len(tokens), routes=Routes.of(routes))


def test_each_turn_keeps_the_routes_with_which_it_was_sampled():
    first = RecordedTurn(0, 0, [1, 2], completion([3, 4], [1, 2], expert=7), (), None)
    second_prompt = [1, 2, 3, 4, 5]
    second = RecordedTurn(1, 0, second_prompt, completion([6, 7], second_prompt, expert=200), (), None)
    first.children.append(second)
    (both,) = samples_of([first, second])
    demonstration = Sample([8], Completion([9, 10], []))
    packed = PackedBatch.of([both, demonstration], total_multiple=10)
    assert packed.inputs.tolist() == [1, 2, 3, 4, 5, 6, 8, 9, 0, 0]
    assert packed.routes.flatten().tolist() == [7, 7, 7, 200, 200, 200, -1, -1, -1, -1]
