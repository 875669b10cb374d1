"""A run that waits for the run of its `model.fromRun`."""

from dataclasses import replace

import pytest

from nrl_api.status import MAX_CHECKPOINTS
from nrl_operator.policy.actions import DeleteRun
from nrl_operator.policy.decide import decide
from nrl_operator.policy.peer_state import PeerState
from tests.support.common import spec
from tests.support.operator.situations import CHECK, GONE, NEW, RUNNING, after, at, ended, expect, run_up

SFT = PeerState(
    "sft", phase="Succeeded", run_directory="/workspace/runs/sft-1", claim="nrl-workspace", checkpoint_steps=(8, 4)
)


def waiting_for(name="sft", checkpoint=None, **changes):
    return replace(NEW, spec=spec(model={"name": None, "fromRun": {"name": name, "checkpoint": checkpoint}}, **changes))


def source(**changes):
    return {"peers": (replace(SFT, **changes),)}


@pytest.mark.parametrize(
    ("checkpoint", "world", "phase", "action", "words"),
    [
        ("best", {}, "Pending", None, "Waiting for the run sft to exist"),
        ("best", source(phase="Running"), "Pending", None, "Waiting for the run sft to succeed"),
        ("best", source(phase=None), "Pending", None, "to succeed"),  # It has just been edited.
        ("latest", source(phase="Failed"), "Pending", None, "It is Failed, so resume it"),
        ("latest", source(phase="Suspended"), "Pending", None, "It is Suspended"),
        ("best", source(), "Pending", CHECK, "Checking"),
        (4, source(phase="Running"), "Pending", CHECK, "Checking"),
        ("4", source(phase="Failed"), "Pending", CHECK, "Checking"),
        (12, source(phase="Running"), "Pending", None, "to save step 12"),
        (12, source(), "Failed", None, "no checkpoint of step 12; it has 8, 4"),
        (2, source(phase="Running"), "Failed", None, "no checkpoint of step 2"),
        (2, source(checkpoint_steps=tuple(range(9, 9 + MAX_CHECKPOINTS))), "Pending", CHECK, "Checking"),
        ("best", source(claim="other"), "Failed", None, "on the claim other"),
        ("best", source(claim=None, run_directory="s3://bucket/runs/sft-1"), "Pending", CHECK, "Checking"),
        ("best", source(saves_checkpoints=False), "Failed", None, "no checkpoint to give"),
        ("best", source(is_pruned=True), "Failed", None, "was pruned"),
        ("best", source(phase="Pending", awaited_run="run"), "Failed", None, "run -> sft -> run"),
    ],
)
def test_what_it_waits_for(checkpoint, world, phase, action, words):
    expect(waiting_for(checkpoint=checkpoint), world, phase, action, words)


def test_it_waits_with_no_attempt_and_no_clock():
    decision = decide(replace(after(waiting_for(deadlines={"startSeconds": 1, "runSeconds": 1})), now=at(86400)))
    assert decision.status.phase == "Pending"
    assert decision.status.attempts == []
    assert decision.requeue is not None


def test_a_run_cannot_begin_from_itself():
    expect(waiting_for("run"), {}, "Failed", None, "run -> run")


def test_a_cycle_among_others_is_theirs():
    peers = (PeerState("sft", awaited_run="base"), PeerState("base", awaited_run="sft"))
    expect(waiting_for(), {"peers": peers}, "Pending", None, "to succeed")


def test_a_path_is_not_waited_for():
    assert decide(waiting_for("/workspace/runs/old-1")).action.spec.model.from_run.name == "/workspace/runs/old-1"


def test_once_it_has_the_directory_the_source_may_go():
    found = replace(waiting_for(), **source())
    assert decide(found).action.spec.model.from_run.name == SFT.run_directory
    training = run_up(after(found, peers=()))
    expect(training, {}, "Running", None, "Training")
    assert training.status.source_directory == SFT.run_directory


def test_a_stopped_run_finds_the_directory_too():
    stopped = after(waiting_for(suspend=True))
    assert decide(stopped).requeue is not None
    decision = decide(replace(stopped, **source()))
    assert decision.status.phase == "Suspended"
    assert decision.status.source_directory == SFT.run_directory
    assert decision.requeue is None


def test_a_sources_ttl_waits_until_it_has_been_found():
    expired = after(replace(RUNNING, spec=spec(ttlSecondsAfterFinished=0), **ended("Succeeded")), **GONE)
    decision = decide(replace(expired, peers=(PeerState("grpo", awaited_run="run"),)))
    assert decision.action is None
    assert decision.requeue is not None
    assert decide(expired).action == DeleteRun()
