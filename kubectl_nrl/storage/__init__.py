"""Reads and writes the storage of a run on the cluster, through a pod that can reach it."""
