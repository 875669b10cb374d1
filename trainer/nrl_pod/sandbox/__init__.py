"""The agent that runs commands in a sandbox. It needs only Python 3.8's library, and imports only from this folder.

    client ── one connection, which is the lease ── server ── lease ─┬─ commands   start programs, collect their output
                                                      │              ├─ files      read and write
                                                      │              ├─ tunnel     loopback connections to the client
                                                      │              └─ watchdog   enforces the limits
                                                      └─ reset, between leases

The agent is process 1, and has the same user as the programs. It has one thread, so that `syscall_filter` can protect
it by that number alone, and nothing that a program does may block that thread.
"""
