"""The operator's decisions, as pure functions. Nothing here does I/O or reads a clock.

    Observed ──> decide ──> Decision(status, action, requeue)

`controller` gathers an `Observed`, calls `decide.decide`, writes the status and then executes the action. The status
is the operator's only state, so it may die between any two of these steps. `decide` goes by the stage of the run's
last attempt (`stages.py`):

    no attempt, ENDED                     decide.py, start_attempt.py    Begin an attempt, or stay suspended.
    PROVISIONING, QUEUED, GANG_BACKOFF    provisioning.py, queueing.py   Preflight, create the cluster, wait for pods.
    SUBMITTING, LOADING, TRAINING,        running.py                     Submit the job, follow it, ask it to save
      STOPPING                                                           or to stop.
    AWAITING_RETRY                        start_attempt.py               Wait out the backoff, and begin again.

Before its first attempt a run may wait for another (`source_run.py`), and before any for its turn (`sweeps.py`).
`reopening.py` says which edits resume a run that has ended.

A failure goes through three files:

    failure_detection.py    Has the attempt ended, and with which cause?
    finish_attempt.py       Records that, and asks retry.py what follows.
    retry.py                Decides whether to retry, and after how long.

`dead_nodes.py` says when a node's pods count as lost before Kubernetes has evicted them.
`status.py` builds each status, `actions.py` lists all that the operator can do, and `housekeeping.py` has the
actions that are due at any stage.
"""
