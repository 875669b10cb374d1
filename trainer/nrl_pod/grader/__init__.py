"""Runs a row's tests on a solution within a sandbox, for the reward `code`.

    the trainer ── the task, on stdin ──► the tests' process ◄── pipes ──► the solution's process
                ◄─ the verdict, on stdout ─┘

Both processes have the same user, and these rules keep the second from the first:

- It is forked before the task is read, so its memory never holds the tests.
- The tests' process is not dumpable, so Linux refuses others its memory, its descriptors and ptrace.
- The tests' process imports nothing from a folder that can be written to.
- Only plain data crosses the pipes (`values.py`). Any other object stays where it is (`peer.py`), and the tests never
  ask one of the solution's whether it equals what they expect (`remote_objects.py`).

Nothing that runs in the solution's process is trusted, since the solution can change all of it.
"""
