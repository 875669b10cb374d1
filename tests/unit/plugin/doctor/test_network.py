"""`doctor`'s trial of NetworkPolicies, against a stand-in for kubectl. e2e/test_doctor.py has the real one."""

import pytest

from tests.support.plugin.doctor_world import operators


@pytest.mark.parametrize(
    ("changes", "verdict", "words"),
    [
        ({}, "ok", "the cluster enforces"),
        ({"reachable": ["open", "shut"]}, "warning", "does not enforce"),
        ({"reachable": []}, "cannot tell", "reach no other pod even without it"),
        ({"podsStart": False}, "cannot tell", "did not start in 1 s"),
        ({"denied": ["create networkpolicies.networking.k8s.io"]}, "cannot tell", "you may not create one"),
        ({"objects": {"deployments.apps": operators(site={"networkPolicy": False})}}, "warning", "chart makes no"),
    ],
    ids=["enforced", "not enforced", "all blocked", "no pods", "no right", "turned off"],
)
def test_what_the_trial_shows(doctor, world, changes, verdict, words):
    world.change(**changes)
    (line,) = (line for line in doctor("--timeout=1")[verdict] if line.startswith("network: "))
    assert words in line
