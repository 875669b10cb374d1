"""What keeps the operator's load from growing with the number of runs."""

import asyncio
from types import SimpleNamespace

from nrl_api.protocol.events import LongPollResult
from nrl_operator.controller.long_polls import LongPolls
from nrl_operator.controller.warning_events import WarningEvents
from nrl_operator.controller.watches import ListDebouncer
from nrl_operator.kube.work_queue import ConcurrencyLimit, WorkQueue
from nrl_operator.policy.pod_state import PodState

KEY = ("ns", "run")


class Head:
    """Gives those responses, and then none for ever."""

    def __init__(self, name, *responses):
        self.name = name
        self.responses = list(responses)
        self.asked = []

    async def long_poll(self, last_mark, min_seconds):
        self.asked.append((last_mark, min_seconds))
        return self.responses.pop(0) if self.responses else await asyncio.Event().wait()


def count_reconciles_and_tasks(*heads, load_factor=1, seconds_each=0.5):
    async def scenario():
        woken = []
        long_polls = LongPolls(woken.append, lambda: load_factor)
        for head in heads:
            long_polls.follow(KEY, head)
            await asyncio.sleep(seconds_each)
        return len(woken), len(asyncio.all_tasks()) - 1

    return asyncio.run(scenario())


def test_only_a_changed_summary_brings_a_reconcile():
    head = Head("a", *(LongPollResult(mark=mark, over=False) for mark in "aab"))
    assert count_reconciles_and_tasks(head, load_factor=4) == (2, 1)
    assert head.asked == [("", 8), ("a", 8), ("a", 8), ("b", 8)]


def test_a_head_that_is_silent_or_has_ended_is_reconciled_again_and_again():
    assert count_reconciles_and_tasks(Head("a", None, None, None), load_factor=0.01) == (3, 1)
    assert count_reconciles_and_tasks(Head("a", *[LongPollResult(mark="a", over=True)] * 3)) == (3, 1)


def test_a_run_has_one_long_poll_and_none_without_a_head():
    first = Head("a")
    same = Head("a")
    other = Head("b")
    assert count_reconciles_and_tasks(first, same, other, seconds_each=0.05) == (0, 1)
    assert [len(head.asked) for head in (first, same, other)] == [1, 0, 1]
    assert count_reconciles_and_tasks(Head("a"), None, seconds_each=0.05) == (0, 0)


def test_only_runs_that_want_another_reconcile_add_to_the_load():
    async def scenario():
        async def reconcile(key):
            return 60 if key[0] == "live" else None

        queue = WorkQueue(reconcile, ConcurrencyLimit())
        alone = queue.load_factor()
        for key in [(kind, str(number)) for kind in ("live", "finished") for number in range(1000)]:
            queue.add(key)
        await asyncio.sleep(0.5)
        return alone, queue.load_factor()

    assert asyncio.run(scenario()) == (1, 4)


def test_listed_runs_are_reconciled_once_when_the_lists_are_in():
    async def scenario():
        enqueued = []
        debouncer = ListDebouncer(enqueued.append, quiet_seconds=0.3)
        for key in (KEY, None, ("ns", "other"), KEY):
            debouncer.add(key)
            await asyncio.sleep(0.1)
        early = list(enqueued)
        await asyncio.sleep(0.4)
        return early, sorted(enqueued)

    assert asyncio.run(scenario()) == ([], [("ns", "other"), KEY])


def test_the_runs_of_a_namespace_share_one_list_of_events():
    lists = []

    async def items(_, namespace, **__):
        lists.append(namespace)
        events = [("a", "3", "new"), ("a", "1", "old"), ("b", "2", "other")]
        for uid, time, message in events:
            yield {"involvedObject": {"uid": uid, "name": uid}, "lastTimestamp": time, "message": message}

    def stuck(uid):
        pod = PodState(uid, uid, "head", scheduled=True)
        return SimpleNamespace(pods=(pod,), preflights=(), own_cluster=None, owner=SimpleNamespace(namespace="ns"))

    async def scenario():
        warnings = WarningEvents(SimpleNamespace(items=items), fresh_seconds=0.05)
        assert await asyncio.gather(*(warnings.newest_for(stuck(uid)) for uid in "abc")) == ["a: new", "b: other", None]
        assert lists == ["ns"]
        await asyncio.sleep(0.1)
        await warnings.newest_for(stuck("a"))
        assert lists == ["ns", "ns"]

    asyncio.run(scenario())
