"""The pool on pods, with its real broker and real agents. Each agent has a loopback address in place of a pod."""

import pickle
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from e2e.cluster.shell import until
from nrl_api.errors import UserError
from nrl_api.protocol.channel import Channel
from nrl_api.protocol.sandbox_pods import ReadySandbox, SandboxRoster, SlotProblem
from nrl_operator.manifests import jobs
from nrl_operator.manifests.inputs import Owner
from nrl_trainer.infrastructure import InfrastructureFault
from nrl_trainer.sandboxes import bubblewrap_command, pod_isolation, pods
from tests.support.common import spec
from tests.support.sandboxes import install_bubblewrap

pytestmark = pytest.mark.slow
HOLD = "import pickle, sys, time; held = pickle.load(sys.stdin.buffer).acquire(); print(flush=True); time.sleep(60)"


class Cluster:
    """Stands in for the operator. Its agents share this machine's network, so nothing isolates them."""

    def __init__(self, folder, stack):
        self.folder = folder
        self.operators_end = Channel(folder, 1)
        self.stack = stack

    def start_agent(self, slot, uid):
        settings = spec(sandbox={"allowEgress": True}).sandbox
        address = f"127.0.0.{slot + 2}"
        agent = ["python3", "-I", "-S", "-B", f"{bubblewrap_command._AGENT_FOLDER}/__main__.py", "--shared-network"]
        flags = [*settings.agent_arguments(), f"--host={address}", f"--port={pods.AGENT_PORT}"]
        command = ["env", f"NRL_SANDBOX_KEY={uid}", *agent, *flags]
        process = self.stack.enter_context(bubblewrap_command.start_confined(settings, command, stdout=subprocess.PIPE))
        self.stack.callback(process.kill)
        assert process.stdout.readline().startswith(b"Listening")
        return ReadySandbox(slot=slot, uid=uid, address=address)

    def tell(self, *ready, problems=()):
        self.operators_end.sandbox_roster.write(SandboxRoster(ready=ready, problems=problems))

    def demand(self, check):
        return until(
            "the demand", lambda: (demand := self.operators_end.sandbox_demand.read()) and check(demand), 20, 0.05
        )

    def start_pool(self, **fields):
        run = spec(sandbox={"size": 1, "allowEgress": True, "acceptUnenforcedIsolation": True} | fields)
        config = jobs.job_config(Owner("ns", "run", "uid"), run, 1)
        return pods.start_pool(config.model_copy(update={"channel": str(self.folder)}))


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    install_bubblewrap()
    with socket.create_server(("127.0.0.2", 0)) as free:
        monkeypatch.setattr(pods, "AGENT_PORT", free.getsockname()[1])
    monkeypatch.setattr(pods, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(pod_isolation, "SETTLE_SECONDS", 0)
    with ExitStack() as stack:
        yield Cluster(tmp_path, stack)


def test_a_sandbox_that_reaches_the_head_is_refused_unless_the_manifest_accepts_that(cluster):
    cluster.tell(cluster.start_agent(0, "first"))
    with pytest.raises(UserError, match=r"isolation is not enforced.*acceptUnenforcedIsolation"):
        cluster.start_pool(acceptUnenforcedIsolation=False)
    with cluster.start_pool().acquire() as sandbox:
        assert sandbox.run("echo $NRL_SANDBOX_KEY.").stdout == ".\n"
    assert "The manifest accepts that" in cluster.operators_end.summary().concerns["IsolationUnenforced"]


def test_the_lease_of_a_process_that_dies_comes_back(cluster):
    cluster.tell(cluster.start_agent(0, "first"))
    pool = cluster.start_pool()
    script = f"from nrl_trainer.sandboxes import pods; pods.AGENT_PORT = {pods.AGENT_PORT}; {HOLD}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder, ThreadPoolExecutor() as threads:
        holder.stdin.write(pickle.dumps(pool))
        holder.stdin.flush()
        assert holder.stdout.readline() == b"\n"
        waiting = threads.submit(pool.acquire)
        time.sleep(0.5)
        assert not waiting.done()
        holder.kill()
        with waiting.result(timeout=20) as sandbox:
            assert sandbox.run("true").exit_code == 0


def test_another_pod_at_the_same_address_is_not_taken_for_ours(cluster):
    with ExitStack() as first_pod:
        ours = Cluster(cluster.folder, first_pod).start_agent(0, "first")
        cluster.tell(ours)
        pool = cluster.start_pool(size=2)
    until("the address to be free", lambda: socket.socket().connect_ex((ours.address, pods.AGENT_PORT)), 20, 0.05)
    cluster.start_agent(0, "other")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(pool.acquire)
        cluster.demand(lambda demand: demand.discarded == ["first"])
        assert not waiting.done()
        cluster.tell(cluster.start_agent(1, "third"))
        waiting.result(timeout=20).close()


def test_a_rows_image_is_asked_for_and_its_failure_is_named(cluster):
    cluster.tell(cluster.start_agent(0, "first"))
    pool = cluster.start_pool(imageColumn="image")
    with pytest.raises(InfrastructureFault, match="'two words' is no image's name"):
        pool.acquire("two words")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(pool.acquire, "task:1")
        cluster.demand(lambda demand: demand.images == {0: "task:1"})
        cluster.tell(problems=[SlotProblem(slot=0, image="task:1", message="it has no python3", final=True)])
        with pytest.raises(InfrastructureFault, match="no sandbox with task:1 came up: it has no python3"):
            waiting.result(timeout=20)
    cluster.demand(lambda demand: not demand.images)


def test_the_broker_serves_nobody_without_its_key(cluster):
    cluster.tell(cluster.start_agent(0, "first"))
    pool = cluster.start_pool()
    with pytest.raises(InfrastructureFault, match="closed the connection"):
        pods.PodPool(pool.settings, pool.address, pool.port, "wrong").acquire()
