"""Placement groups on one machine, which are ready at once."""

from concurrent.futures import Future


class PlacementGroup:
    def ready(self) -> Future[bool]:
        answer = Future[bool]()
        answer.set_result(True)
        return answer


def placement_group(bundles: list[dict[str, float]], strategy: str) -> PlacementGroup:
    return PlacementGroup()
