"""What counts towards `deadlines.startSeconds`."""

from dataclasses import replace

import pytest

from nrl_api.protocol.events import AttemptSummary
from nrl_operator.policy.actions import ActionError
from tests.support.operator.situations import (
    CHECKING,
    CLUSTER,
    CREATING,
    GONE,
    HEAD,
    PREFLIGHT_POD,
    WORKER,
    after,
    at,
    decide_with,
    run_up,
)

WEEK = 7 * 86400
PULLING = {"started": False, "ready": False}
UNPLACED = PULLING | {"scheduled": False, "problem": "cannot be scheduled: Insufficient nvidia.com/gpu"}
NO_IMAGE = PULLING | {"problem": "ImagePullBackOff"}
QUOTA = 'pods "w" is forbidden: exceeded quota: team'


def with_worker(**changes):
    return replace(CREATING, cluster=CLUSTER, pods=(HEAD, replace(WORKER, **changes)))


def with_preflight(**changes):
    return replace(CHECKING, preflights=(replace(PREFLIGHT_POD, **changes),))


def cause_after(observed, seconds, **changes):
    return decide_with(observed, now=at(seconds), **changes).status.attempts[-1].cause


WAITS = {
    "nodes": with_worker(**UNPLACED),
    "an image": with_worker(**PULLING),
    "a quota": replace(CREATING, cluster=replace(CLUSTER, replica_failure=QUOTA), pods=(HEAD,)),
    "the preflight's node": with_preflight(**UNPLACED),
    "the preflight's image": with_preflight(**PULLING),
    "the preflight's quota": replace(CHECKING, preflights=(), action_error=ActionError(QUOTA, permanent=False)),
    "a preflight that keeps its own deadline": with_preflight(ready=True),
}
FAULTS = {
    "no such image": with_worker(**NO_IMAGE),
    "a volume that does not mount": replace(with_worker(**PULLING), warning="w: MountVolume.SetUp failed"),
    "never ready": with_worker(ready=False),
    "no pods from KubeRay": replace(CREATING, cluster=CLUSTER),
    "a check of an image": replace(with_preflight(**UNPLACED), checks_image=True),
}


@pytest.mark.parametrize("case", WAITS)
def test_waiting_never_fails_a_run(case):
    waiting = after(after(WAITS[case]))
    assert decide_with(waiting, now=at(WEEK)).status.attempts == waiting.status.attempts


@pytest.mark.parametrize("case", FAULTS)
def test_a_broken_start_ends_at_the_deadline(case):
    starting = after(FAULTS[case])
    assert cause_after(starting, 3600) is None
    assert cause_after(starting, 3601) == "StartTimeout"


def test_the_time_before_and_after_a_wait_adds_up():
    broken = with_worker(**NO_IMAGE).pods
    waiting = after(replace(with_worker(**UNPLACED), now=at(600)))
    placed = after(replace(waiting, pods=broken, now=at(600 + WEEK)))
    assert cause_after(placed, WEEK + 3600) is None
    assert cause_after(placed, WEEK + 3601) == "StartTimeout"


def test_asking_again_for_pods_is_part_of_the_wait():
    waiting = after(with_worker(**UNPLACED))
    assert cause_after(after(replace(waiting, **GONE)), WEEK, **GONE) is None


def test_a_download_holds_the_deadline_off_for_as_long_as_it_makes_progress():
    loading = run_up(CREATING, AttemptSummary(message="Loading"))
    downloading = after(
        replace(loading, now=at(WEEK), summary=AttemptSummary(message="470 GB", downloaded_at=at(WEEK - 5)))
    )
    assert cause_after(downloading, WEEK + 3595, summary=None) is None
    assert cause_after(downloading, WEEK + 3596) == "StartTimeout"


def test_a_pod_that_is_being_created_for_two_hours_no_longer_stops_the_clock():
    stuck = after(replace(after(with_worker(**PULLING, scheduled_at=at(0))), now=at(7200)))
    assert cause_after(stuck, 10_800) is None
    assert cause_after(stuck, 10_801) == "StartTimeout"
