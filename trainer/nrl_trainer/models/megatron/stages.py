"""Divides a model's layers among the stages of a pipeline."""

from itertools import accumulate, pairwise

from nrl_api.spec.parallelism import Parallelism


def layers_by_stage(num_layers: int, layout: Parallelism) -> list[range]:
    """Returns the layers of each stage, virtual ones included. Stage `s` lies on pipeline rank `s % layout.pipeline`.

    Layers that are left over go to the inner stages first, since the outer ones have the embedding and the head.
    """
    size, left_over = divmod(num_layers, layout.stages)
    larger_stages = [*range(1, layout.stages - 1), 0][:left_over]
    sizes = [size + (stage in larger_stages) for stage in range(layout.stages)]
    return [range(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]
