"""Follows a program of the user's own. The reporter does so on a cluster, and the plugin for a local run."""
