import asyncio

from nrl_operator.controller.cache import Cache, RunObjects
from nrl_operator.kube.work_queue import ConcurrencyLimit, WorkQueue

KEY = ("ns", "run")


def run(version, generation=1, uid="a"):
    metadata = {"namespace": "ns", "name": "run", "uid": uid, "generation": generation}
    return {"metadata": metadata | {"resourceVersion": str(version)}}


def pod(uid):
    labels = {"nrl.dev/run": "run", "nrl.dev/uid": "a"}
    return {
        "metadata": {"namespace": "ns", "name": uid, "uid": uid, "labels": labels, "resourceVersion": "1"},
        "spec": {},
    }


def test_only_a_new_spec_or_a_new_run_asks_for_a_reconcile():
    cache = Cache()
    keys = [cache.on_run_event(event) for event in (run(1), run(3), run(2), run(4, generation=2), run(5, 2, uid="b"))]
    assert keys == [KEY, None, None, KEY, KEY]


def test_a_late_event_does_not_undo_our_own_write():
    cache = Cache()
    cache.on_run_event(run(10))
    cache.on_run_event(run(9))
    assert cache[KEY].run == run(10)


def test_a_late_deletion_does_not_remove_a_new_run_of_the_same_name():
    cache = Cache()
    cache.on_run_event(run(10, uid="new"))
    cache.on_run_event(run(9, uid="old"), deleted=True)
    assert cache[KEY].run == run(10, uid="new")


def test_a_live_read_drops_what_vanished_but_not_what_came_meanwhile():
    cache = Cache()
    cache.on_pod_event(pod("vanished"))
    before = cache[KEY]
    cache.on_pod_event(pod("new"))
    cache.forget_missing(KEY, before, RunObjects())
    assert [state.name for state in cache[KEY].own_pods("a")] == ["new"]


def test_requests_during_a_reconcile_become_one_more_and_errors_are_retried():
    async def scenario():
        calls = []
        done = asyncio.Event()

        async def reconcile(key):
            calls.append(key)
            if len(calls) == 1:
                for _ in range(5):
                    queue.add(key)
            elif len(calls) == 2:
                raise ConnectionError
            elif len(calls) == 3:
                return 0.01
            else:
                done.set()
            return None

        queue = WorkQueue(reconcile, ConcurrencyLimit(), first_backoff=0.01)
        queue.add(KEY)
        await asyncio.wait_for(done.wait(), 5)
        await asyncio.sleep(0.1)
        return calls

    assert asyncio.run(scenario()) == [KEY] * 4


def test_runs_whose_pods_hang_hold_up_no_other():
    async def scenario():
        limit = ConcurrencyLimit(2)
        done = asyncio.Event()

        async def reconcile(key):
            if key == KEY:
                done.set()
                return
            async with limit.released():
                await asyncio.Event().wait()

        queue = WorkQueue(reconcile, limit)
        for key in [*(("ns", str(number)) for number in range(10)), KEY]:
            queue.add(key)
        return await asyncio.wait_for(done.wait(), 5)

    assert asyncio.run(scenario())
