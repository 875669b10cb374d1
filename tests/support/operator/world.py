"""A small Kubernetes with Kueue, KubeRay, Ray and the trainer, for one run. Time passes in ticks."""

from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import count

from nrl_api.protocol.events import (
    AttemptEnded,
    AttemptSummary,
    CheckpointsUpdate,
    ProgressUpdate,
    SaveAnswered,
    StatusMessage,
)
from nrl_api.status import Checkpoint, Progress, SaveAnswer
from nrl_operator.manifests import memory
from nrl_operator.manifests.jobs import attempt_of
from nrl_operator.policy.actions import (
    ActionError,
    AdoptCluster,
    CreateCluster,
    CreatePreflight,
    DeleteCluster,
    DeletePreflights,
    ForceDeletePods,
    ReleaseCluster,
    RequestSave,
    RequestStop,
    ScaleRollout,
    StopJob,
    SubmitJob,
    SyncServices,
    VacateNodes,
)
from nrl_operator.policy.cluster_state import ClusterState
from nrl_operator.policy.observed import JobPhase, RayJob
from nrl_operator.policy.pod_state import ContainerExit, PodState
from tests.support.operator.situations import NOW

STEPS = 24
TICK = timedelta(seconds=10)
GRACE = timedelta(seconds=60)
_NOTICE = timedelta(seconds=50)  # Until Kubernetes evicts from a dead node.


@dataclass(eq=False)
class Pod:
    shown: PodState  # In the API, which lags.
    cluster: str | None
    restarts: int = 0
    died_at: object = None  # With its node.
    terminating: bool = False
    jobs: dict = field(default_factory=dict)  # Ray forgets these when it restarts.
    arriving: list = field(default_factory=list)  # Submissions that timed out.
    summaries: dict = field(default_factory=dict)  # The reporter's.
    stops: set = field(default_factory=set)
    unread: bool = False

    @property
    def up(self):
        return not self.died_at and not self.shown.ended

    def show(self, **changes):
        self.shown = replace(self.shown, **changes)


@dataclass(eq=False)
class Driver:
    head: Pod
    number: int
    ranks: list = field(default_factory=list)  # Each pod, with its restarts when the rank was placed.
    step: int | None = None
    save_request: str | None = None
    frozen_at: object = None
    ended_at: object = None

    @property
    def has_reported_result(self):
        return bool(self.head.summaries[self.number].ended)

    def send(self, event):
        self.head.summaries[self.number] = self.head.summaries[self.number].after(event)
        self.head.unread |= isinstance(event, AttemptEnded)


class World:
    def __init__(self, gpus):
        self.now = NOW
        self.gpus = gpus
        self._serial = count(1)
        self.cluster = None
        self.pods = []
        self.saved_step = 0
        self.finished = False
        # The nodes that the operator knows of, and which key it has.
        self.nodes = {}
        self.key = 1
        self.silent = set()  # Of "ray" and "reporter".
        self.next_submit = "lands"
        self.admits_at = self.room_at = NOW  # Kueue the cluster, and the scheduler new rollout pods.

    def of_role(self, *roles):
        return [pod for pod in self.pods if pod.shown.role in roles]

    def drivers(self):
        """Returns the live drivers. The run directory fences off those on a dead node or in a force-deleted pod."""
        return [job for pod in self.pods if pod.up for job in pod.jobs.values() if not job.ended_at]

    def tick(self):
        self.now += TICK
        for driver in self.drivers():
            self._drive(driver)
        for pod in list(self.pods):
            self._kubelet(pod)
        if self.cluster and self.now >= self.admits_at and not self.of_role("head", "trainer", "rollout"):
            self.cluster = replace(
                self.cluster, suspended=False, admitted=self.cluster.admitted or self.cluster.suspended
            )
        self._kuberay()

    def preempt(self, seconds):
        self.cluster = replace(self.cluster, suspended=True)
        self.admits_at = self.now + timedelta(seconds=seconds)
        self._kuberay()

    def begin_another_run(self):
        """Its jobs have other ids, and its run directory is empty."""
        self.saved_step = 0
        self.finished = False
        for pod in self.pods:
            assert not pod.arriving, "a job of the last run could yet start"
            pod.jobs = {}
            pod.summaries = {}
            pod.stops = set()

    def delete(self, pod):
        if not pod.shown.deleting:
            pod.show(deleting=True, ready=False, grace_ends=self.now + GRACE, exit=None)
            pod.terminating = True

    def restart(self, pod, reason):
        pod.restarts += 1
        pod.jobs = {}
        pod.arriving = []
        pod.show(crash=ContainerExit(137, reason, ""), crashed_at=self.now)

    def _kubelet(self, pod):
        shown = pod.shown
        if pod.died_at:
            if self.now - pod.died_at >= _NOTICE and not shown.deleting:
                self.delete(pod)
                pod.show(node_lost=True)
        elif pod.terminating:
            held = any(pod is job.head or any(pod is rank for rank, _ in job.ranks) for job in self.drivers())
            if held and not (shown.grace_ends and self.now >= shown.grace_ends):
                return
            if pod.unread:  # The reporter lingers.
                pod.unread = False
            elif shown.deleting:
                self.pods.remove(pod)
            else:
                pod.show(ended=True, ready=False, problem="Terminated")
        elif shown.role == "preflight":
            pod.show(scheduled=True, ended=True, exit=ContainerExit(0, "Completed", ""))
        elif shown.scheduled or shown.role != "rollout" or self.now >= self.room_at:
            pod.show(scheduled=True, started=True, ready=not shown.ended, restarts=pod.restarts)
            while pod.arriving:
                self._start(pod, pod.arriving.pop())

    def _kuberay(self):
        cluster = self.cluster
        for pod in self.pods:
            unwanted = pod.shown.role != "service" and (pod.shown.ended or (cluster and cluster.suspended))
            if pod.cluster and (unwanted or pod.cluster != (cluster and cluster.uid)):
                self.delete(pod)
        if not cluster or cluster.suspended:
            return
        for role, replicas in {"head": 1, "trainer": 2, "rollout": cluster.rollout_replicas}.items():
            existing = [pod for pod in self.of_role(role) if pod.cluster == cluster.uid]
            for pod in [pod for pod in existing if not pod.shown.deleting][replicas:]:
                self.delete(pod)
            for _ in range(replicas - len(existing)):
                self._create(role, cluster.uid, cluster.attempt)

    def _create(self, role, cluster, attempt):
        name = f"{role}-{next(self._serial)}"
        gpus = self.gpus if role in ("trainer", "rollout") else 0
        shown = PodState(name, name, role, ip=name, attempt=attempt, node=f"node-{name}", gpus=gpus)
        self.pods.append(Pod(shown, cluster))

    def _start(self, head, number):
        if number not in head.jobs:
            head.jobs[number] = Driver(head, number)
            head.summaries[number] = AttemptSummary(message="Starting the trainer")
            assert len(self.drivers()) <= 1, "two live jobs"

    def _drive(self, job):
        if job.frozen_at:
            return
        if job.has_reported_result:
            job.ended_at = self.now
        elif any(not pod.up or pod not in self.pods or pod.restarts != restarts for pod, restarts in job.ranks):
            job.send(AttemptEnded(outcome="Failed", cause="PodLost", message="An actor died"))
        elif job.number in job.head.stops or job.head.terminating or any(pod.terminating for pod, _ in job.ranks):
            self._save(job)
            job.send(AttemptEnded(outcome="Stopped", message=f"Stopped after step {job.step}"))
        elif job.step == STEPS:
            self._save(job)
            self.finished = True
            job.send(AttemptEnded(outcome="Succeeded", message="Finished"))
        elif job.ranks:
            self._advance(job, job.step + 1)
        elif len(trainers := [pod for pod in self.of_role("trainer") if pod.up and pod.shown.ready]) == 2:
            job.ranks = [(pod, pod.restarts) for pod in trainers]
            self._advance(job, self.saved_step)
        else:
            job.send(StatusMessage(message="Waiting for the ranks"))

    def _advance(self, job, step):
        job.step = step
        job.send(ProgressUpdate(progress=Progress(step=step, total_steps=STEPS, trained_seconds=step * TICK.seconds)))
        if step % 4 == 0 or job.save_request:
            self._save(job)
        if job.save_request:
            job.send(SaveAnswered(answer=SaveAnswer(request=job.save_request, step=step)))
            job.save_request = None

    def _save(self, job):
        if job.step:
            self.saved_step = job.step
            job.send(
                CheckpointsUpdate(
                    checkpoints=[Checkpoint(step=job.step, path="p", trained_seconds=job.step * TICK.seconds)]
                )
            )

    def _reach(self, observed, part):
        head = next((pod for pod in self.pods if pod.shown == observed.head_pod), None)
        return head if head and head.up and part not in self.silent and not observed.key_was_replaced else None

    def ask_head(self, observed):
        """Adds what the head pod reports, as the observer does."""
        job = RayJob()
        summary = None
        number = observed.watched_attempt and observed.watched_attempt.number
        if head := self._reach(observed, "ray"):
            driver = head.jobs.get(number)
            job = RayJob(JobPhase.MISSING)
            if driver:
                job = RayJob(JobPhase.ENDED if driver.ended_at else JobPhase.ACTIVE, ended_at=driver.ended_at)
        if head := self._reach(observed, "reporter"):
            summary = head.summaries.get(number, AttemptSummary())
            head.unread = False
            if (driver := head.jobs.get(number)) and driver.frozen_at:
                summary = summary.model_copy(
                    update={"silent_seconds": int((self.now - driver.frozen_at).total_seconds())}
                )
        return replace(observed, job=job, summary=summary)

    def act(self, observed, action):
        """Stands in for the executor, and like it goes by the action's payload."""
        match action:
            case CreateCluster():
                assert not self.cluster
                self.cluster = ClusterState(
                    f"cluster-{next(self._serial)}",
                    observed.owner.pod_uid,
                    str(action.attempt),
                    sizing_hash=memory.sizing_hash(action.spec),
                    token_secret=observed.token_secret,
                    rollout_replicas=action.spec.cluster.rollout.replicas,
                    suspended=bool(action.spec.queue),
                )
                self.admits_at = self.now + 2 * TICK
            case SyncServices():
                self._delete_all(action.surplus_pods)
                for name in action.missing_pods:
                    assert not self.cluster.suspended, "a queued run holds nothing"
                    self._create("service", action.cluster_uid, None)
                    self.pods[-1].show(name=name)
            case DeleteCluster(cluster_uid):
                assert cluster_uid == self.cluster.uid
                self.cluster = None
            case ReleaseCluster():
                assert not self.drivers(), "the next run would share its pods with a live job"
                self.cluster = replace(self.cluster, released_at=action.released_at)
            case AdoptCluster():
                self.cluster = replace(self.cluster, released_at=None)
            case ScaleRollout():
                self.cluster = replace(self.cluster, rollout_replicas=action.replicas)
            case CreatePreflight():
                self._create("preflight", None, str(action.attempt))
            case DeletePreflights(pods) | VacateNodes(pods):
                self._delete_all(pods)
            case ForceDeletePods(pods):
                self.pods = [pod for pod in self.pods if pod.shown not in pods]
            case SubmitJob() | StopJob() | RequestStop() | RequestSave():
                return self._send_to_head(observed, action)
        return None

    def _delete_all(self, states):
        for pod in self.pods:
            if pod.shown in states:
                self.delete(pod)

    def _send_to_head(self, observed, action):
        assert action.job == observed.job_address(observed.watched_attempt)
        number = attempt_of(action.job.job_id)
        ray = self._reach(observed, "ray")
        reporter = self._reach(observed, "reporter")
        match action:
            case SubmitJob():
                return self._submit(ray, action.attempt)
            case StopJob() if ray and (job := ray.jobs.get(number)):
                job.ended_at = job.ended_at or self.now
            case RequestStop() if reporter:
                reporter.stops.add(number)
            case RequestSave() if reporter and (job := reporter.jobs.get(number)):
                job.save_request = action.request
        return None

    def _submit(self, head, number):
        fate = self.next_submit if head else "is lost"
        self.next_submit = "lands"
        if fate == "lands late":
            head.arriving.append(number)
        elif fate != "is lost":
            self._start(head, number)
        return None if fate == "lands" else ActionError("Ray has not taken the job yet", permanent=False)
