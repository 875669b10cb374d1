"""Follows a program of the user's own. The reporter does so on a cluster, and the plugin for a local run.

    $NRL_PROGRESS ──> reports.py ──┬──> program.py ──> metrics_log.py ──> metrics.jsonl
    NeMo-RL's output ──> nemo_rl.py┘         ├───────> reported_checkpoints.py ──> checkpoints.json
                                             └───────> the attempt's summary

Before the program starts, `runner_setup.py` installs the runner that starts it, and writes the runner's config.
"""
