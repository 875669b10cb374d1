"""Decides who gets which sandbox pod, and which image each slot of the pool should have. It does no I/O.

A pod is UNCHECKED when the operator first lists it, then IDLE and LEASED in turns, and DISCARDED once it has failed.

The requests for one image are served in their order. Giving a slot another image takes seconds, so a pod first serves
all requests that were waiting when it came up. After that, it makes way for an older request that no pod is coming for.
"""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice

from nrl_api.protocol.sandbox_pods import ReadySandbox, SandboxDemand, SandboxRoster, SlotProblem

# How long a request waits for the pods that its image already has, before the image gets another slot.
WAIT_BEFORE_TAKING_SPARE_SECONDS = 3
WAIT_BEFORE_TAKING_BUSY_SECONDS = 30
OPERATOR_SECONDS = 30  # A pod that is still there so long after its slot got another image serves again.
STUCK_SECONDS = 60  # Nobody counts on a slot that has a problem and has been without a pod for so long.
REMEMBER_FAILURE_SECONDS = 300  # Longer than the replays of an episode take, so that they do not wait for it again.
MAX_FAILED_CHECKS = 3


class PodUse(Enum):
    """What the trainer does with a ready pod."""

    UNCHECKED = auto()
    IDLE = auto()
    LEASED = auto()
    DISCARDED = auto()


@dataclass(eq=False)
class LeaseRequest:
    """Somebody's wait for a sandbox. An image of None is the pool's own."""

    image: str | None
    arrived_at: float


@dataclass
class _Pod:
    sandbox: ReadySandbox
    use: PodUse = PodUse.UNCHECKED
    serves_until: float = 0  # Requests that had arrived by then go before those for other images.


@dataclass
class _Slot:
    since: float  # When it last got another image, or was last seen with a pod that works.
    image: str | None = None
    pod: _Pod | None = None
    problem: SlotProblem | None = None
    failed_checks: int = 0  # In a row.
    check_error: str = ""

    @property
    def is_serving(self) -> bool:
        pod = self.pod
        return bool(pod and pod.sandbox.image == self.image and pod.use in (PodUse.IDLE, PodUse.LEASED))


class SlotTable:
    """The state of one pool. Every time is in seconds on one clock of the caller's."""

    def __init__(self, size: int, patience_seconds: float, now: float) -> None:
        """A request fails once it has waited `patience_seconds` for a first pod of its image."""
        self._patience_seconds = patience_seconds
        self._slots = [_Slot(since=now) for _ in range(size)]
        self._pods: dict[str, _Pod] = {}  # By UID: those that are listed or leased.
        self._idle: dict[str, _Pod] = {}  # By UID, with the one that has been idle for longest first.
        self._queues: dict[str | None, dict[LeaseRequest, None]] = {}  # By image. Each is ordered, and none is empty.
        self._failures: dict[str, tuple[str, float]] = {}  # By image: why and when it did not come up.

    def update(self, roster: SandboxRoster) -> None:
        """Takes in the operator's newest view."""
        ready = {sandbox.slot: sandbox for sandbox in roster.ready}
        problems = {problem.slot: problem for problem in roster.problems}
        pods = {uid: pod for uid, pod in self._pods.items() if pod.use is PodUse.LEASED}
        for index, slot in enumerate(self._slots):
            slot.problem = problems.get(index)
            slot.pod = None
            if sandbox := ready.get(index):
                slot.pod = pods[sandbox.uid] = self._pods.get(sandbox.uid) or _Pod(sandbox)
        self._pods = pods
        self._idle = {uid: pod for uid, pod in self._idle.items() if uid in pods}

    def demand(self) -> SandboxDemand:
        images = {index: slot.image for index, slot in enumerate(self._slots) if slot.image}
        return SandboxDemand(images=images, discarded=[sandbox.uid for sandbox in self.pods(PodUse.DISCARDED)])

    def pods(self, use: PodUse) -> list[ReadySandbox]:
        return [pod.sandbox for pod in self._pods.values() if pod.use is use]

    def checked(self, uid: str, error: str | None, now: float) -> None:
        """Takes in the result of a new pod's check."""
        pod = self._pods.get(uid)
        if not pod or pod.use is not PodUse.UNCHECKED:
            return
        slot = self._slots[pod.sandbox.slot]
        if error:
            pod.use = PodUse.DISCARDED
            slot.failed_checks += 1
            slot.check_error = error
        else:
            slot.failed_checks = 0
            pod.serves_until = now
            self._make_idle(pod)

    def enqueue(self, request: LeaseRequest) -> None:
        """Puts a request in line by its time of arrival, so one that was given a broken pod keeps its place."""
        queue = self._queues.setdefault(request.image, {})
        is_last = not queue or next(reversed(queue)).arrived_at <= request.arrived_at
        queue[request] = None
        if not is_last:
            self._queues[request.image] = dict.fromkeys(sorted(queue, key=lambda waiting: waiting.arrived_at))

    def cancel(self, request: LeaseRequest) -> None:
        queue = self._queues.get(request.image, {})
        queue.pop(request, None)
        if not queue:
            self._queues.pop(request.image, None)

    def release(self, sandbox: ReadySandbox, *, broken: bool) -> None:
        """Ends a lease."""
        pod = self._pods[sandbox.uid]
        if self._slots[sandbox.slot].pod is not pod:
            del self._pods[sandbox.uid]
        elif broken:
            pod.use = PodUse.DISCARDED
        else:
            self._make_idle(pod)

    def assign(self, now: float) -> list[tuple[LeaseRequest, ReadySandbox]]:
        """Returns the leases that begin now. It also gives the slots of idle pods the images that are lacking."""
        leases = []
        for pod in list(self._idle.values()):
            if not self._queues:
                break
            slot = self._slots[pod.sandbox.slot]
            first = next(iter(self._queues.get(pod.sandbox.image, ())), None)
            if slot.image != pod.sandbox.image:
                if not first or now - slot.since < OPERATOR_SECONDS:
                    continue
                self._set_image(slot, pod.sandbox.image, now)
                pod.serves_until = now
            if rival := self._rival(pod, first, now):
                self._set_image(slot, rival.image, now)
            elif first:
                self.cancel(first)
                del self._idle[pod.sandbox.uid]
                pod.use = PodUse.LEASED
                leases.append((first, pod.sandbox))
        return leases

    def expire(self, now: float) -> list[tuple[LeaseRequest, str]]:
        """Gives up the images that do not come up. Returns the requests that fail by that, each with the reason."""
        self._failures = {
            image: (reason, failed_at)
            for image, (reason, failed_at) in self._failures.items()
            if now - failed_at < REMEMBER_FAILURE_SECONDS
        }
        reasons = self.failures(now)
        self._failures |= {image: (reason, now) for image, reason in reasons.items() if image}
        reasons |= {image: reason for image, (reason, _) in self._failures.items()}
        for slot in self._slots:
            if slot.is_serving:
                slot.since = now
            elif slot.image and (slot.image in reasons or self._slot_failure(slot, now)):
                self._set_image(slot, None, now)
        return [(request, reason) for image, reason in reasons.items() for request in self._queues.pop(image, ())]

    def failures(self, now: float) -> dict[str | None, str]:
        """Returns why each image that has no working pod will not get one."""
        serving = {slot.image for slot in self._slots if slot.is_serving}
        return {
            slot.image: reason
            for slot in self._slots
            if slot.image not in serving and (reason := self._slot_failure(slot, now))
        }

    def _slot_failure(self, slot: _Slot, now: float) -> str | None:
        problem = slot.problem if slot.problem and slot.problem.image == slot.image else None
        if problem and problem.final:
            return problem.message
        if slot.failed_checks >= MAX_FAILED_CHECKS:
            return slot.check_error
        first = next(iter(self._queues.get(slot.image, ())), None)
        if first and now - max(slot.since, first.arrived_at) > self._patience_seconds:
            reason = problem.message if problem else "its image is still being pulled, or the operator is not running"
            return f"no pod was ready within {self._patience_seconds:.0f} s: {reason}"
        return None

    def _rival(self, pod: _Pod, first: LeaseRequest | None, now: float) -> LeaseRequest | None:
        """Returns the request for another image that should get this pod's slot. `first` is next in its own line."""
        images = self._queues.keys() - {pod.sandbox.image} - self._failures.keys()
        if not images or (first and first.arrived_at <= pod.serves_until):
            return None
        busy_images = set()
        available = Counter[str | None]()  # The pods that are idle or on their way.
        for slot in self._slots:
            if slot.pod and slot.pod.use is PodUse.LEASED:
                busy_images.add(slot.image)
            elif not (slot.problem and now - slot.since > STUCK_SECONDS):
                available[slot.image] += 1

        wait_seconds = WAIT_BEFORE_TAKING_BUSY_SECONDS if first else WAIT_BEFORE_TAKING_SPARE_SECONDS
        rivals = []
        for image in images:
            request = next(islice(self._queues[image], available[image], None), None)
            if not request or (first and first.arrived_at < request.arrived_at):
                continue
            has_pods = image in busy_images or available[image]
            if not has_pods or now - request.arrived_at >= wait_seconds:
                rivals.append(request)
        return min(rivals, key=lambda request: request.arrived_at, default=None)

    def _make_idle(self, pod: _Pod) -> None:
        pod.use = PodUse.IDLE
        self._idle[pod.sandbox.uid] = pod

    def _set_image(self, slot: _Slot, image: str | None, now: float) -> None:
        slot.image = image
        slot.since = now
        slot.failed_checks = 0
