"""The trainer: one loop on Ray, over a training backend and rollout engines."""
