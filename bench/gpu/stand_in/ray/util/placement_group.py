"""Placement groups on one machine, which are ready at once."""

from concurrent.futures import Future


class PlacementGroup:
    """A group that reserves nothing."""

    def ready(self) -> Future[bool]:
        future = Future[bool]()
        future.set_result(True)
        return future


def placement_group(bundles: list[dict[str, float]], strategy: str) -> PlacementGroup:
    return PlacementGroup()
