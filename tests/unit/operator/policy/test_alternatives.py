"""A run moves on to other hardware when its trainer pods get no nodes."""

from dataclasses import replace

from tests.support.common import spec
from tests.support.operator.situations import (
    CHECK,
    CLUSTER,
    CREATE,
    DELETE,
    GONE,
    HEAD,
    NEW,
    SILENT,
    SUBMIT,
    WORKER,
    action_type,
    after,
    at,
    decide_with,
    ended,
    passed,
    run_up,
)

ALTERNATIVES = [{"gpuType": "NVIDIA-H200", "gpus": 4}, {"replicas": 2, "gpus": 4}]
TRAINER = {"gpus": 8, "gpuType": "NVIDIA-H100", "alternatives": ALTERNATIVES, "waitSeconds": 100}
SPEC = spec(cluster={"trainer": TRAINER}, training={"batchSize": 8}, retries={"infrastructure": 0})
UNPLACED = replace(WORKER, scheduled=False, started=False, ready=False, problem="no node fits")


def waiting(observed, seconds, **world):
    """Returns the run once it has seen, at that time, that its trainer pod has no node."""
    observed = passed(replace(observed, now=at(seconds)))
    cluster = replace(CLUSTER, attempt=str(observed.open_attempt.cluster))
    return after(replace(observed, **{"cluster": cluster, "pods": (HEAD, UNPLACED)} | world))


def next_attempt(observed, seconds):
    """Returns the run once the attempt that has waited until then has given way to the next."""
    given_up = after(replace(observed, now=at(seconds)))
    assert action_type(decide_with(given_up)) == DELETE
    assert action_type(decide_with(given_up, **GONE)) == CHECK
    return after(replace(given_up, **GONE))


FIRST = waiting(after(replace(NEW, spec=SPEC)), 0)
SECOND = next_attempt(FIRST, 100)


def test_the_first_choice_is_waited_for_until_its_time_is_up():
    assert decide_with(FIRST, now=at(99)).status.attempts[-1].outcome is None
    attempt = decide_with(FIRST, now=at(100)).status.attempts[-1]
    assert attempt.cause == "HardwareUnavailable"
    assert attempt.message == (
        "The trainer did not get its first choice (1 pod of 8 NVIDIA-H100 GPUs) within 100 s, "
        "so the run asks for alternatives[0] (1 pod of 4 NVIDIA-H200 GPUs)"
    )


def test_pods_that_have_nodes_are_kept_however_long_their_image_takes():
    pulling = replace(WORKER, started=False, ready=False)
    assert decide_with(FIRST, now=at(500), pods=(HEAD, pulling)).status.attempts[-1].outcome is None


def test_a_wait_in_a_queue_counts_too():
    queued = waiting(after(replace(NEW, spec=SPEC)), 0, cluster=replace(CLUSTER, suspended=True), pods=())
    assert queued.status.phase == "Queued"
    assert decide_with(queued, now=at(100)).status.attempts[-1].cause == "HardwareUnavailable"


def test_the_preflight_the_cluster_and_the_job_all_get_the_alternative():
    assert SECOND.status.phase == "Pending"
    checking = decide_with(SECOND)
    creating = decide_with(passed(SECOND))
    submitting = decide_with(passed(SECOND), cluster=replace(CLUSTER, attempt="2"), pods=(HEAD, WORKER))
    assert list(map(action_type, (checking, creating, submitting))) == [CHECK, CREATE, SUBMIT]
    for decision in (checking, creating, submitting):
        trainer = decision.action.spec.cluster.trainer
        assert (trainer.gpus, trainer.gpu_type, trainer.alternatives) == (4, "NVIDIA-H200", None)
    assert run_up(SECOND).status.phase == "Running"


def test_the_job_waits_for_all_pods_of_the_alternative_and_the_choices_go_round():
    third = next_attempt(waiting(SECOND, 200), 300)
    assert third.open_attempt.alternative == 1
    half_placed = waiting(third, 400, pods=(HEAD, WORKER))
    assert not half_placed.open_attempt.head
    assert next_attempt(half_placed, 500).open_attempt.alternative is None


def test_after_a_preemption_it_waits_for_the_same_hardware_first_and_then_moves_on():
    preempted = after(replace(run_up(SECOND), now=at(1000), **ended("Stopped")))
    restarted = after(replace(preempted, pods=(), **SILENT))
    assert restarted.open_attempt.alternative == 0
    moved = next_attempt(waiting(restarted, 1000), 1100)
    assert moved.open_attempt.alternative == 1
    assert moved.status.phase == "Recovering"
