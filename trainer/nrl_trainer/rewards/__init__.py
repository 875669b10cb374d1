"""From replies to rewards."""
