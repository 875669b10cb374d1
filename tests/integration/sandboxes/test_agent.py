"""The agent as in a pod: one lease at a time, a clean sandbox for each, and out of its programs' reach."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from nrl_api.spec.sandbox import SandboxPoolSpec
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.sandboxes import bubblewrap_command, client
from nrl_trainer.sandboxes.protocol import CommandResult
from tests.support.sandboxes import install_bubblewrap, listening_agent, run_python

pytestmark = pytest.mark.slow

AGENT = "python3 -I -S -B /opt/nrl/agent/__main__.py --host=127.0.0.1 --port=0 " + " ".join(
    SandboxPoolSpec().agent_arguments()
)
LITTER = """
    import contextlib, ctypes, os, socket, time
    if not os.fork():
        os.setsid()
        time.sleep(30)
    terminal, other_end = os.openpty()
    os.write(terminal, b"a\\n")
    assert ctypes.CDLL(None).shmget(7, 4096, 0o1000) >= 0
    for folder in ("/sandbox", "/tmp", "/dev/shm"):
        os.chdir(folder)
        with contextlib.suppress(OSError):  # A tmpfs has these from Linux 6.6 on.
            os.setxattr(".", "user.note", b"a")
        open(b"-\\xff\\n", "w").close()
        os.mkfifo("fifo")
        os.symlink("/usr", "link")
        socket.socket(socket.AF_UNIX).bind("socket")
        for _ in range(100):
            os.mkdir("d" * 200)
            os.chdir("d" * 200)
            os.chmod("..", 0)
        os.utime(folder, (0, 0))
"""
VIEW = """
    import os, time
    for folder in ("/sandbox", "/tmp", "/dev/shm"):
        status = os.stat(folder)
        print(os.listdir(folder), os.listxattr(folder), status.st_mode, status.st_mtime > 1)
    print(sum(name.isdigit() for name in os.listdir("/proc")), open("/proc/sysvipc/shm").readlines()[1:])
    print(os.getcwd(), os.uname().nodename, os.environ, {"a", "b", "c", "d"}, os.listdir("/proc/self/fd"))
"""
REACH_FOR_THE_AGENT = """
    import ctypes, os, resource, signal
    libc = ctypes.CDLL(None)
    attempts = {
        "kill": lambda: os.kill(1, signal.SIGKILL),
        "limits": lambda: resource.prlimit(1, resource.RLIMIT_CPU, (0, 0)),
        "priority": lambda: os.setpriority(os.PRIO_PROCESS, 1, 19),
        "user's priority": lambda: os.setpriority(os.PRIO_USER, 0, 19),
        "scheduler": lambda: os.sched_setscheduler(1, os.SCHED_IDLE, os.sched_param(0)),
        "cores": lambda: os.sched_setaffinity(1, os.sched_getaffinity(0)),
        "memory": lambda: open("/proc/1/mem"),
        "descriptors": lambda: os.readlink("/proc/1/fd/0"),
        "OOM score": lambda: open("/proc/1/oom_score_adj", "w"),
        "source": lambda: open("/opt/nrl/agent/reset.py", "a"),
    }
    for name, attempt in attempts.items():
        try:
            attempt()
            print(name)
        except OSError:
            pass
    results = {
        "trace": libc.ptrace(0x4206, 1, 0, 0),
        "user namespace": libc.unshare(0x10000000),
        "semaphore": libc.semget(0, 1, 0o600),
        "queue": libc.msgget(0, 0o600),
        "POSIX queue": libc.mq_open(b"/a", os.O_CREAT, 0o600, None),
        "memory file": libc.memfd_create(b"a", 0),
        "keyring": libc.syscall({"x86_64": 250, "aarch64": 219}[os.uname().machine], 0, -2, 1),
    }
    print(*(name for name, result in results.items() if result != -1), end="")
    agent = os.open("/proc/1", os.O_RDONLY)
    for number in range(1, 32):
        libc.syscall(424, agent, number, None, 0)  # pidfd_send_signal, which the filter lets through.
"""


@pytest.fixture
def agent():
    with listening_agent() as started:
        yield started


def test_a_lease_sees_nothing_of_the_last(pool):
    with pool.acquire() as sandbox:
        first_view = run_python(sandbox, VIEW)
        assert first_view.exit_code == 0
        assert run_python(sandbox, LITTER) == CommandResult(0, "", "")
        last_pid = int(sandbox.run(["sh", "-c", "echo $$"]).stdout)
    with pool.acquire() as sandbox:
        assert run_python(sandbox, VIEW) == first_view
        assert int(sandbox.run("echo $$").stdout) > last_pid, "the sandbox was replaced, and not reset"


def test_programs_cannot_reach_the_agent(pool):
    with pool.acquire() as sandbox:
        assert run_python(sandbox, REACH_FOR_THE_AGENT) == CommandResult(0, "", "")
        assert sandbox.run("ls /proc/self/fd").stdout.split() == ["0", "1", "2", "3"]
        assert "Cap" not in sandbox.run("grep '^Cap.*[1-9]' /proc/self/status").stdout
    with pool.acquire() as sandbox:
        assert sandbox.run("true").exit_code == 0


def test_a_second_client_is_refused_and_a_probe_takes_no_lease(agent):
    address = ("127.0.0.1", agent.port)
    socket.create_connection(address).close()
    with socket.create_connection(address), agent.acquire() as sandbox:
        socket.create_connection(address).close()
        with pytest.raises(client.SandboxBusy):
            agent.acquire()
        assert sandbox.run("true").exit_code == 0
    for _ in range(20):
        with agent.acquire() as sandbox:
            sandbox.write("a", "")


def test_a_program_can_neither_take_the_port_nor_the_next_lease(agent):
    source = f"""
        import os, socket, time
        listener = socket.socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        try:
            listener.bind(("127.0.0.1", {agent.port}))
        except OSError:
            print("taken", flush=True)
        if not os.fork():
            for _ in range(2000):
                with socket.create_connection(("127.0.0.1", {agent.port})) as connection:
                    connection.sendall(bytes(16))
                time.sleep(0.001)
    """
    with agent.acquire() as sandbox:
        assert run_python(sandbox, source).stdout == "taken\n"
    with agent.acquire() as sandbox:
        assert sandbox.run("echo /proc/[0-9]*").stdout.count("/proc") == 2


def test_a_wrong_answer_to_the_challenge_gets_no_lease(agent):
    with socket.create_connection(("127.0.0.1", agent.port)) as connection:
        connection.recv(100)
        connection.sendall(b"a" * 16)
        assert connection.recv(100) == b""


def test_an_agent_that_was_changed_exits_after_the_lease(agent):
    with agent.acquire() as sandbox:
        sandbox.run("true")
        os.setpriority(os.PRIO_PROCESS, agent.pid, os.getpriority(os.PRIO_PROCESS, agent.pid) + 1)
    assert agent.process.wait(20) == 1
    assert agent.process.stdout.read() == b"error: the last lease has changed the agent's priority\n"
    with pytest.raises(InfrastructureFault, match="cannot be reached"):
        agent.acquire()


def test_an_agent_exits_if_a_volume_that_it_does_not_wipe_has_changed(monkeypatch):
    mounts = bubblewrap_command._system_mounts
    monkeypatch.setattr(bubblewrap_command, "_system_mounts", lambda egress: [*mounts(egress), "--tmpfs", "/data"])
    with listening_agent() as agent:
        for command in ("ls /data", "touch /data/note"):
            with agent.acquire() as sandbox:
                assert sandbox.run(command).exit_code == 0
        assert agent.process.wait(20) == 1
        assert agent.process.stdout.read() == b"error: the last lease has changed /data\n"


def test_an_agent_without_the_filter_serves_one_lease_that_is_used(monkeypatch):
    """An agent that does not know this machine's architecture stands in for a machine of another."""
    files = {
        path: text.replace(f'"{os.uname().machine}"', '"other"') for path, text in bubblewrap_command._files().items()
    }
    monkeypatch.setattr(bubblewrap_command, "_files", lambda: files)
    with listening_agent() as agent:
        agent.acquire().close()
        with agent.acquire() as sandbox:
            assert sandbox.run("true").exit_code == 0
        assert agent.process.wait(20) == 1
        assert b"serves only one lease" in agent.process.stdout.read()


def test_a_killed_agent_is_a_fault(agent):
    with agent.acquire() as sandbox:
        os.kill(agent.pid, signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(InfrastructureFault, match="is lost"):
                sandbox.run("sleep 10")


def test_a_silent_agent_is_a_fault_and_a_silent_command_is_not(agent, monkeypatch):
    monkeypatch.setattr(client, "SILENCE_SECONDS", 4)
    with agent.acquire() as sandbox:
        assert sandbox.run("sleep 6.5").exit_code == 0
        os.kill(agent.pid, signal.SIGSTOP)
        with pytest.raises(InfrastructureFault, match="silent for 4 s"):
            sandbox.run("true")


def test_the_agent_tells_whether_it_reaches_an_address(agent):
    with socket.create_server(("127.0.0.1", 0)) as listening, socket.socket() as closed, agent.acquire() as sandbox:
        closed.bind(("127.0.0.1", 0))
        assert sandbox.can_reach(*listening.getsockname())
        assert not sandbox.can_reach(*closed.getsockname())


@pytest.mark.parametrize(
    ("script", "reason"),
    [(f"{AGENT}; exit $?", "only as process 1"), (f"touch /tmp/a; exec {AGENT}", "/tmp, so that must be an empty")],
    ids=["not process 1", "files that are not its own"],
)
def test_the_agent_starts_only_in_a_sandbox_of_its_own(script, reason):
    install_bubblewrap()
    with bubblewrap_command.start_confined(SandboxPoolSpec(), ["sh", "-c", script], stderr=subprocess.PIPE) as process:
        try:
            _, errors = process.communicate(timeout=20)
        finally:
            process.kill()
    assert process.returncode == 1
    assert reason in errors.decode()


def test_our_own_python_serves_where_the_system_has_none(monkeypatch):
    if os.geteuid() == 0 and not all(folder.stat().st_mode & 1 for folder in Path(sys.base_prefix, "bin").parents):
        pytest.skip("root starts sandboxes as nobody, who cannot reach this Python")
    monkeypatch.setattr(bubblewrap_command, "_system_python", lambda: None)
    with listening_agent() as agent, agent.acquire() as sandbox:
        assert run_python(sandbox, "import sys; print(sys.version)").stdout == f"{sys.version}\n"
