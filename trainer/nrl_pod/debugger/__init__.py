"""Pauses a process at `breakpoint()` or after an exception, until a debugger attaches through a socket in the pod.

kubectl nrl debug ── kubectl exec ── __main__ ── Unix socket ── DebugServer ── Console (pdb) or Ide (debugpy)
"""
