"""Where an actor is asked to run."""

from dataclasses import dataclass

from .placement_group import PlacementGroup


@dataclass(frozen=True)
class PlacementGroupSchedulingStrategy:
    """Names the bundle, and so the GPUs, that an actor gets."""

    placement_group: PlacementGroup
    bundle_index: int


class NodeAffinitySchedulingStrategy:
    """Always raises, since there is only one machine."""

    def __init__(self, node: str, soft: bool) -> None:
        raise NotImplementedError("the stand-in for Ray has no pods; leave out spec.cluster.rollout and rewards")
