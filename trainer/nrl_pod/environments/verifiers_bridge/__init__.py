"""Runs verifiers' episodes for an episode worker, which opens one connection for each.

episode worker ◄──► server.py ─► Env.run_episode ─► its harness ─► its interception server ─► model_relay.py
      ▲                                  │                                                          │
      ├───── commands and files ── runtimes.py                                                      │
      └───── the model's turns ─────────────────────────────────────────────────────────────────────┘

It replaces parts of verifiers that are not public, so it takes exactly one version.
"""
