"""`decide` against a simulated cluster, with any faults and edits, and an operator that may die at any line."""

from collections import Counter
from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import get_args

import hypothesis
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from nrl_api.causes import Cause
from nrl_api.protocol.events import AttemptEnded
from nrl_api.status import Phase, RetriesUsed, Status
from nrl_operator.manifests.inputs import Owner
from nrl_operator.policy.actions import Action, CreateCluster, DeleteRun, RestoreToken
from nrl_operator.policy.decide import decide
from nrl_operator.policy.node_state import NodeState
from nrl_operator.policy.stages import AttemptStage, stage_of
from tests.support.bad_specs.sites import SANDBOX
from tests.support.common import spec
from tests.support.operator.situations import NEW
from tests.support.operator.world import GRACE, World

ROLES = st.sampled_from(["trainer", "head", "rollout", "preflight", "service"])
BUDGETS = st.sampled_from([9, 9, 9, 2, 1, 0])
# What the operator does in each of the ticks that follow.
TICKS = st.lists(st.sampled_from(["works"] * 5 + ["dies before acting", "cannot write", "is away"]), max_size=5)
REPORTED = ["GpuFault", "Exception", "Stalled", "Storage", "OutOfGpuMemory", "NonFiniteLoss", "Crashed", "BadInput"]
REACHED = Counter()


@cache
def spec_of(
    gpus, limit, infrastructure, application, queue, services, replicas=1, suspend=False, seed=0, keep=None, resumes=0
):
    return spec(
        cluster={"trainer": {"replicas": 2, "gpus": gpus}, "rollout": {"replicas": replicas, "gpus": gpus}},
        retries={"infrastructure": infrastructure, "application": application},
        deadlines={"startSeconds": 600, "gangSeconds": 30, "stallSeconds": 60, "runSeconds": limit},
        checkpoints={"gracePeriodSeconds": GRACE.seconds},
        training={"seed": seed},
        suspend=suspend,
        queue=queue,
        services=[SANDBOX] if services else None,
        keepClusterSeconds=keep,
        resume={"count": resumes} if resumes else None,
    )


class Run(RuleBasedStateMachine):
    world = None

    @initialize(
        gpus=st.sampled_from([0, 1]),
        limit=st.sampled_from([None, None, None, 300]),
        keep=st.sampled_from([None, 100]),
        queue=st.sampled_from([None, None, "team"]),
        services=st.sampled_from([False, False, True]),
        infrastructure=BUDGETS,
        application=BUDGETS,
        ticks=st.sampled_from([9, 9, 5, 3, 2, 1, 0]),
    )
    def launch(self, ticks, **fields):
        self.world = World(fields["gpus"])
        self.fields = fields
        self.generation = 1
        self.status = Status()
        self.save_request = None
        self.handing_over = False
        self.uid = "run-1"
        self.harms = 0  # Each excuses one retry.
        self.fresh_starts = 0
        self.pass_time(["works"] * ticks)

    def reconcile(self, operator="works"):
        if operator == "is away":
            return
        world = self.world
        observed = replace(
            NEW,
            owner=Owner("ns", "run", self.uid, self.status.pod_uid),
            handing_over=self.handing_over,
            generation=self.generation,
            spec=spec_of(**self.fields),
            status=self.status,
            now=world.now,
            cluster=world.cluster,
            pods=tuple(pod.shown for pod in world.of_role("head", "trainer", "rollout", "service")),
            preflights=tuple(pod.shown for pod in world.of_role("preflight")),
            save_request=self.save_request,
            nodes=world.nodes,
            token_secret=f"token-{world.key}",
        )
        # The reconciler finds pods by their label, and that is still the last run's.
        observed = replace(observed, pods=(), preflights=()) if observed.released_cluster else world.ask_head(observed)
        decision = decide(observed)
        if operator == "cannot write" and decision.status != self.status:
            return
        self.write(decision.status)
        if operator == "dies before acting":
            return
        REACHED[type(decision.action)] += 1
        if isinstance(decision.action, CreateCluster):
            assert self.status.attempts[-1].checked
        observed = replace(observed, status=self.status)
        if action_error := world.act(observed, decision.action):
            self.write(decide(replace(observed, action_error=action_error)).status)
        if decision.requeue is None:
            assert self.status.phase in ("Succeeded", "Failed", "Suspended"), "nothing would wake the operator"

    def write(self, new):
        old = self.status
        if new == old:
            return
        self.status = Status.model_validate(new.document())
        assert self.status == new
        assert new.message
        if old.phase and old.phase.ended and not new.phase.ended:
            assert old.observed_generation < self.generation, "an ended run goes on only after an edit"
            old = old.model_copy(update={"retries": None})
            REACHED[f"resumed after {old.phase}"] += 1
        elif old.phase and old.phase.ended:
            idling = {"kept_cluster": new.kept_cluster, "usage": new.usage} if old.kept_cluster else {}
            assert new == old.model_copy(update={"observed_generation": self.generation} | idling)
        if new.phase is Phase.SUCCEEDED:
            assert self.world.finished
        if new.phase is Phase.SUSPENDED:
            assert not self.world.of_role("head", "trainer", "rollout", "service")
        if old.usage:
            for field in ("gpu_hours", "held_seconds", "active_seconds", "counted_at"):
                assert getattr(new.usage, field) >= getattr(old.usage, field)
            assert 0 <= (new.usage.goodput or 0) <= 1
        self.check_budgets(old, new)
        REACHED[new.phase] += 1
        REACHED.update(stage_of(attempt) for attempt in new.attempts[-1:])
        REACHED["gave back"] += any(attempt.rests_until for attempt in new.attempts)

    def check_budgets(self, old, new):
        before = {attempt.number: attempt for attempt in old.attempts}
        expected = Counter((old.retries or RetriesUsed()).model_dump())
        for attempt in new.attempts:
            if attempt.number not in before:
                self.check_beginning(old, attempt)
            elif attempt.outcome and not before[attempt.number].outcome:
                REACHED[attempt.cause] += 1
                if attempt.cause in (Cause.PREEMPTED, Cause.KEY_REPLACED):
                    assert not new.phase.ended
                elif attempt.retry_at:
                    expected[attempt.cause.budget] += 1
                    assert expected[attempt.cause.budget] <= self.fields[attempt.cause.budget]
        assert (new.retries or RetriesUsed()).model_dump() == expected
        assert expected.total() <= self.harms, "a retry was spent on a graceful loss, or twice on one fault"

    def check_beginning(self, old, attempt):
        if not old.attempts:
            return
        last = old.attempts[-1]
        assert attempt.number == last.number + 1
        assert bool(last.outcome) is True
        if attempt.restart:
            assert last.retry_at <= self.world.now
            REACHED["same cluster" if attempt.cluster == last.cluster else "new cluster"] += 1
            REACHED["back-off"] += last.retry_at > last.ended_at
        else:
            self.fresh_starts += 1
            REACHED["resumed on the same pods"] += attempt.cluster == last.cluster
            assert self.fresh_starts < self.generation, "a rerun that nobody asked for and nothing counted"
        REACHED["fifth attempt"] += attempt.number == 5

    def pass_time(self, ticks):
        for operator in ticks:
            self.world.tick()
            # An operator that sees nothing of a graceful loss can only take it for a sudden one.
            blind = operator in ("is away", "cannot write") or self.world.silent
            self.harms += bool(blind and any(pod.terminating for pod in self.world.pods))
            self.reconcile(operator)

    def victim(self, role):
        return next((pod for pod in self.world.of_role(role) if pod.up and pod.shown.scheduled), None)

    def edit(self, ticks, **fields):
        if self.fields | fields != self.fields:
            self.fields = self.fields | fields
            self.generation += 1
        self.pass_time(ticks)

    @rule(ticks=st.integers(1, 8))
    def calm(self, ticks):
        self.world.silent = set()
        self.pass_time(["works"] * ticks)

    @rule(seconds=st.sampled_from([30, 130, 700, 2000]), ticks=TICKS)
    def time_jumps(self, seconds, ticks):
        self.world.now += timedelta(seconds=seconds)
        self.harms += 1
        self.reconcile()
        self.pass_time(ticks)

    @rule(role=ROLES, ticks=TICKS)
    def a_pod_is_evicted(self, role, ticks):
        if pod := self.victim(role):
            self.world.delete(pod)
            self.reconcile()
        self.pass_time(ticks)

    @rule(role=ROLES, seconds=st.sampled_from([0, 10, 120]), ticks=TICKS)
    def a_spot_node_is_reclaimed(self, role, seconds, ticks):
        """It is no harm, so it excuses no retry."""
        if pod := self.victim(role):
            self.world.nodes[pod.shown.node] = NodeState(spot=True, notice="is tainted", noticed_at=self.world.now)
            self.reconcile()
            self.pass_time(["works"] * (seconds // 10))
            pod.died_at = pod.died_at or self.world.now
        self.pass_time(ticks)

    @rule(ticks=TICKS)
    def the_key_is_lost(self, ticks):
        self.world.key += 1
        self.reconcile()
        self.pass_time(ticks)

    @rule(role=ROLES, ticks=TICKS)
    def a_kubelet_shuts_a_pod_down(self, role, ticks):
        if pod := self.victim(role):
            pod.terminating = True
            self.harms += not any(job.ranks and not job.has_reported_result for job in self.world.drivers())
        self.pass_time(ticks)

    @rule(
        role=ROLES, how=st.sampled_from(["forced", "node dies", "Error", "OOMKilled"]), seen=st.booleans(), ticks=TICKS
    )
    def a_pod_is_lost(self, role, how, seen, ticks):
        if pod := self.victim(role):
            self.harms += role in ("head", "trainer")
            if how == "forced":
                self.world.pods.remove(pod)
            elif how == "node dies":
                pod.died_at = self.world.now
            else:
                self.world.restart(pod, how)
        self.reconcile("works" if seen else "is away")
        self.pass_time(ticks)

    @rule(how=st.sampled_from(["node dies", "OOMKilled"]), ticks=TICKS)
    def a_trainer_is_lost(self, how, ticks):
        """It has a rule of its own, since the last one seldom hits a trainer and leaves time to find the cause."""
        self.a_pod_is_lost("trainer", how, True, [*ticks, *["works"] * 8])

    @rule(seconds=st.sampled_from([0, 30, 900]), ticks=TICKS)
    def kueue_preempts(self, seconds, ticks):
        if self.fields["queue"] and self.world.cluster:
            REACHED["requeued"] += bool(self.world.drivers())
            self.world.preempt(seconds)
            self.reconcile()
        self.pass_time(ticks)

    @rule(seconds=st.sampled_from([60, 200]), ticks=TICKS)
    def the_nodes_are_full(self, seconds, ticks):
        self.world.room_at = self.world.now + timedelta(seconds=seconds)
        self.pass_time(ticks)

    @rule(ticks=TICKS)
    def the_cluster_is_deleted(self, ticks):
        self.world.cluster = None
        self.pass_time(ticks)

    @rule(how=st.sampled_from(["frozen", "GpuFault", "killed", *REPORTED]), ticks=TICKS)
    def the_trainer_fails(self, how, ticks):
        for job in self.world.drivers():
            self.harms += 1
            if how == "killed":
                job.ended_at = self.world.now
            elif how == "frozen":
                job.frozen_at = job.frozen_at or self.world.now
            elif not job.has_reported_result:
                address = job.ranks[0][0].shown.ip if job.ranks else None
                job.send(AttemptEnded(outcome="Failed", cause=how, message=how, address=address))
        self.pass_time(ticks)

    @rule(parts=st.sets(st.sampled_from(["ray", "reporter"])), ticks=TICKS)
    def the_head_does_not_answer(self, parts, ticks):
        self.world.silent = parts
        self.harms += bool(parts)
        self.pass_time(ticks)

    @rule(fate=st.sampled_from(["lands unanswered", "lands late", "is lost"]))
    def the_next_submit_times_out(self, fate):
        self.world.next_submit = fate

    @rule(ticks=TICKS)
    def the_user_stops_or_resumes(self, ticks):
        self.edit(ticks, suspend=not self.fields.get("suspend"))

    @rule(seed=st.integers(0, 1), stopped=TICKS, ticks=TICKS)
    def the_user_stops_edits_and_resumes(self, seed, stopped, ticks):
        self.edit(stopped, suspend=True)
        self.edit(ticks, suspend=False, seed=seed)

    @rule(waiting=st.sampled_from([0, 30]), ticks=TICKS)
    def the_user_resumes_an_ended_run(self, waiting, ticks):
        for _ in range(waiting):
            if self.status.phase is not Phase.RUNNING:
                break
            self.pass_time(["works"])
        if self.status.phase and self.status.phase.ended:
            self.harms += 1  # Pods that it has kept may have been harmed while idle.
            self.edit(ticks, suspend=False, resumes=self.fields.get("resumes", 0) + 1)

    @rule(waiting=st.integers(0, 6), ticks=TICKS)
    def the_user_replaces_the_run_or_gives_up_halfway(self, waiting, ticks):
        self.handing_over = True
        self.edit(["works"] * waiting, suspend=True)
        kept = self.status.kept_cluster
        if kept and kept.released and self.world.cluster:
            self.world.begin_another_run()
            self.status = Status()
            self.handing_over = False
            self.uid = f"{self.uid}+"
            # The pods may have been harmed while idle.
            self.harms = self.harms + 1
            self.fresh_starts = 0
            self.edit(["works"], suspend=False)
        self.pass_time(ticks)

    @rule(replicas=st.integers(1, 3), ticks=TICKS)
    def the_user_scales(self, replicas, ticks):
        self.edit(ticks, **{} if self.fields["queue"] else {"replicas": replicas})

    @rule(infrastructure=BUDGETS, application=BUDGETS)
    def the_user_edits_the_retries(self, infrastructure, application):
        self.edit([], infrastructure=infrastructure, application=application)

    @rule(request=st.sampled_from("ab"))
    def the_user_asks_for_a_checkpoint(self, request):
        self.save_request = request

    @invariant()
    def one_attempt_at_a_time(self):
        assert all(attempt.outcome for attempt in self.status.attempts[:-1])

    def teardown(self):
        """Once the faults cease, the run comes to rest and holds nothing."""
        if not (world := self.world):
            return
        world.silent = set()
        for _ in range(400):
            self.pass_time(["works"])
            if self.status.phase in ("Succeeded", "Failed", "Suspended") and not world.pods and not world.cluster:
                break
        else:
            raise AssertionError(f"no rest: {self.status.phase}, {self.status.message}")
        if self.status.phase is Phase.SUSPENDED:
            assert self.fields.get("suspend") or self.status.message.startswith("Could not resume")
        REACHED[f"ends {self.status.phase}"] += 1


@pytest.mark.integration
def test_what_holds_through_any_faults():
    REACHED.clear()
    # Or a change to the simulation could leave it checking nothing.
    milestones = [*Phase, *AttemptStage, *(set(get_args(Action)) - {DeleteRun, RestoreToken})]
    milestones += ["same cluster", "new cluster", "back-off", "fifth attempt", "KeyReplaced"]
    milestones += [
        "Preempted",
        "NodeLost",
        "PodLost",
        "Crashed",
        "GpuFault",
        "Stalled",
        "StartTimeout",
        "OutOfHostMemory",
    ]
    milestones += ["DeadlineExceeded", "ends Succeeded", "ends Failed", "ends Suspended", "gave back", "requeued"]
    milestones += ["resumed after Succeeded", "resumed after Failed", "resumed on the same pods"]
    # Hypothesis draws on the constants of all imported code, so any edit changes the examples. Hence more rounds.
    for number, example_count in enumerate([500, 250, 250, 250, 250]):
        run_state_machine_as_test(
            hypothesis.seed(number)(Run), settings=settings(max_examples=example_count, stateful_step_count=20)
        )
        if all(REACHED[milestone] for milestone in milestones):
            break
    assert [milestone for milestone in milestones if not REACHED[milestone]] == []
