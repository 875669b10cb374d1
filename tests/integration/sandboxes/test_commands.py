"""Commands and files within one lease."""

import errno
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.sandboxes.protocol import CommandResult
from tests.support.sandboxes import run_python, wait_until


def test_a_command_gives_its_outputs_and_exit_code(sandbox):
    assert sandbox.run("cat; echo $WORD >&2; exit 3", "é\n", env={"WORD": "b"}) == CommandResult(3, "é\n", "b\n")
    assert sandbox.run(["echo", "$HOME", "a b"]).stdout == "$HOME a b\n"
    assert sandbox.run("cat").stdout == ""
    assert sandbox.run(r"printf '\377'").stdout == "\ufffd"
    assert sandbox.run("kill -SEGV $$").exit_code == 139
    assert sandbox.run("yes | head -1") == CommandResult(0, "y\n", "")


@pytest.mark.parametrize(
    ("command", "exit_code", "reason"),
    [(["nowhere"], 127, "No such file"), (["/tmp"], 126, "denied"), ("a\0b", 126, "null"), ("#" * 10**6, 126, "long")],
    ids=["missing", "folder", "NUL", "long"],
)
def test_a_command_that_cannot_start_is_a_result(sandbox, command, exit_code, reason):
    result = sandbox.run(command)
    assert result.exit_code == exit_code
    assert reason in result.stderr


def test_a_callers_mistake_is_named_and_keeps_the_lease(sandbox):
    with pytest.raises(ValueError, match="timeout must be a positive number"):
        sandbox.run("true", timeout=0)
    with pytest.raises(ValueError, match="command is an empty list"):
        sandbox.run([])
    with pytest.raises(TypeError, match="env must hold only text"):
        sandbox.run("true", env={"A": 1})
    with pytest.raises(TypeError, match="data must be text or bytes"):
        sandbox.write("a", 5)
    assert sandbox.run("true").exit_code == 0


def test_a_large_input_arrives_whole_or_may_be_left_unread(sandbox):
    assert sandbox.run("wc -c", bytes(3_000_000)).stdout == "3000000\n"
    assert sandbox.run("head -c 2", b"a" * 3_000_000) == CommandResult(0, "aa", "")


def test_a_background_process_lasts_and_may_go_on_printing(sandbox):
    started = sandbox.run("mkfifo go; (read < go; head -c 500000 /dev/zero && touch printed) & echo started")
    assert started == CommandResult(0, "started\n", "")
    assert sandbox.run("echo > go; until [ -e printed ]; do sleep 0.01; done", timeout=20) == CommandResult(0, "", "")


def test_commands_run_side_by_side(sandbox):
    sandbox.run("mkfifo pipe")
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(sandbox.run, ["cat pipe", "echo hello > pipe"]))
    assert results[0].stdout == "hello\n"


def test_close_ends_another_threads_command(sandbox):
    with ThreadPoolExecutor() as threads:
        running = threads.submit(sandbox.run, "touch started; sleep 30")
        wait_until(lambda: sandbox.run("ls").stdout)
        closed_at = time.monotonic()
        sandbox.close()
        with pytest.raises(InfrastructureFault, match="was closed"):
            running.result()
    assert time.monotonic() - closed_at < 5
    with pytest.raises(InfrastructureFault, match="was closed"):
        sandbox.read("started")


def test_files_go_both_ways(sandbox):
    contents = bytes(range(256)) * 8000
    sandbox.write("a/b/ü.bin", contents)
    assert sandbox.read_bytes("/sandbox/a/b/ü.bin") == contents
    sandbox.write("a/b/ü.bin", "short")
    sandbox.write("empty", "")
    assert sandbox.run("cat a/b/ü.bin empty").stdout == "short"
    assert sandbox.read("empty") == ""


def test_what_is_no_ordinary_file_raises_at_once(sandbox):
    sandbox.run("mkfifo fifo; ln -s /dev/zero endless; ln -s /proc/self/maps agent; ln -s loop loop; touch file")
    unreadable = {"missing": errno.ENOENT, ".": errno.EISDIR, "loop": errno.ELOOP, "file/below": errno.ENOTDIR}
    for path, code in (unreadable | dict.fromkeys(["fifo", "endless", "agent", "a\0b"], errno.EINVAL)).items():
        with pytest.raises(OSError, match=rf"Errno {code}\]"):
            sandbox.read(path)
    for path, code in {"fifo": errno.ENXIO, ".": errno.EISDIR, "/usr/bin/a": errno.EROFS}.items():
        with pytest.raises(OSError, match=rf"Errno {code}\]"):
            sandbox.write(path, bytes(1_000_000))
    with pytest.raises(FileNotFoundError, match="'missing'"):
        sandbox.read("missing")


def test_terminals_process_pools_and_preallocation_work(sandbox):
    source = """
        import multiprocessing, os
        main, terminal = os.openpty()
        os.posix_fallocate(os.open("a", os.O_RDWR | os.O_CREAT), 0, 10000)
        with multiprocessing.Pool(2) as workers:
            print(os.isatty(terminal), os.path.getsize("a"), workers.map(abs, [-1, -2]))
    """
    assert run_python(sandbox, source) == CommandResult(0, "True 10000 [1, 2]\n", "")
