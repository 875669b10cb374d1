"""What keeps the operator's load from growing with the number of runs."""

import asyncio
from types import SimpleNamespace

from nrl_api.protocol.events import LongPollResult
from nrl_operator.controller.head_listeners import Listeners
from nrl_operator.controller.warning_events import Warnings
from nrl_operator.controller.watches import Listing
from nrl_operator.kube.work_queue import Slots, WorkQueue
from nrl_operator.policy.pod_state import PodState

KEY = ("ns", "run")


class Head:
    """Gives those answers, and then none for ever."""

    def __init__(self, name, *answers):
        self.name = name
        self.answers = list(answers)
        self.asked = []

    async def news(self, since, pause):
        self.asked.append((since, pause))
        return self.answers.pop(0) if self.answers else await asyncio.Event().wait()


def looks(*heads, crowding=1):
    async def scenario():
        woken = []
        listeners = Listeners(woken.append, lambda: crowding)
        for head in heads:
            listeners.follow(KEY, head)
            await asyncio.sleep(0.5)
        return len(woken), len(asyncio.all_tasks()) - 1

    return asyncio.run(scenario())


def test_only_news_brings_a_look():
    head = Head("a", *(LongPollResult(mark=mark, over=False) for mark in "aab"))
    assert looks(head, crowding=4) == (2, 1)
    assert head.asked == [("", 8), ("a", 8), ("a", 8), ("b", 8)]


def test_a_head_that_is_silent_or_has_ended_is_looked_at_again_and_again():
    assert looks(Head("a", None, None, None), crowding=0.01) == (3, 1)
    assert looks(Head("a", *[LongPollResult(mark="a", over=True)] * 3)) == (3, 1)


def test_a_run_has_one_listener_and_none_without_a_head():
    first = Head("a")
    same = Head("a")
    other = Head("b")
    assert looks(first, same, other) == (0, 1)
    assert [len(head.asked) for head in (first, same, other)] == [1, 0, 1]
    assert looks(Head("a"), None) == (0, 0)


def test_only_runs_that_want_another_look_make_a_crowd():
    async def scenario():
        async def reconcile(key):
            return 60 if key[0] == "live" else None

        queue = WorkQueue(reconcile, Slots())
        alone = queue.crowding()
        for key in [(kind, str(number)) for kind in ("live", "finished") for number in range(1000)]:
            queue.add(key)
        await asyncio.sleep(0.5)
        return alone, queue.crowding()

    assert asyncio.run(scenario()) == (1, 4)


def test_listed_runs_are_looked_at_once_when_the_lists_are_in():
    async def scenario():
        looked = []
        listing = Listing(looked.append, calm_seconds=0.3)
        for key in (KEY, None, ("ns", "other"), KEY):
            listing.add(key)
            await asyncio.sleep(0.1)
        early = list(looked)
        await asyncio.sleep(0.4)
        return early, sorted(looked)

    assert asyncio.run(scenario()) == ([], [("ns", "other"), KEY])


def test_the_runs_of_a_namespace_share_one_list_of_events():
    lists = []

    async def items(_, namespace, **__):
        lists.append(namespace)
        said = [("a", "3", "new"), ("a", "1", "old"), ("b", "2", "other")]
        for uid, time, message in said:
            yield {"involvedObject": {"uid": uid, "name": uid}, "lastTimestamp": time, "message": message}

    def stuck(uid):
        pod = PodState(uid, uid, "head", scheduled=True)
        return SimpleNamespace(pods=(pod,), preflights=(), owner=SimpleNamespace(namespace="ns"))

    async def scenario():
        warnings = Warnings(SimpleNamespace(items=items), fresh_seconds=0.05)
        assert await asyncio.gather(*(warnings.of(stuck(uid)) for uid in "abc")) == ["a: new", "b: other", None]
        assert lists == ["ns"]
        await asyncio.sleep(0.1)
        await warnings.of(stuck("a"))
        assert lists == ["ns", "ns"]

    asyncio.run(scenario())
