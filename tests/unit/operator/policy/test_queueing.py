"""Queues, gangs and side services."""

from dataclasses import replace
from datetime import timedelta

from hypothesis import given
from hypothesis import strategies as st

from nrl_operator.manifests.inputs import Owner
from nrl_operator.policy import services
from nrl_operator.policy.actions import ActionError, RequestSave, ScaleRollout, SyncServices
from nrl_operator.policy.decide import decide
from tests.support.bad_specs.sites import SANDBOX
from tests.support.common import spec
from tests.support.operator.situations import (
    CHECKING,
    CLUSTER,
    CREATE,
    DELETE,
    GONE,
    HEAD,
    NEW,
    PREFLIGHT_POD,
    SILENT,
    STOP,
    SUBMIT,
    WORKER,
    action_type,
    after,
    at,
    decide_with,
    ended,
    expect,
    leaving,
    passed,
    run_up,
)

HELD_BACK = replace(CLUSTER, suspended=True)
UNPLACED = replace(WORKER, scheduled=False, started=False, ready=False, problem="cannot be scheduled: no GPUs")
SERVICE = replace(HEAD, name="run-sandbox-run-1-0", uid="service-1", role="service")
HALF = (HEAD, WORKER, replace(UNPLACED, uid="worker-2"))
TWO = {"trainer": {"replicas": 2}}
DAY = 86400


def creating(**changes):
    return passed(after(replace(NEW, spec=spec(**changes))))


IN_LINE = creating(queue="team", deadlines={"runSeconds": 600})
QUEUED = after(replace(IN_LINE, cluster=HELD_BACK))


def test_a_queued_run_says_why_and_no_deadline_runs():
    expect(QUEUED, {"queue_reason": "no quota", "now": at(DAY)}, "Queued", None, "Waiting in the queue team: no quota")
    assert decide_with(QUEUED, now=at(DAY)).status == QUEUED.status  # And so nothing is written.
    admitted = after(replace(QUEUED, cluster=CLUSTER, now=at(DAY)))
    expect(admitted, {"pods": (HEAD, WORKER), "now": at(DAY + 500)}, "Starting", SUBMIT, "Submitting")
    assert admitted.status.usage.active_seconds == admitted.status.usage.held_seconds == 0


def test_the_start_deadline_leaves_out_the_queue():
    admitted = after(replace(after(replace(creating(queue="team"), cluster=HELD_BACK)), cluster=CLUSTER, now=at(DAY)))
    assert [decide_with(admitted, now=at(DAY + seconds)).status.phase for seconds in (3600, 3601)] == [
        "Pending",
        "Failed",
    ]


def test_a_run_that_is_admitted_again_and_again_but_never_placed_fails():
    run = creating(queue="team")
    for day in (0, 1):
        run = after(replace(run, cluster=HELD_BACK, now=at(day * (DAY + 2000))))
        run = after(replace(run, cluster=CLUSTER, now=at(day * (DAY + 2000) + DAY)))
    assert [decide_with(run, now=at(2 * DAY + seconds)).status.phase for seconds in (3600, 3601)] == [
        "Pending",
        "Failed",
    ]


def test_a_queued_run_can_be_stopped():
    expect(QUEUED, {"spec": spec(queue="team", suspend=True)}, "Suspending", DELETE, "Stopped before training")


def test_a_preemption_saves_and_waits_in_line_with_no_retry_spent():
    running = run_up(creating(queue="team", retries={"infrastructure": 0}))
    told = replace(running, cluster=HELD_BACK, pods=(leaving(HEAD), leaving(WORKER)))
    assert action_type(decide(told)) is STOP
    waiting = after(after(after(replace(after(told), **ended("Stopped")), pods=(), **SILENT)))
    assert waiting.status.phase == "Queued"
    assert waiting.status.retries.infrastructure == 0
    assert action_type(decide(waiting)) is None
    assert [(attempt.cause, attempt.cluster) for attempt in waiting.status.attempts] == [("Preempted", 1), (None, 1)]


def test_a_gang_scheduler_that_holds_all_pods_back_is_a_queue():
    pods = tuple(replace(UNPLACED, role=role, custom_scheduler=True) for role in ("head", "trainer"))
    expect(IN_LINE, {"cluster": CLUSTER, "pods": pods}, "Queued", None, "no GPUs")
    ordinary = tuple(replace(pod, custom_scheduler=False) for pod in pods)
    expect(IN_LINE, {"cluster": CLUSTER, "pods": ordinary}, "Pending", None, "no GPUs")


def test_a_run_with_a_queue_is_never_scaled():
    running = run_up(
        creating(queue="team", cluster={"rollout": {}}), pods=(HEAD, WORKER, replace(WORKER, role="rollout"))
    )
    assert action_type(decide_with(running, cluster=replace(CLUSTER, rollout_replicas=3))) is None
    by_default = decide_with(
        run_up(creating(cluster={"rollout": {}}), pods=running.pods),
        cluster=replace(CLUSTER, rollout_replicas=3, queue="default"),
    )
    assert action_type(by_default) is None
    assert by_default.status.queue == "default"


@given(st.uuids())
def test_part_of_a_gang_is_given_back_and_asked_for_again(uid):
    cluster = replace(CLUSTER, run_uid=str(uid))
    partial = after(replace(creating(cluster=TWO), owner=Owner("ns", "run", str(uid)), cluster=cluster, pods=HALF))
    assert action_type(decide_with(partial, now=at(599))) is None
    expect(partial, {"now": at(900)}, "Pending", DELETE, "Gave back its pods")
    resting = after(replace(partial, now=at(900)))
    assert [action_type(decide_with(resting, now=at(950))), action_type(decide_with(resting, now=at(909), **GONE))] == [
        DELETE,
        None,
    ]
    again = after(replace(resting, now=at(950), **GONE))
    assert action_type(decide(again)) == CREATE
    assert len(again.status.attempts) == 1
    assert again.status.retries is None


def test_a_run_that_a_queue_has_admitted_waits_an_hour_before_it_gives_back():
    by_gang_scheduler = tuple(replace(pod, custom_scheduler=True) for pod in HALF)
    for cluster, pods in ((replace(CLUSTER, admitted=True), HALF), (CLUSTER, by_gang_scheduler)):
        partial = after(replace(creating(cluster=TWO, queue="team"), cluster=cluster, pods=pods))
        expect(partial, {"now": at(3599)}, "Pending", None, "no GPUs")
        expect(partial, {"now": at(5400)}, "Pending", DELETE, "Gave back its pods")


def test_a_run_that_fits_nowhere_rests_ever_longer_and_never_fails():
    run = creating(cluster=TWO)
    rests = []
    for _ in range(12):
        partial = after(replace(run, cluster=CLUSTER, pods=HALF))
        resting = after(replace(partial, now=partial.now + timedelta(seconds=900)), **GONE)
        rests.append((resting.open_attempt.rests_until - resting.now).total_seconds())
        run = after(after(replace(resting, now=resting.open_attempt.rests_until)))
    assert rests[0] <= 40
    assert all(1280 <= seconds <= 5120 for seconds in rests[7:])
    assert run.status.phase == "Pending"


def test_a_queue_that_nothing_serves_does_not_prevent_giving_back():
    partial = after(replace(creating(cluster=TWO, queue="team"), cluster=CLUSTER, pods=HALF))
    expect(partial, {"now": at(900)}, "Pending", DELETE, "Gave back its pods")


def test_a_preflight_that_kueue_holds_back_is_queued():
    gated = replace(
        PREFLIGHT_POD, scheduled=False, started=False, gated_in="default", problem="cannot be scheduled: gates"
    )
    queued = after(replace(CHECKING, preflights=(gated,)))
    seen = {"now": at(DAY), "queue_reason": "no quota"}
    expect(queued, seen, "Queued", None, "The preflight pod is waiting in the queue default: no quota")
    admitted = after(replace(queued, preflights=(PREFLIGHT_POD,), now=at(DAY)))
    expect(admitted, {"now": at(DAY + 3600)}, "Pending", None, "Checking the run")


def test_two_runs_seldom_give_back_together():
    def moment(uid):
        world = {"owner": Owner("ns", "run", uid), "cluster": replace(CLUSTER, run_uid=uid), "pods": HALF}
        partial = after(replace(creating(cluster=TWO), **world))
        return next(seconds for seconds in range(600, 910, 10) if action_type(decide_with(partial, now=at(seconds))))

    assert len({moment(str(number)) for number in range(8)}) >= 5


def test_workers_that_are_all_placed_or_all_unplaced_stay():
    for pods in ((HEAD, replace(WORKER, ready=False)), (HEAD, UNPLACED)):
        assert action_type(decide_with(after(replace(creating(), cluster=CLUSTER, pods=pods)), now=at(3000))) is None


def test_the_job_waits_for_its_services():
    ready = replace(creating(services=[SANDBOX]), cluster=CLUSTER, pods=(HEAD, WORKER))
    assert action_type(decide(ready)) == SyncServices
    assert services.missing_pods(ready) == [SERVICE.name]
    expect(ready, {"pods": (HEAD, WORKER, replace(SERVICE, ready=False))}, "Starting", None, "2 of 3 are ready")
    expect(ready, {"pods": (HEAD, WORKER, SERVICE)}, "Starting", SUBMIT, "Submitting")
    refused = after(replace(ready, action_error=ActionError("exceeded quota", permanent=False)), action_error=None)
    expect(refused, {}, "Pending", SyncServices, "exceeded quota")


def test_a_lost_service_is_replaced_while_training_goes_on():
    running = run_up(creating(services=[SANDBOX]), pods=(HEAD, WORKER, SERVICE))
    for pods in ((HEAD, WORKER), (HEAD, WORKER, replace(SERVICE, ended=True))):
        expect(running, {"pods": pods}, "Running", SyncServices, "Training")
    refused = after(
        replace(running, pods=(HEAD, WORKER), action_error=ActionError("exceeded quota", False)), action_error=None
    )
    expect(refused, {"save_request": "now"}, "Running", RequestSave, "exceeded quota")
    expect(refused, {"pods": running.pods}, "Running", None, "Training")


def test_a_queued_run_has_no_services():
    queued = replace(creating(queue="team", services=[SANDBOX]), cluster=HELD_BACK)
    assert action_type(decide(queued)) is None
    assert services.surplus_pods(replace(queued, pods=(SERVICE, leaving(HEAD)))) == []
    assert services.surplus_pods(replace(queued, pods=(SERVICE,))) == [SERVICE]


def test_a_live_run_is_not_scaled_past_the_limit_on_its_pods_size():
    env = [{"name": f"TEXT_{number}", "value": "x" * 30_000} for number in range(4)]
    running = run_up(creating(cluster={"rollout": {}}, env=env), pods=(HEAD, WORKER, replace(WORKER, role="rollout")))
    for replicas, action, words in ((2, ScaleRollout, "Training"), (1024, None, "Training. Not scaled: spec")):
        scaled = spec(cluster={"rollout": {"replicas": replicas}}, env=env)
        expect(running, {"spec": scaled, "cluster": replace(CLUSTER, rollout_replicas=1)}, "Running", action, words)
