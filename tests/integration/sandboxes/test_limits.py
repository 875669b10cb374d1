"""Each limit, with programs that would end by themselves soon after it. An excess never costs the sandbox."""

import pytest

from nrl_trainer.sandboxes.protocol import CommandResult
from tests.support.sandboxes import bubblewrap_pool, run_python, wait_until

pytestmark = pytest.mark.slow

MEMORY = "sandbox: the memory limit of 64 MiB was exceeded, so all processes were killed\n"
PROCESSES = "sandbox: the limit of 24 processes and threads was exceeded, so all processes were killed\n"
DISK = "sandbox: the disk limit of 8 MiB was exceeded, so all processes were killed and the largest files removed\n"
IMPORTS = "import ctypes, mmap, os, threading, time\n"


def test_a_time_out_kills_the_command_and_spares_earlier_background_processes(sandbox):
    sandbox.run("sleep 30 & echo $! > earlier")
    result = sandbox.run("trap '' TERM; set -m; sleep 30 & echo $! > own; echo begun; kill -STOP $$", timeout=2)
    assert result.timed_out
    assert result.exit_code == 124
    assert result.stdout == "begun\n"
    assert result.stderr.endswith("sandbox: the time limit of 2 s was exceeded, so the command was killed\n")
    assert sandbox.run("kill -0 $(cat earlier)").exit_code == 0
    wait_until(lambda: sandbox.run("kill -0 $(cat own)").exit_code == 1)


def test_the_spec_gives_the_default_time_out():
    with bubblewrap_pool(size=1, timeoutSeconds=1) as pool, pool.acquire() as sandbox:
        assert sandbox.run("sleep 10").timed_out
        assert not sandbox.run("sleep 1.2", timeout=30).timed_out


@pytest.mark.parametrize(
    "source",
    [
        "data = b'x' * (100 << 20)",
        "os.fork(); os.fork(); data = b'x' * (25 << 20)",
        "shared = mmap.mmap(-1, 100 << 20)\nfor _ in range(100): shared.write(bytes(1 << 20))",
        "ctypes.CDLL(None).prctl(4, 0); os.fork(); data = b'x' * (50 << 20)",
        "def fill(): time.sleep(0.2); data = b'x' * (100 << 20); time.sleep(20); os._exit(0)\n"
        "threading.Thread(target=fill).start(); ctypes.CDLL(None).pthread_exit(0)",
        "libc = ctypes.CDLL(None); libc.shmat.restype = ctypes.c_void_p\nfor _ in range(10):\n"
        " address = libc.shmat(libc.shmget(0, 10 << 20, 0o600), None, 0)\n"
        " ctypes.memset(address, 1, 10 << 20); libc.shmdt(ctypes.c_void_p(address))",
    ],
    ids=["one process", "together", "shared", "undumpable", "without the first thread", "detached segments"],
)
def test_too_much_memory(sandbox, source):
    assert run_python(sandbox, f"{IMPORTS}{source}\ntime.sleep(20)") == CommandResult(137, "", MEMORY)
    assert sandbox.run("sleep 0.1; echo fine") == CommandResult(0, "fine\n", "")


def test_reserved_addresses_and_pages_shared_by_forks_do_not_count(sandbox):
    source = "space = mmap.mmap(-1, 8 << 30, prot=0); data = b'x' * (30 << 20); os.fork(); os.fork(); time.sleep(0.5)"
    assert run_python(sandbox, IMPORTS + source) == CommandResult(0, "", "")


def test_a_background_excess_is_told_with_the_next_command(sandbox):
    sandbox.run(
        """python3 -c "import time; time.sleep(0.5); data = b'x' * (100 << 20); time.sleep(20)" & echo $! > a"""
    )
    status = f"/proc/{int(sandbox.read('a'))}/status"

    def has_ended():
        with pytest.raises(OSError, match=r"No such file|Not a regular file") as raised:
            sandbox.read(status)
        return raised.type is FileNotFoundError

    wait_until(has_ended)
    assert sandbox.run("true") == CommandResult(0, "", MEMORY)
    assert sandbox.run("true") == CommandResult(0, "", "")


@pytest.mark.parametrize(
    "source",
    [
        "for _ in range(40):\n if not os.fork(): os.setsid(); break",
        "for _ in range(40):\n if not os.fork(): os._exit(0)",
        "for _ in range(40): threading.Thread(target=time.sleep, args=[20]).start()",
    ],
    ids=["processes", "zombies", "threads"],
)
def test_too_many_processes(sandbox, source):
    assert run_python(sandbox, f"{IMPORTS}{source}\ntime.sleep(20)") == CommandResult(137, "", PROCESSES)
    assert sandbox.run("ls -d /proc/[0-9]* | wc -l").stdout.strip() in ("2", "3", "4")


def test_orphans_that_have_ended_do_not_count(sandbox):
    assert sandbox.run("for i in $(seq 60); do (true &); sleep 0.005; done") == CommandResult(0, "", "")


@pytest.mark.parametrize(
    "command",
    [
        "head -c 20M /dev/zero > large",
        "head -c 3M /dev/zero | tee a /tmp/b > /dev/shm/c",
        "mkdir locked; head -c 5M /dev/zero > locked/a; chmod 0 locked; head -c 5M /dev/zero > b",
        "exec 3> a 4> b; rm a b; head -c 5M /dev/zero >&3; head -c 5M /dev/zero >&4; sleep 20",
    ],
    ids=["one file", "three volumes", "unreadable folder", "deleted files"],
)
def test_too_much_disk(sandbox, command):
    sandbox.write("solution.py", "kept")
    result = sandbox.run(command)
    assert result.exit_code == 137
    assert result.stderr.endswith(DISK)
    assert sandbox.run("cat solution.py") == CommandResult(0, "kept", "")


@pytest.mark.parametrize("command", ["seq 3000 | xargs touch", "mkdir -p $(printf 'a/%.0s' $(seq 300))"])
def test_too_many_or_too_deep_files_are_all_removed(sandbox, command):
    assert sandbox.run(command) == CommandResult(137, "", DISK)
    assert sandbox.run("ls -A") == CommandResult(0, "", "")


def test_links_holes_and_locked_folders_are_measured_as_they_are(sandbox):
    command = "head -c 5M /dev/zero > a; ln a b; ln -s /usr c; truncate -s 7M hole; mkdir -m 0 locked"
    assert sandbox.run(command) == CommandResult(0, "", "")
    assert sandbox.run("stat -c %a locked").stdout == "0\n"


def test_a_write_beyond_the_disk_is_refused(sandbox):
    sandbox.write("a", bytes(5 << 20))
    sandbox.write("a", bytes(6 << 20))
    with pytest.raises(OSError, match="would exceed the sandbox's disk limit"):
        sandbox.write("b", bytes(5 << 20))
    assert sandbox.run("ls") == CommandResult(0, "a\n", "")


def test_a_huge_file_is_not_read():
    with bubblewrap_pool(size=1) as pool, pool.acquire() as sandbox:
        sandbox.run("truncate -s 65M huge")
        with pytest.raises(OSError, match="larger than the 64 MiB"):
            sandbox.read("huge")


def test_a_long_output_keeps_its_start_and_end_and_the_exit_code(sandbox):
    result = sandbox.run("seq 1000000")
    assert result.exit_code == 0
    assert len(result.stdout) == 1 << 20
    start, end = result.stdout.split("\n[...]\n")
    whole = "".join(f"{number}\n" for number in range(1, 1000001))
    assert whole.startswith(start)
    assert whole.endswith(end)
    assert result.stderr == "sandbox: the output exceeded 1048576 bytes, so its middle was left out\n"
    assert sandbox.run("head -c 1M /dev/zero") == CommandResult(0, "\0" * (1 << 20), "")
