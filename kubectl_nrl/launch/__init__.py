"""Starts and controls runs on the cluster, with a snapshot of their local code and data."""
