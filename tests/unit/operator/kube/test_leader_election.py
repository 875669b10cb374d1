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
        self.partitioned = False

    async def get(self, *_):
        if self.partitioned:
            raise TimeoutError
        lease = self.server.lease
        await asyncio.sleep(0)  # So that two race.
        return lease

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


def test_one_that_is_partitioned_stops_before_the_other_begins_and_then_gives_way():
    async def scenario():
        clients, (first, second), keeping = pair()
        await first.wait_until_acquired()
        clients[0].partitioned = True
        await second.wait_until_acquired()
        assert first.held is False
        assert second.held is True
        clients[0].partitioned = False
        await keeping[0]
        assert first.held is False
        assert keeping[1].done() is False

    asyncio.run(asyncio.wait_for(scenario(), 10))


def test_an_outage_of_the_server_only_pauses_the_leader():
    async def scenario():
        clients, (first, _), keeping = pair()
        await first.wait_until_acquired()
        clients[0].partitioned = clients[1].partitioned = True
        await asyncio.sleep(2 * SECONDS)
        assert first.held is False
        assert keeping[0].done() is False
        clients[0].partitioned = False
        while not first.held:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(scenario(), 10))


def test_a_released_lease_is_free_at_once():
    async def scenario():
        server = Server()
        first, second = (Lease(Client(server), "ns", "lease", name, 3600) for name in "ab")
        keeping = asyncio.create_task(first.keep())
        await first.wait_until_acquired()
        keeping.cancel()
        await first.release()
        keeping = asyncio.create_task(second.keep())
        await second.wait_until_acquired()
        assert server.lease["spec"]["holderIdentity"] == "b"
        assert server.lease["spec"]["leaseTransitions"] == 1

    asyncio.run(asyncio.wait_for(scenario(), 10))
