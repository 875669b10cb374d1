"""The router and the engines' loops, with Ray's calls made in this process and a stand-in for the model."""

from concurrent.futures import Future

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.exceptions import RayActorError

from nrl_trainer.actors.engine_worker import EngineWorker
from nrl_trainer.engines.engine_loop import EngineLoop
from nrl_trainer.rollout import router as router_module
from nrl_trainer.rollout.router import EngineRouter
from nrl_trainer.samples import Completion, Request


class EchoEngine:
    """Finishes its newest request at each step, with the request's seed as the only token."""

    def __init__(self):
        self.requests = {}
        self.added = []
        self.steps_until_death = None

    def add_requests(self, requests):
        self.requests |= requests
        self.added.append(list(requests.values()))

    def step(self):
        if self.steps_until_death == 0:
            raise RayActorError
        if self.steps_until_death:
            self.steps_until_death -= 1
        request_id, request = self.requests.popitem()
        return {request_id: Completion([request.seed], [0.0])}


def new_worker():
    worker = EngineWorker()
    worker.engine_loop = EngineLoop(EchoEngine)
    return worker


def call_here(actor, method, *arguments, **keywords):
    future = Future()
    try:
        future.set_result(method(actor, *arguments, **keywords))
    except RayActorError as error:
        future.set_exception(error)
    return future


@pytest.fixture(autouse=True, scope="module")
def without_ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(router_module, "remote", call_here)
        patch.setattr(router_module, "finished", lambda calls, seconds: calls)
        patch.setattr(router_module, "result_of", Future.result)
        yield


def request_groups(sizes, first_seed=0):
    return [
        [Request([1], first_seed + 10 * row + number, row) for number in range(size)] for row, size in enumerate(sizes)
    ]


def seeds_of(groups):
    return [[request.seed for request in group] for group in groups]


def wait_for_tokens(router, submission):
    while (groups := router.take(submission)) is None:
        router.poll([submission], seconds=1)
    return [[completion.tokens[0] for completion in group] for group in groups]


@given(
    st.lists(st.lists(st.integers(1, 3), max_size=5), min_size=1, max_size=3),
    st.lists(st.integers(0, 6), max_size=2),
    st.none() | st.integers(0, 5),
)
def test_each_request_gets_its_own_completion_whichever_engines_die(group_sizes, lifetimes, rotation):
    workers = [new_worker() for _ in range(len(lifetimes) + 1)]
    for worker, lifetime in zip(workers, lifetimes, strict=False):
        worker.engine_loop.engine.steps_until_death = lifetime
    router = EngineRouter(workers, replaceable=True)
    submitted = {}
    for index, sizes in enumerate(group_sizes):
        groups = request_groups(sizes, first_seed=100 * index)
        submitted[router.submit(groups, rotation)] = groups
        router.flush()
    for submission, groups in submitted.items():
        assert wait_for_tokens(router, submission) == seeds_of(groups)


def test_an_engine_gets_its_whole_share_at_once_and_a_conversation_stays_on_one_engine():
    workers = [new_worker(), new_worker()]
    router = EngineRouter(workers)
    wait_for_tokens(router, router.submit(request_groups([2, 2, 2, 2]), rotation=0))
    assert [seeds_of(worker.engine_loop.engine.added) for worker in workers] == [[[0, 1, 20, 21]], [[10, 11, 30, 31]]]
    for turn in (7, 8):
        wait_for_tokens(router, router.submit([[Request([1], turn, group=3)]]))
    assert seeds_of(workers[1].engine_loop.engine.added)[1:] == [[7], [8]]


def test_the_loss_of_an_engine_that_cannot_be_replaced_is_an_error():
    worker = new_worker()
    worker.engine_loop.engine.steps_until_death = 1
    router = EngineRouter([worker])
    with pytest.raises(RayActorError):
        wait_for_tokens(router, router.submit(request_groups([2])))


def test_a_paused_engine_shows_no_progress_and_requests_wait_for_a_new_one():
    paused = new_worker()
    paused.halt()
    router = EngineRouter([paused], replaceable=True)
    submission = router.submit(request_groups([2]))
    assert not router.poll([submission], seconds=0.01)
    router.remove_engine(paused)
    assert not router.poll([submission], seconds=0.01)
    router.add_engine(new_worker())
    assert router.poll([submission], seconds=1)
    assert wait_for_tokens(router, submission) == [[0, 1]]


def test_a_conversation_keeps_its_engine_while_others_come_and_go():
    workers = [new_worker(), new_worker()]
    router = EngineRouter(workers, replaceable=True)
    for turn, engines in enumerate([workers, [*workers, new_worker()], [workers[1], new_worker()]]):
        router.set_engines(engines)
        wait_for_tokens(router, router.submit([[Request([1], turn, group=3)]]))
    assert seeds_of(workers[1].engine_loop.engine.added) == [[0], [1], [2]]


def test_routers_that_share_an_engine_each_get_their_own_completions():
    worker = new_worker()
    routers = [EngineRouter([worker]), EngineRouter([worker])]
    submissions = [router.submit([[Request([1], seed)]]) for seed, router in enumerate(routers)]
    for router in routers:
        router.flush()
    assert list(map(wait_for_tokens, routers, submissions)) == [[[0]], [[1]]]


def test_the_driver_finds_a_failure_that_only_an_episode_worker_has_met():
    worker = new_worker()
    worker.engine_loop.engine.steps_until_death = 0
    episode_router = EngineRouter([worker], replaceable=True)
    episode_router.poll([episode_router.submit(request_groups([1]))], seconds=1)
    assert episode_router.engines == []
    with pytest.raises(RayActorError):
        EngineRouter([worker]).check_engines()


def test_a_group_that_is_pinned_to_a_lost_engine_goes_to_another():
    first, second, lost = new_worker(), new_worker(), new_worker()
    router = EngineRouter([first, second, lost], replaceable=True)
    router.remove_engine(lost)
    router.pin_group(0, second)
    router.pin_group(2, lost)
    router.submit([[Request([1], seed=0, group=0)], [Request([1], seed=2, group=2)]])
    router.flush()
    assert [request.group for request in second.engine_loop.engine.added[0]] == [0]
    assert [request.group for request in first.engine_loop.engine.added[0]] == [2]
