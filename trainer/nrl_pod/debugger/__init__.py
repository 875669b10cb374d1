"""Pauses a process at `breakpoint()` or after an exception, until a debugger comes through the pod's door folder."""
