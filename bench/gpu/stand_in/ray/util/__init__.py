"""What the trainer and its tests take from `ray.util`."""

from .placement_group import PlacementGroup


def get_node_ip_address() -> str:
    return "127.0.0.1"


def remove_placement_group(group: PlacementGroup) -> None:
    """A group reserves nothing, so there is nothing to free."""
