"""What runs in an environment's pod, or with `--local` in its bubblewrap.

episode worker ──► gateway.py ──► serve.py ─┬─ openenv_server.py
                                            ├─ reasoning_gym_server.py
                                            └─ verifiers_bridge/

The pod begins with only the gateway. The trainer sends it this package, the user's project and the library.
"""
