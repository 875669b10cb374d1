"""Talks to the cluster through kubectl: runs, profiles, pods and forwarded ports."""
