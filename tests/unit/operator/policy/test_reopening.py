"""Which edits resume a run that has ended, and what it goes on with."""

from dataclasses import replace

import pytest

from nrl_api.status import Progress, RetriesUsed
from nrl_operator.manifests import memory
from nrl_operator.manifests.jobs import job_config
from nrl_operator.policy.actions import DeleteRun
from nrl_operator.policy.decide import decide
from nrl_operator.policy.peer_state import PeerState
from tests.support.common import PROGRAM, spec
from tests.support.operator.situations import (
    ACTIVE,
    CHECK,
    CLUSTER,
    DELETE,
    GONE,
    INVALID_SPEC,
    NEW,
    RUNNING,
    SILENT,
    SUBMIT,
    action_type,
    after,
    at,
    condition,
    ended,
    expect,
    run_up,
    training,
)


def ended_run(outcome, run_spec=None, **details):
    running = run_up(after(replace(NEW, spec=run_spec))) if run_spec else RUNNING
    return after(replace(running, **ended(outcome, **details)), **GONE)


def edit(observed, base=None, **changes):
    return replace(observed, spec=spec(base, **changes), generation=observed.generation + 1)


SUCCEEDED = ended_run("Succeeded")
FAILED = ended_run("Failed", cause="BadInput")
MORE_STEPS = {"training": {"steps": 200}}
NEW_RATE = {"training": {"learningRate": 0.5}}


@pytest.mark.parametrize(
    ("changes", "resumes_succeeded", "resumes_failed"),
    [
        (MORE_STEPS, True, True),
        ({"training": {"epochs": 2}}, True, True),
        ({"resume": {"count": 1}}, True, True),
        ({"resume": {"rewind": {"step": 2}}}, True, True),
        (NEW_RATE, False, True),
        ({"image": "newer"}, False, True),
        ({"training": {"steps": 100}}, False, False),  # The default, spelled out.
        ({"ttlSecondsAfterFinished": 99}, False, False),
        ({"retries": {"application": 9}}, False, False),
        ({"keepClusterSeconds": 9}, False, False),
        ({"sweep": {"maxRunning": 1}}, False, False),
        ({"suspend": True}, False, False),
    ],
)
def test_which_edits_resume_an_ended_run(changes, resumes_succeeded, resumes_failed):
    for run, resumes in ((SUCCEEDED, resumes_succeeded), (FAILED, resumes_failed)):
        status = decide(edit(run, **changes)).status
        assert status.phase == ("Pending" if resumes else run.status.phase)
        assert status.observed_generation == 2


@pytest.mark.parametrize(
    ("changes", "phase"), [({"entrypoint": ["python", "b.py"]}, "Pending"), ({"queue": "a"}, "Succeeded")]
)
def test_a_finished_program_runs_again_only_for_another_command_or_code(changes, phase):
    assert decide(edit(ended_run("Succeeded", spec(PROGRAM)), PROGRAM, **changes)).status.phase == phase


def test_it_goes_on_in_the_same_directory_with_new_budgets():
    spent = FAILED.with_status(retries=RetriesUsed(application=2), avoided_nodes=["a"])
    decision = decide(after(edit(spent, **NEW_RATE)))
    status = decision.status
    assert action_type(decision) == CHECK
    assert [(attempt.number, attempt.resumed_from) for attempt in status.attempts] == [(1, None), (2, 2)]
    assert status.run_directory == FAILED.status.run_directory
    assert status.retries is None
    assert status.avoided_nodes == []
    assert condition(status, "Failed").status == "False"


def test_a_request_counts_once_and_its_removal_is_none():
    request = {"resume": {"count": 1, "rewind": {"step": 2}}}
    finished = ended_run("Succeeded", spec(**request))
    assert decide(edit(finished, **request, ttlSecondsAfterFinished=99)).status.phase == "Succeeded"
    withdrawn = after(edit(finished))
    assert withdrawn.status.phase == "Succeeded"
    assert decide(edit(withdrawn, resume={"count": 1})).status.phase == "Pending"


def test_the_ttl_begins_again_at_the_new_end():
    ttl = {"ttlSecondsAfterFinished": 60}
    resumed = after(replace(edit(SUCCEEDED, **ttl, **MORE_STEPS), now=at(1000)))
    finished = after(replace(run_up(after(resumed)), **ended("Succeeded")), **GONE)
    assert decide(replace(finished, now=at(1059))).action is None
    assert decide(replace(finished, now=at(1060))).action == DeleteRun()


def test_the_time_after_the_end_does_not_count_towards_the_deadline():
    resumed = after(replace(edit(SUCCEEDED, **MORE_STEPS, deadlines={"runSeconds": 60}), now=at(86400)))
    expect(after(resumed), {}, "Pending", CHECK, "Checking")
    assert resumed.status.usage.active_seconds == 0


def test_an_edit_of_a_suspended_manifest_waits_for_the_resume():
    waiting = after(after(edit(SUCCEEDED, **MORE_STEPS, suspend=True)))
    assert waiting.status.phase == "Suspended"
    assert action_type(decide(edit(waiting, **MORE_STEPS))) == CHECK


def test_an_edit_that_comes_as_the_attempt_finishes_is_not_lost():
    finishing = after(replace(edit(RUNNING, **MORE_STEPS), **ended("Succeeded")), **GONE)
    expect(finishing, {}, "Pending", CHECK, "Checking")


def test_an_invalid_edit_is_reported_and_changes_no_phase():
    broken = after(replace(SUCCEEDED, generation=2, **INVALID_SPEC))
    assert broken.status.phase == "Succeeded"
    assert broken.status.problems == ["Could not resume: spec.x: bad"]
    assert decide(edit(broken)).status.problems == []
    assert decide(edit(broken, **MORE_STEPS)).status.phase == "Pending"


def test_a_pruned_run_stays_ended():
    assert decide(replace(edit(SUCCEEDED, **MORE_STEPS), is_pruned=True)).status.phase == "Succeeded"


@pytest.mark.parametrize("run", [SUCCEEDED, FAILED], ids=["succeeded", "failed"])
def test_an_upgrade_reruns_nothing_that_an_earlier_release_ended(run):
    """That release stored no `endedSpec`, and may have hashed the same spec otherwise."""
    attempts = [attempt.model_copy(update={"spec_hash": "older"}) for attempt in run.status.attempts]
    seen = after(run.with_status(ended_spec=None, attempts=attempts))
    assert seen.status.phase == run.status.phase
    assert decide(edit(seen, ttlSecondsAfterFinished=99)).status.phase == run.status.phase
    assert decide(edit(seen, **MORE_STEPS)).status.phase == "Pending"


def test_a_run_of_an_earlier_release_that_was_edited_before_the_operator_saw_it():
    unseen = SUCCEEDED.with_status(ended_spec=None, progress=Progress(step=100, total_steps=100))
    assert decide(edit(unseen, image="newer")).status.phase == "Succeeded"
    assert decide(edit(unseen, resume={"count": 1})).status.phase == "Pending"
    assert decide(edit(unseen, ttlSecondsAfterFinished=99)).status.phase == "Succeeded"
    assert decide(edit(unseen, **MORE_STEPS)).status.phase == "Pending"


KEEP = {"keepClusterSeconds": 600}
FITTING = {"cluster": replace(CLUSTER, sizing_hash=memory.sizing_hash(spec()))}


def with_kept_pods():
    running = replace(RUNNING, spec=spec(**KEEP), **FITTING)
    return after(replace(running, **ended("Succeeded")), **SILENT)


def changed_while_running():
    return after(replace(edit(RUNNING, **MORE_STEPS), **FITTING, **ended("Stopped")), **SILENT)


@pytest.mark.parametrize("resuming", [after(edit(with_kept_pods(), **KEEP, **MORE_STEPS)), changed_while_running()])
def test_a_changed_run_keeps_its_pods_if_they_fit(resuming):
    expect(resuming, {}, "Starting", None, "on the same pods")
    expect(after(resuming), {}, "Starting", SUBMIT, "Submitting")
    expect(resuming, {"template_hash": "of other pods"}, "Pending", DELETE, "")


def test_kept_pods_do_not_let_a_run_go_ahead_in_its_sweep():
    resuming = after(edit(with_kept_pods(), **KEEP, **MORE_STEPS, sweep={"maxRunning": 1}))
    expect(resuming, {"sweep": "lr", "peers": (PeerState("a", sweep="lr", is_active=True),)}, "Pending", DELETE, "")


def test_an_attempt_that_has_gone_back_counts_its_steps_from_there():
    request = {"resume": {"rewind": {"step": 1}}}
    loading = run_up(after(after(edit(SUCCEEDED, **request))), summary=None)
    assert loading.open_attempt.resumed_from == 2
    gone_back = after(replace(loading, job=ACTIVE, summary=training(progress=Progress(step=1))))
    assert gone_back.open_attempt.resumed_from == 1


def test_an_older_image_is_told_only_of_a_rewind():
    told = job_config(NEW.owner, spec(resume={"count": 3}, sweep={"maxRunning": 1}), 1).spec
    assert told.resume is None
    assert told.sweep is None
    told = job_config(NEW.owner, spec(resume={"count": 3, "rewind": {"step": 2}}), 1).spec
    assert told.resume.without_defaults() == {"rewind": {"step": 2}}


@pytest.mark.parametrize(("field", "less", "finished", "more"), [("steps", 50, 200, 300), ("epochs", 1, 2, 3)])
def test_only_more_than_it_has_finished_resumes_a_run(field, less, finished, more):
    """Flux restores a manifest's length after `resume --set` has raised it."""
    restored = after(edit(ended_run("Succeeded", spec(training={field: finished})), training={field: less}))
    assert restored.status.phase == "Succeeded"
    assert decide(edit(restored, training={field: finished, "batchSize": 64})).status.phase == "Succeeded"
    assert decide(edit(restored, training={field: more})).status.phase == "Pending"


def test_a_rewind_that_is_removed_and_restored_is_no_new_request():
    request = {"resume": {"rewind": {"step": 2}}}
    withdrawn = after(edit(ended_run("Succeeded", spec(**request))))
    assert decide(edit(withdrawn, **request)).status.phase == "Succeeded"
