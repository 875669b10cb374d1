"""`expose`, from a sandbox that has no network to servers of the test's."""

import socketserver
import threading
from contextlib import contextmanager

import pytest

from nrl_trainer.sandboxes.protocol import CommandResult
from tests.support.sandboxes import bubblewrap_pool, run_python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pool():
    with bubblewrap_pool(size=1) as started:
        yield started


@contextmanager
def serving(handle):
    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 128

        def finish_request(self, connection, _):
            handle(connection)

    with Server(("127.0.0.1", 0), None) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def echo(connection):
    while data := connection.recv(65536):
        connection.sendall(data)


def test_only_an_exposed_port_is_reached_and_only_during_its_lease(pool):
    with serving(echo) as port:
        for _ in range(2):
            with pool.acquire() as sandbox:
                assert not sandbox.can_reach("127.0.0.1", port)
                assert not sandbox.can_reach("127.0.0.1", 28100)
                assert sandbox.expose(port) == 28100
                assert sandbox.expose(port) == 28100
                assert sandbox.run("exec 3<> /dev/tcp/127.0.0.1/28100; echo a >&3; head -1 <&3").stdout == "a\n"


def test_more_connections_than_are_carried_at_once_all_stream(sandbox):
    source = """
        import os, socket
        from concurrent.futures import ThreadPoolExecutor
        def talk(_):
            with socket.create_connection(("127.0.0.1", int(os.environ["PORT"]))) as connection:
                answers = connection.makefile("rb")
                for size in (1, 10, 50000, 50000, 50000, 50000):
                    data = os.urandom(size)
                    connection.sendall(data)
                    assert answers.read(size) == data
                connection.sendall(b"last")
                connection.shutdown(socket.SHUT_WR)
                return answers.read()
        print(list(ThreadPoolExecutor(80).map(talk, range(160))).count(b"last"))
    """
    with serving(echo) as port:
        assert run_python(sandbox, source, env={"PORT": str(sandbox.expose(port))}) == CommandResult(0, "160\n", "")


def test_a_connection_that_is_not_read_holds_up_only_its_sender(sandbox):
    sent = threading.Event()

    def send_much(connection):
        connection.sendall(bytes(64 << 20))
        sent.set()

    with serving(send_much) as port:
        connect = f"exec 3< /dev/tcp/127.0.0.1/{sandbox.expose(port)}"
        sandbox.run(f"mkfifo go size; ({connect}; read < go; wc -c <&3 > size) &")
        assert sandbox.run("sleep 1; echo free").stdout == "free\n"
        assert not sent.is_set()
        assert sandbox.run("echo > go; cat size").stdout == f"{64 << 20}\n"


def test_the_end_of_a_lease_closes_its_connections(sandbox):
    connected = threading.Event()
    ended = threading.Event()

    def wait_for_end(connection):
        connected.set()
        connection.recv(1)
        ended.set()

    with serving(wait_for_end) as port:
        sandbox.run(f"sleep 30 < /dev/tcp/127.0.0.1/{sandbox.expose(port)} &")
        assert connected.wait(20)
        assert not ended.is_set()
        sandbox.close()
        assert ended.wait(20)
