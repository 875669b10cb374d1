"""A breakpoint in a worker pod, reached as a user would, and the other ways into a live run."""

import json
import os
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from urllib.error import HTTPError

import pytest

from e2e.cluster.shell import KUBECONFIG
from e2e.runs import TWO_NODES
from tests.support.common import PLUGIN
from tests.support.dap import Ide, printed_configuration
from tests.support.forks import fork_trainer

LIMIT_SECONDS = 30
# In the weight sync, where the other rank then waits in a collective.
BREAKPOINT = "if dist.get_rank() == 1: answer = 6 * 7; breakpoint()"
LISTENING = """
import psutil, sys
rank = psutil.Process(int(sys.argv[1]))
adapters = [
    process for process in psutil.process_iter() if any(word.endswith("debugpy/adapter") for word in process.cmdline())
]
for process in [rank, *adapters]:
    for connection in process.net_connections("tcp"):
        if connection.status == "LISTEN":
            print(connection.laddr.ip, connection.laddr.port, sep=":")
"""


def pdb(run, typed):
    environment = os.environ | {"KUBECONFIG": str(KUBECONFIG)}
    command = [PLUGIN, "debug", run.name, "-n", run.namespace]
    result = subprocess.run(
        command, env=environment, input=typed, capture_output=True, text=True, timeout=120, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def serving(run, *arguments):
    with run.start_nrl(*arguments) as process:
        try:
            yield process.stdout
        finally:
            process.terminate()


def wait_for_pause(run, step):
    def paused(status):
        waiting = [pause for pause in status.get("paused", ()) if not pause.get("attached")]
        return waiting and status.get("progress", {}).get("step") == step

    (pause,) = run.wait(f"a pause after step {step}", paused)["paused"]
    return pause


def check_the_dashboard(run):
    direct = urllib.request.ProxyHandler({})
    browser = urllib.request.build_opener(direct, urllib.request.HTTPCookieProcessor())
    with serving(run, "dashboard", run.name) as output:
        jobs = f"{browser.open(output.readline().strip(), timeout=30).url}api/jobs/"
        assert "RUNNING" in [job["status"] for job in json.load(browser.open(jobs, timeout=30))]
        with pytest.raises(HTTPError, match="401"):
            urllib.request.build_opener(direct).open(jobs, timeout=30)


@pytest.mark.slow
def test_pdb_and_an_ide_reach_one_rank_while_the_other_waits(new_run, tmp_path):
    fork = fork_trainer(tmp_path, ("weights/sender.py", "filled = self._buffer[: bucket.size]", BREAKPOINT))
    run = new_run(
        "debugging",
        cluster=TWO_NODES,
        checkpoints={"everySteps": 100},
        code={"libraries": [fork.name]},
        deadlines={"stallSeconds": LIMIT_SECONDS},
        rollout={"weightSync": {"timeoutSeconds": LIMIT_SECONDS}},
    )
    run.nrl("launch", "-f", run.file, "--debug")
    pause = wait_for_pause(run, step=0)
    paused_at = time.monotonic()
    assert pause["who"] == "Rank 1"
    assert pause["where"].endswith("in _assemble")
    assert pause["where"] in run.nrl("status", run.name)

    stacks = run.nrl("stacks", run.name)
    assert [stacks.count(f"==> {who}") for who in ("The driver", "Rank 0", "Rank 1", "An engine")] == [1] * 4
    assert "distributed_c10d.py" in stacks.partition("==> Rank 0")[2].partition("==>")[0]
    assert run.nrl("exec", run.name, "--", "printf", "%s|", "a b", "$HOME") == "a b|$HOME|"
    run.nrl("exec", run.name, "--role=rollout", "--", "sh", "-c", "exit 7", code=7)
    check_the_dashboard(run)

    trainers = [pod for pod in run.objects("pods") if pod["metadata"]["labels"]["nrl.dev/role"] == "trainer"]
    addresses = [pod["status"]["podIP"] for pod in sorted(trainers, key=lambda pod: pod["metadata"]["name"])]
    exec_on_paused_pod = ("exec", run.name, "--role=trainer", f"--index={addresses.index(pause['address'])}", "--")

    def ports():
        return set(run.nrl(*exec_on_paused_pod, "python", "-c", LISTENING, str(pause["pid"])).split())

    time.sleep(max(0, paused_at + LIMIT_SECONDS + 5 - time.monotonic()))
    assert "(Pdb) 42\n" in pdb(run, "p answer\n")  # The end of its input leaves the rank paused.
    assert "(Pdb) 43\n" in pdb(run, "p answer + 1\ncontinue\n")

    wait_for_pause(run, step=1)
    before = ports()
    with (
        serving(run, "debug", run.name, "--ide", "--port=0", f"--project={tmp_path}") as output,
        Ide(printed_configuration(output)) as ide,
    ):
        frame = ide.stopped()
        assert frame["source"]["path"] == str(fork / "weights/sender.py")
        assert ide.variables(frame)["answer"] == "42"
        assert {port.rpartition(":")[0] for port in ports() - before} == {"127.0.0.1"}
        run.wait("the IDE to show", lambda status: any(entry.get("attached") for entry in status.get("paused", ())))
        ide.ask("continue", threadId=ide.thread)
        ide.stopped()
        run.wait_for_step(2)
        run.nrl("stop", run.name)  # While the IDE holds the rank.

    status = run.status
    assert status["phase"] == "Suspended"
    assert len(status["attempts"]) == 1
    assert status.get("paused", []) == []
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [status["progress"]["step"]]
