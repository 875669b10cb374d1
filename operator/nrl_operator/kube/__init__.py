"""Kubernetes plumbing that knows nothing of a run's life: the API client, leader election and the work queue."""
