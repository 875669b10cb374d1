"""Keeps secrets and terminal codes out of logs, records and the status."""
