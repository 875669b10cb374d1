"""The pool on this machine: what its sandboxes see, who gets them, and what is left of them."""

import pickle
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from nrl_api.errors import UserError
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.sandboxes import bubblewrap, bubblewrap_command
from tests.support.sandboxes import bubblewrap_pool, install_bubblewrap, run_python, wait_until

pytestmark = pytest.mark.slow

HOLDER = """
import pickle, sys, time
sandbox = pickle.load(sys.stdin.buffer).acquire()
sandbox.write("note", "")
print("leased", flush=True)
time.sleep(60)
"""
OWNER = """
import time
from tests.support.sandboxes import bubblewrap_pool
bubblewrap_pool(size=2).acquire().run("setsid sleep 60 &")
print("leased", flush=True)
time.sleep(60)
"""


def agents():
    return [process for process in psutil.Process().children(recursive=True) if "--from-stdin" in process.cmdline()]


def test_a_sandbox_sees_nothing_of_the_user(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "secret")
    with bubblewrap_pool(size=1) as pool, pool.acquire() as sandbox:
        assert "secret" not in sandbox.run("env").stdout
        for path in (tmp_path, __file__, Path.home(), "/etc/shadow", "/usr/src", "/run", "/sys", "/var"):
            assert sandbox.run(["test", "-e", str(path)]).exit_code == 1, path
        writable = sandbox.run("find / -path /proc -prune -o -type d -writable -print -o -path '/usr/*/*' -prune")
        # /dev/pts can hold only terminals.
        assert sorted(writable.stdout.split()) == ["/dev/pts", "/dev/shm", "/sandbox", "/tmp"]
        assert all(agent.uids().real != 0 for agent in agents())


@pytest.mark.parametrize("allows_egress", [False, True])
def test_only_egress_gives_it_the_network(allows_egress):
    with socket.create_server(("127.0.0.1", 0)) as server, bubblewrap_pool(size=1, allowEgress=allows_egress) as pool:
        connect = f"import socket; socket.create_connection({server.getsockname()})"
        with pool.acquire() as sandbox:
            assert (run_python(sandbox, connect).exit_code == 0) == allows_egress


def test_a_program_with_egress_gets_no_sandbox_from_the_pool():
    with bubblewrap_pool(size=2, allowEgress=True) as pool, pool.acquire() as sandbox:
        source = f"import socket; s = socket.socket(socket.AF_UNIX); s.connect({pool._address!r}); print(s.recv(99))"
        assert run_python(sandbox, source).stdout == "b''\n"


def test_waiters_are_served_in_order():
    served = []

    def use(number):
        with pool.acquire():
            served.append(number)

    with bubblewrap_pool(size=1) as pool, ThreadPoolExecutor(5) as threads, pool.acquire():
        for number in range(5):
            threads.submit(use, number)
            time.sleep(0.2)
        assert not served
    assert served == [0, 1, 2, 3, 4]


def test_the_pool_grows_to_its_size():
    with bubblewrap_pool(size=6) as pool, ThreadPoolExecutor() as threads:
        leased = [pool.acquire() for _ in range(6)]
        seventh = threads.submit(pool.acquire)
        time.sleep(1)
        assert not seventh.done()
        leased[0].close()
        assert seventh.result(20).run("true").exit_code == 0


def test_a_copy_shares_the_sandboxes_and_its_death_frees_one():
    with bubblewrap_pool(size=1) as pool, ThreadPoolExecutor() as threads:
        with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            holder.stdin.write(pickle.dumps(pool))
            holder.stdin.flush()
            assert holder.stdout.readline() == b"leased\n"
            waiting = threads.submit(pool.acquire)
            time.sleep(0.5)
            is_served_early = waiting.done()
            holder.kill()
        assert not is_served_early
        assert waiting.result(20).run("ls").stdout == ""


def test_nothing_outlasts_a_killed_owner():
    with subprocess.Popen([sys.executable, "-c", OWNER], stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline() == b"leased\n"
        descendants = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert len(descendants) >= 4

    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(is_alive, descendants)))


def test_a_pool_outlasts_the_thread_that_made_it_and_its_close_wakes_waiters():
    with ThreadPoolExecutor() as threads:
        pool = threads.submit(bubblewrap_pool, size=1).result()
        sandbox = threads.submit(pool.acquire).result()
    with pool, ThreadPoolExecutor() as threads:
        assert sandbox.run("sleep 0.2").exit_code == 0
        waiting = threads.submit(pool.acquire)
        time.sleep(0.2)
        pool.close()
        with pytest.raises(InfrastructureFault, match="the pool of sandboxes is closed"):
            waiting.result(20)
    with pytest.raises(InfrastructureFault, match="is lost"):
        sandbox.run("sleep 10")


def test_a_lost_sandbox_is_replaced():
    others = agents()
    with bubblewrap_pool(size=1) as pool:
        with pool.acquire() as sandbox:
            next(agent for agent in agents() if agent not in others).kill()
            with pytest.raises(InfrastructureFault, match="is lost"):
                sandbox.run("sleep 10")
        assert pool.acquire().run("true").exit_code == 0


def test_a_port_that_the_last_lease_closed_can_be_bound_again():
    source = """
        import socket
        server = socket.socket()
        server.bind(("127.0.0.1", 8000))
        server.listen()
        client = socket.create_connection(("127.0.0.1", 8000))
        server.accept()[0].close()
    """
    with bubblewrap_pool(size=1) as pool:
        for _ in range(2):
            with pool.acquire() as sandbox:
                assert run_python(sandbox, source).stderr == ""


@pytest.mark.parametrize("path", ["/dev/pts", "/dev/pts/ptmx"])
def test_terminals_work_after_a_lease_that_locked_them(path):
    with bubblewrap_pool(size=1) as pool:
        for _ in range(2):
            with pool.acquire() as sandbox:
                assert run_python(sandbox, f"import os; os.openpty(); os.chmod({path!r}, 0)").stderr == ""


def test_further_folders_are_limited_and_wiped():
    with bubblewrap_pool(size=1, folders=["/app"], disk="8Mi") as pool:
        with pool.acquire() as sandbox:
            sandbox.write("/app/note", "a")
            assert sandbox.run("head -c 5M /dev/zero | tee a > /app/b").exit_code == 137
        with pool.acquire() as sandbox:
            assert sandbox.run("find /app").stdout == "/app\n"


def test_agents_that_no_longer_start_are_a_fault(monkeypatch, caplog):
    install_bubblewrap()
    monkeypatch.setattr(bubblewrap, "require_bubblewrap", lambda: None)
    monkeypatch.setattr(bubblewrap_command, "_system_mounts", lambda _: [])
    with bubblewrap_pool(size=2) as pool, pytest.raises(InfrastructureFault):
        pool.acquire()
    assert "A sandbox could not be started: bwrap: execvp python3" in caplog.text


def test_a_rows_image_is_said_once_to_have_no_effect(caplog):
    with bubblewrap_pool(size=1, imageColumn="image") as pool:
        for _ in range(2):
            pool.acquire("example/task").close()
    assert caplog.text.count("sandbox.imageColumn has no effect on this machine") == 1


def test_a_machine_without_bubblewrap_is_refused_with_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="sudo apt install bubblewrap"):
        bubblewrap.require_bubblewrap()
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(UserError, match="use a Linux virtual machine"):
        bubblewrap.require_bubblewrap()


def test_a_bubblewrap_that_fails_is_refused_with_its_words_and_the_remedy(monkeypatch, tmp_path):
    """An option that fails stands in for AppArmor's refusal, and a file for its switch."""
    install_bubblewrap()
    (tmp_path / "switch").write_text("1\n")
    monkeypatch.setattr(bubblewrap, "_APPARMOR_SWITCH", tmp_path / "switch")
    monkeypatch.setattr(bubblewrap_command, "_system_mounts", lambda _: ["--ro-bind", "/nowhere", "/a"])
    with pytest.raises(UserError, match=r"which failed: bwrap: .*/nowhere.*; AppArmor keeps it"):
        bubblewrap.require_bubblewrap()
