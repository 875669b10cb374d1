"""Who gets which sandbox pod, with a stand-in for the operator and a clock that the test moves."""

import random
from itertools import count

import pytest

from nrl_api.protocol.sandbox_pods import ReadySandbox, SandboxRoster, SlotProblem
from nrl_trainer.sandboxes.pod_slots import LeaseRequest, PodUse, SlotTable

PATIENCE = 900
START_SECONDS = 5


class Pool:
    """A table with an operator. The image `missing` cannot be pulled, and `huge` is pulled for ever."""

    def __init__(self, size):
        self.now = 0
        self.table = SlotTable(size, PATIENCE, self.now)
        self.operator_runs = True
        self.uids = map(str, count())
        self.pods = {slot: (self.new_pod(slot, None), 0) for slot in range(size)}
        self.replacements = 0
        self.leases = {}
        self.served = []
        self.errors = {}
        self.tick(0)

    def new_pod(self, slot, image):
        return ReadySandbox(slot=slot, image=image, uid=next(self.uids), address="10.0.0.1")

    def ask(self, image=None):
        self.now += 0.001
        request = LeaseRequest(image, self.now)
        self.table.enqueue(request)
        self.assign()
        return request

    def give_back(self, request, broken=False):
        self.table.release(self.leases.pop(request), broken=broken)
        self.assign()

    def assign(self):
        for request, pod in self.table.assign(self.now):
            assert pod.image == request.image
            assert pod not in self.leases.values()
            self.leases[request] = pod
            self.served.append(request)

    def tick(self, seconds=1, check_error=None):
        self.now += seconds
        if self.operator_runs:
            self.reconcile()
        for pod in self.table.pods(PodUse.UNCHECKED):
            self.table.checked(pod.uid, check_error, self.now)
        self.errors |= dict(self.table.expire(self.now))
        self.assign()

    def wait(self, seconds, **options):
        for _ in range(seconds):
            self.tick(**options)

    def reconcile(self):
        demand = self.table.demand()
        for slot, (pod, _) in self.pods.items():
            if pod.image != demand.images.get(slot) or pod.uid in demand.discarded:
                assert pod not in self.leases.values(), "a leased pod is deleted"
                self.pods[slot] = (self.new_pod(slot, demand.images.get(slot)), self.now + START_SECONDS)
                self.replacements += 1
        started = [pod for pod, ready_at in self.pods.values() if self.now >= ready_at]
        ready = [pod for pod in started if pod.image not in ("missing", "huge")]
        problems = [
            SlotProblem(slot=pod.slot, image=pod.image, message="not found", final=True)
            for pod in started
            if pod.image == "missing"
        ]
        self.table.update(SandboxRoster(ready=ready, problems=problems))


def test_requests_are_served_in_their_order_and_one_that_met_a_broken_pod_keeps_its_place():
    pool = Pool(1)
    first, second, third = pool.ask(), pool.ask(), pool.ask()
    pool.give_back(first, broken=True)
    pool.table.enqueue(first)
    pool.wait(START_SECONDS + 1)
    pool.give_back(first)
    pool.give_back(second)
    assert pool.served == [first, first, second, third]
    assert pool.replacements == 1


def test_a_request_that_was_given_up_takes_no_pod():
    pool = Pool(1)
    first, second, third = pool.ask(), pool.ask(), pool.ask()
    pool.table.cancel(second)
    pool.give_back(first)
    assert pool.served == [first, third]


def test_a_pod_that_vanished_while_it_was_leased_does_not_come_back():
    pool = Pool(1)
    holder = pool.ask()
    pool.pods[0] = (pool.new_pod(0, None), 0)
    pool.tick()
    second, third = pool.ask(), pool.ask()
    pool.give_back(holder)
    assert pool.served == [holder, second]
    assert third not in pool.leases


@pytest.mark.parametrize(
    ("size", "images", "order", "replacements"),
    [
        (1, "ababab", "aaabbb", 2),  # A new pod serves all that wait for it.
        (2, "ab", "ab", 2),
        (4, "a", "a", 1),
        (4, "aaaa", "aaaa", 4),
    ],
)
def test_a_slot_changes_its_image_no_more_than_is_needed(size, images, order, replacements):
    pool = Pool(size)
    for image in images:
        pool.ask(image)
    for _ in range(60):
        pool.tick()
        for request in list(pool.leases):
            pool.give_back(request)
    assert "".join(request.image for request in pool.served) == order
    assert pool.replacements == replacements


def test_a_steady_stream_for_one_image_does_not_starve_another():
    pool = Pool(1)
    pool.ask()
    other = pool.ask("a")
    for _ in range(START_SECONDS + 2):
        pool.ask()
        for request in list(pool.leases):
            pool.give_back(request)
        pool.tick()
    assert other in pool.served


def test_an_image_that_cannot_be_pulled_fails_its_requests_and_gives_its_slots_back():
    pool = Pool(2)
    requests = [pool.ask("missing") for _ in range(3)]
    pool.wait(START_SECONDS + 1)
    assert pool.errors == dict.fromkeys(requests, "not found")
    replay = pool.ask("missing")
    pool.tick()
    assert pool.errors[replay] == "not found"
    assert pool.table.demand().images == {}

    pool.wait(300)
    pool.ask("missing")
    assert list(pool.table.demand().images.values()) == ["missing"]


def test_an_image_that_never_comes_up_is_an_error_and_no_hang():
    pool = Pool(2)
    request = pool.ask("huge")
    pool.tick(PATIENCE - 1)
    assert not pool.errors
    pool.tick(2)
    assert "no pod was ready within 900 s" in pool.errors[request]


def test_a_long_wait_for_a_leased_pod_is_no_error():
    pool = Pool(1)
    holder = pool.ask()
    waiting = [pool.ask(), pool.ask("a")]
    pool.tick(5 * PATIENCE)
    pool.give_back(holder)
    pool.give_back(waiting[0])
    pool.wait(START_SECONDS + 1)
    assert pool.served == [holder, *waiting]


def test_pods_that_keep_failing_their_check_are_an_error():
    pool = Pool(1)
    request = pool.ask("a")
    pool.wait(4 * (START_SECONDS + 1), check_error="it cannot be reached")
    assert pool.errors == {request: "it cannot be reached"}
    assert not pool.served


def test_without_the_operator_the_pods_that_there_are_go_on_serving():
    pool = Pool(1)
    pool.operator_runs = False
    other = pool.ask("a")
    plain = pool.ask()
    pool.wait(31)
    assert pool.served == [plain]

    pool.operator_runs = True
    pool.wait(3)
    pool.give_back(plain)
    pool.wait(START_SECONDS + 1)
    assert pool.served == [plain, other]


@pytest.mark.parametrize("seed", range(10))
def test_every_request_of_a_random_mix_is_served(seed):
    rng = random.Random(seed)
    pool = Pool(rng.choice([1, 2, 5]))
    requests = []
    for second in range(1500):
        if second < 200 and rng.random() < 0.3:
            requests.append(pool.ask(rng.choice([None, "a", "b", "c"])))
        for request in list(pool.leases):
            if rng.random() < 0.3:
                pool.give_back(request)
        pool.tick()
    assert len(pool.served) == len(requests)
    assert pool.replacements < len(requests)
    for image in (None, "a", "b", "c"):
        assert [r for r in pool.served if r.image == image] == [r for r in requests if r.image == image]
