"""Against a stand-in for the API server. e2e/test_upgrades.py has the real one."""

import asyncio
from itertools import count

from nrl_operator.kube.client import ApiError
from nrl_operator.kube.leader_election import Lease

SECONDS = 0.6


class Server:
    def __init__(self):
        self.lease = None
        self.versions = count()

    def store(self, body):
        self.lease = body | {"metadata": body["metadata"] | {"resourceVersion": str(next(self.versions))}}


class Client:
    def __init__(self, server):
        self.server = server
        self.cut_off = False

    async def get(self, *_):
        if self.cut_off:
            raise TimeoutError
        found = self.server.lease
        await asyncio.sleep(0)  # So that two race.
        return found

    async def create(self, _, body):
        return not self.server.lease and not self.server.store(body)

    async def replace(self, _, body):
        if body["metadata"]["resourceVersion"] != self.server.lease["metadata"]["resourceVersion"]:
            raise ApiError(409, "changed")
        self.server.store(body)


def pair():
    server = Server()
    clients = [Client(server), Client(server)]
    leases = [Lease(client, "ns", "lease", name, SECONDS) for client, name in zip(clients, "ab", strict=True)]
    return clients, leases, [asyncio.create_task(lease.keep()) for lease in leases]


def test_one_that_is_cut_off_stops_before_the_other_begins_and_then_gives_way():
    async def scenario():
        clients, (first, second), keeping = pair()
        await first.taken()
        clients[0].cut_off = True
        await second.taken()
        assert (first.held, second.held) == (False, True)
        clients[0].cut_off = False
        await keeping[0]
        assert (first.held, keeping[1].done()) == (False, False)

    asyncio.run(asyncio.wait_for(scenario(), 10))


def test_an_outage_of_the_server_only_pauses_the_leader():
    async def scenario():
        clients, (first, _), keeping = pair()
        await first.taken()
        clients[0].cut_off = clients[1].cut_off = True
        await asyncio.sleep(2 * SECONDS)
        assert (first.held, keeping[0].done()) == (False, False)
        clients[0].cut_off = False
        while not first.held:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(scenario(), 10))


def test_a_released_lease_is_free_at_once():
    async def scenario():
        server = Server()
        first, second = (Lease(Client(server), "ns", "lease", name, 3600) for name in "ab")
        keeping = asyncio.create_task(first.keep())
        await first.taken()
        keeping.cancel()
        await first.release()
        keeping = asyncio.create_task(second.keep())
        await second.taken()
        assert (server.lease["spec"]["holderIdentity"], server.lease["spec"]["leaseTransitions"]) == ("b", 1)

    asyncio.run(asyncio.wait_for(scenario(), 10))
