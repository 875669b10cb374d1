"""Pods that will never come up, and a reporter that keeps dying."""

from dataclasses import replace

import pytest

from nrl_api.protocol.events import AttemptSummary
from nrl_operator.policy.decide import decide
from nrl_operator.policy.pod_state import ContainerExit
from tests.support.operator.situations import (
    CLUSTER,
    CREATING,
    DELETE,
    ENDED,
    HEAD,
    RECOVERING,
    RUNNING,
    STOPPING,
    WORKER,
    action_type,
    after,
    at,
    expect,
    run_up,
)

STARTING = replace(CREATING, cluster=CLUSTER)
CLAIMS = frozenset({"team"})
HOLDER = replace(HEAD, claims=CLAIMS)
UNSTARTED = replace(WORKER, started=False, ready=False, claims=CLAIMS)
ONE_POD_ONLY = "cannot be scheduled: 2 node has pod using PersistentVolumeClaim with ReadWriteOncePod access mode"
ATTACHED = [
    'w: Multi-Attach error for volume "v" Volume is already used by pod(s) h',
    'w: Waiting for detach for volume "v" Volume is already exclusively attached to one node',
]
NO_REPORTER = {
    "pods": (replace(HEAD, ready=False, reporter_crash=ContainerExit(137, "OOMKilled", "")), WORKER),
    "summary": None,
}


@pytest.mark.parametrize("warning", ATTACHED)
def test_a_claim_for_one_node_fails_the_run_at_once(warning):
    seen = {"pods": (HOLDER, UNSTARTED), "warning": warning}
    expect(STARTING, seen, "Failed", DELETE, "cannot share the claim team with the head pod; use a ReadWriteMany")


def test_a_claim_for_one_pod_fails_the_run_at_once():
    unplaced = replace(UNSTARTED, scheduled=False, problem=ONE_POD_ONLY)
    expect(STARTING, {"pods": (HOLDER, unplaced)}, "Failed", DELETE, "use a ReadWriteMany claim")


@pytest.mark.parametrize(
    "pods",
    [
        (replace(HOLDER, started=False, ready=False), UNSTARTED),
        (HOLDER, replace(UNSTARTED, claims=CLAIMS | {"scratch"})),
    ],
    ids=["held by the preflight's node", "perhaps another claim"],
)
def test_a_volume_that_may_only_be_detaching_is_waited_for(pods):
    expect(STARTING, {"pods": pods, "warning": ATTACHED[1]}, "Starting", None, "Waiting for detach")


def test_a_run_that_has_trained_on_such_a_claim_gets_new_pods():
    restarting = after(RECOVERING)
    recovering = after(replace(restarting, pods=(HOLDER, UNSTARTED), warning=ATTACHED[0]))
    assert recovering.status.phase == "Recovering"
    assert action_type(decide(recovering)) is DELETE


@pytest.mark.parametrize(
    ("seconds", "worker", "phase", "action"),
    [(599, WORKER, "Starting", None), (600, UNSTARTED, "Starting", None), (600, WORKER, "Failed", DELETE)],
    ids=["too early", "another pod pulls its image", "ten minutes"],
)
def test_an_init_container_that_keeps_failing_ends_the_start_with_its_words(seconds, worker, phase, action):
    failing = replace(HEAD, ready=False, scheduled_at=at(0), init_failures=5, problem="cannot reach the license server")
    expect(STARTING, {"pods": (failing, worker), "now": at(seconds)}, phase, action, "cannot reach the license server")


def test_a_dying_reporter_is_shown_and_training_goes_on():
    expect(RUNNING, NO_REPORTER, "Running", None, "The reporter in the head pod h keeps running out of memory")


def test_a_stop_does_not_wait_for_a_dying_reporter():
    expect(STOPPING, NO_REPORTER, "Suspending", DELETE, "stopped by deleting its pods")


def test_a_start_does_not_wait_for_a_dying_reporter_and_gets_a_new_head():
    preparing = run_up(CREATING, AttemptSummary(message="Preparing the program"))
    recovering = after(replace(preparing, **NO_REPORTER), job=ENDED)
    assert "keeps running out of memory" in recovering.status.message
    assert action_type(decide(recovering)) is DELETE
