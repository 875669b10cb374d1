"""The operator's I/O: it observes runs, asks `policy` what to do, and does it.

    watches.py      API server ──> cache.py ──┐
    long_polls.py   head pods ────────────────┼──> kube/work_queue.py ──> reconciler.py
    a requeue that a decision asked for ──────┘    (one reconcile at a time for each run)

One reconcile, in `reconciler.py`:

    1. observe    observer.py         The RLRun, its cluster and pods, and its head's reports become an `Observed`.
    2. decide     policy/decide.py    A pure function returns a status, at most one action, and a requeue.
    3. write      status_writer.py    The status is written first, since it is the operator's only state.
    4. act        executor.py         The action goes to the API server or the head pod. It is safe to repeat.

No rule about a run's life is here. Whether a failed run is retried is decided in `policy/retry.py`.
"""
