"""`debug`, `stacks`, `exec` and `dashboard`, with real processes, pdb and debugpy behind a stand-in for kubectl."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.error import HTTPError

import psutil
import pytest

from kubectl_nrl.debug.attach import vscode_configuration
from nrl_pod.debugger import markers
from tests.support.common import CHECKOUT, PLUGIN
from tests.support.dap import Ide, printed_configuration

pytestmark = pytest.mark.timeout(120)
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
PRELUDE = """
import sys, threading
from pathlib import Path
from nrl_pod import stacks
from nrl_pod.debugger import hook
hook.install(sys.argv[1])
stacks.register_process(Path(sys.argv[2]), sys.argv[1])

def learn(step):
    loss = 6 * step
    breakpoint()
    loss += 1
    print(loss, flush=True)

def fail():
    def divide(count):
        return 1 / count
    try:
        divide(0)
    except ZeroDivisionError as error:
        hook.post_mortem(error)
        hook.post_mortem(error)
        raise
"""


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        for name in ("head", "trainer-a", "trainer-b", "bin"):
            (folder / name).mkdir()
        kubectl = folder / "bin/kubectl"
        kubectl.write_text(f"#!{sys.executable}\n{(CHECKOUT / 'tests/support/plugin/pods_stand_in.py').read_text()}")
        kubectl.chmod(0o755)
        self.describe()

    def describe(self, spec=None, **status):
        status = {"phase": "Running", "observedGeneration": 1, "podUid": "first"} | status
        run = {"metadata": {"name": "demo", "uid": "second", "generation": 1}, "spec": spec or {"debug": True}}
        (self.folder / "run.json").write_text(json.dumps(run | {"status": status}))

    def start(self, *command, **variables):
        self.processes.append(subprocess.Popen(command, env=os.environ | variables, **PIPES))
        return self.processes[-1]

    def program(self, code, who="Rank 1", pod="trainer-b", debug=True):
        file = self.folder / f"{pod}.py"
        prestop_folder = self.folder / pod
        file.write_text(PRELUDE + code)
        variables = {
            "NRL_DEBUG_DOOR": str(prestop_folder) if debug else "",
            "PYTHONBREAKPOINT": "ray.util.rpdb.set_trace",
        }
        process = self.start(sys.executable, file, who, prestop_folder, **variables)
        if debug:
            self.wait(lambda pauses: pauses, pod)
        return process

    def wait(self, check, pod="trainer-b"):
        deadline = time.monotonic() + 60
        while not check(pauses := markers.pauses(self.folder / pod)):
            assert time.monotonic() < deadline, pauses
            time.sleep(0.02)
        return pauses

    def nrl(self, *arguments, typed="", code=0):
        done = subprocess.run([PLUGIN, *arguments], input=typed, capture_output=True, text=True, check=False)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    def ide(self):
        return Ide(printed_configuration(self.start(PLUGIN, "debug", "demo", "--ide", "--port=0").stdout))

    def at_the_prompt(self):
        plugin = self.start(PLUGIN, "debug", "demo")
        output = ""
        while not output.endswith("(Pdb) "):
            output += plugin.stdout.read(1) or pytest.fail(plugin.stderr.read())
        return plugin


@pytest.fixture
def cluster(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A socket's path may not be long.
        monkeypatch.setenv("CLUSTER", folder)
        monkeypatch.setenv("PATH", f"{folder}/bin", prepend=":")
        fake_cluster = Cluster(Path(folder).resolve())
        yield fake_cluster
        for process in fake_cluster.processes:
            process.terminate()
            process.communicate()


def listening(process):
    sockets = psutil.Process(process.pid).net_connections("tcp")
    return {connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN}


def test_pdb_reads_changes_steps_and_continues_with_no_port_open(cluster):
    rank = cluster.program("for step in (7, 8, 9): learn(step)")
    (pause,) = cluster.wait(bool)
    assert pause["who"] == "Rank 1"
    assert pause["where"] == f"{rank.args[1]}:11 in learn"
    assert pause["attached"] is False
    assert not listening(rank)
    typed = "p loss\nprint('\\x1b]0;title\\x07')\nlearn(0)\nrun\nloss = 100\nn\np loss * 2\nc\n"
    output = cluster.nrl("debug", "demo", typed=typed)
    for words in ("(Pdb) 42\n", r"\x1b]0;title\x07", "(Pdb) 1\n", "not available", "(Pdb) 202\n", "goes on"):
        assert words in output
    assert "(Pdb) 48\n" in cluster.nrl("debug", "demo", typed="p loss\nskip\n")
    assert rank.communicate()[0].split() == ["101", "49", "55"]
    assert cluster.wait(lambda _: True) == []


def test_a_process_stays_paused_when_its_client_leaves_dies_or_is_displaced(cluster):
    rank = cluster.program("threading.Thread(target=learn, args=[7]).start()")
    assert "stays paused" in cluster.nrl("debug", "demo", typed="n\n")
    killed = cluster.at_the_prompt()
    cluster.wait(lambda pauses: pauses[0]["attached"])
    killed.kill()
    cluster.wait(lambda pauses: not pauses[0]["attached"])
    displaced = cluster.at_the_prompt()
    assert "(Pdb) 43\n" in cluster.nrl("debug", "demo", typed="p loss\nc\n")
    assert displaced.wait() == 1
    assert "another debugger has taken over" in displaced.stderr.read()
    assert rank.communicate()[0] == "43\n"


def test_a_breakpoint_set_in_pdb_keeps_the_session(cluster):
    rank = cluster.program("learn(7)")
    assert "(Pdb) 43\n" in cluster.nrl("debug", "demo", typed="tbreak 13\nc\np loss\nc\n")
    assert rank.communicate()[0] == "43\n"


def test_one_of_several_is_chosen_and_an_exception_pauses_once(cluster):
    first = cluster.program("learn(1)", "Rank 0", "trainer-a")
    second = cluster.program("fail()")
    output = cluster.nrl("debug", "demo", typed="q\n")
    assert f"Rank 0 (process {first.pid}) is paused" in output
    assert f"Also paused: Rank 1 (process {second.pid})" in output
    output = cluster.nrl("debug", "demo", "--process=rank1", typed="p count\nc\n")
    assert "in divide after ZeroDivisionError: division by zero" in output
    assert "(Pdb) 0\n" in output
    assert second.wait() == 1
    assert first.poll() is None


def test_debug_waits_for_a_pause_and_sees_through_a_stale_status(cluster):
    cluster.describe(paused=[{"who": "The driver", "where": "gone", "pid": 1}])
    assert "no process of demo is paused" in cluster.nrl("debug", "demo", "--no-wait", code=1)
    cluster.describe()
    plugin = cluster.start(PLUGIN, "debug", "demo")
    assert plugin.stderr.readline().startswith("Waiting")
    driver = cluster.program("learn(2)", "The driver", "head")
    assert "(Pdb) 12\n" in plugin.communicate("p loss\nc\n")[0]
    assert driver.wait() == 0


def test_an_ide_reads_a_variable_steps_and_continues_on_loopback_only(cluster, tmp_path):
    rank = cluster.program("learn(7); learn(8); fail()")
    cluster.describe({"debug": True, "code": {"path": str(cluster.folder)}})
    (tmp_path / "trainer-b.py").write_text(rank.args[1].read_text())
    plugin = cluster.start(PLUGIN, "debug", "demo", "--ide", "--port=0", f"--project={tmp_path}")
    with Ide(printed_configuration(plugin.stdout)) as ide:
        frame = ide.stopped()
        assert frame["name"] == "learn"
        assert frame["source"]["path"] == str(tmp_path / "trainer-b.py")
        assert ide.variables(frame)["loss"] == "42"
        ports = ide.event("debugpySockets")["sockets"]
        assert {port["host"] for port in ports} | listening(rank) == {"127.0.0.1"}
        cluster.wait(lambda pauses: pauses[0]["attached"])
        assert "an IDE is attached" in cluster.nrl("debug", "demo", code=1)
        ide.ask("next", threadId=ide.thread)
        assert ide.variables(ide.stopped())["loss"] == "43"
        ide.ask("continue", threadId=ide.thread)
        assert ide.variables(ide.stopped())["loss"] == "48"
        ide.ask("continue", threadId=ide.thread)
        assert ide.variables(ide.stopped())["count"] == "0"
        ide.ask("continue", threadId=ide.thread)
        assert rank.wait() == 1
        assert rank.stdout.readline() == "43\n"
    (forwarder,) = psutil.Process(plugin.pid).children()
    plugin.terminate()
    assert plugin.wait() == 143
    assert forwarder.is_running() is False


def test_after_an_ide_has_left_pdb_gets_the_next_pause(cluster):
    rank = cluster.program("learn(7); sys.stdin.readline(); learn(8)")
    with cluster.ide() as ide:
        ide.stopped()
        ide.ask("disconnect")
    cluster.wait(lambda pauses: not pauses)
    print(file=rank.stdin, flush=True)
    assert "(Pdb) 48\n" in cluster.nrl("debug", "demo", typed="p loss\nc\n")
    assert rank.wait() == 0


@pytest.mark.parametrize("debugger", ["none", "pdb", "ide"])
def test_a_released_process_goes_on_and_pauses_no_more(cluster, debugger):
    rank = cluster.program("learn(7); learn(8); fail()")
    if debugger == "pdb":
        cluster.at_the_prompt()
    if debugger == "ide":
        with cluster.ide() as ide:
            ide.stopped()
            markers.release(cluster.folder / "trainer-b")
            ide.event("terminated")
    else:
        markers.release(cluster.folder / "trainer-b")
    assert rank.wait() == 1
    assert rank.stdout.readline() == "43\n"
    assert rank.stdout.readline() == "49\n"


def test_a_forked_child_pauses_as_itself_and_a_dead_process_is_not_listed(cluster):
    rank = cluster.program("import os\nlearn(1)\nif not os.fork(): learn(2)")
    cluster.nrl("debug", "demo", typed="c\n")
    rank.wait()
    (pause,) = cluster.wait(bool)
    assert pause["pid"] != rank.pid
    psutil.Process(pause["pid"]).kill()
    cluster.wait(lambda pauses: not pauses)


def test_without_debug_a_breakpoint_warns_once_and_opens_nothing(cluster):
    rank = cluster.program("learn(7); learn(8); fail()", debug=False)
    out, err = rank.communicate()
    assert out == "43\n49\n"
    assert err.count("launch --debug") == 1
    assert not list(cluster.folder.glob("*/pause-*"))


def test_the_paths_of_the_project_and_of_each_fork_are_mapped(tmp_path):
    code = {"snapshot": "0" * 64, "libraries": ["../trl/", "vendor/vllm"]}
    run = {"metadata": {"name": "demo"}, "spec": {"code": code}}
    mappings = vscode_configuration(run, 1, tmp_path / "mine")["pathMappings"]
    assert [tuple(mapping.values()) for mapping in mappings] == [
        (f"{tmp_path}/trl", "/nrl/door/code/libraries/0/trl"),
        (f"{tmp_path}/mine/vendor/vllm", "/nrl/door/code/libraries/1/vllm"),
        (f"{tmp_path}/mine", "/nrl/door/code/project"),
    ]


@pytest.mark.parametrize(
    ("arguments", "state", "words"),
    [
        (["debug"], {"spec": {"debug": False}}, "launch it with --debug"),
        (["debug"], {"spec": {"entrypoint": ["x"]}}, "only our trainer"),
        (["debug"], {"phase": "Failed"}, "demo is Failed"),
        (["debug", "--port=1"], {}, "need --ide"),
        (["stacks"], {"spec": {"entrypoint": ["x"]}}, "only our trainer"),
        (["stacks"], {}, "no process of demo"),
        (["exec", "--role=rollout"], {}, "its engines are in the trainer pods"),
        (["exec", "--role=trainer", "--index=2"], {}, "has the index 1"),
        (["dashboard"], {"phase": "Suspended", "podUid": None}, "no running head pod: it is Suspended"),
    ],
)
def test_refusals(cluster, nrl, arguments, state, words):
    cluster.describe(**state)
    code, _, error = nrl(*arguments, "demo")
    assert code == 1, error
    assert words in error, error


def test_stacks_shows_each_process_once_and_what_it_can_when_a_pod_fails(cluster):
    cluster.program("learn(1)", "The driver", "head")
    cluster.program("fail()")
    before = cluster.nrl("stacks", "demo")
    shutil.rmtree(cluster.folder / "trainer-a")
    after = cluster.nrl("stacks", "demo", code=1)
    for output in (before, after):
        assert [output.count(words) for words in ("==> The driver", "in learn", "==> Rank 1", "in fail")] == [1] * 4
    assert "error: no stacks from the pod trainer-a" in after


def test_exec_keeps_arguments_input_and_the_exit_code(cluster):
    words = ["a b", "$HOME", "--role", "-n", "", "'\"*"]
    script = 'printf "%s|" "$POD" "$@"; cat; exit 7'
    command = ["exec", "demo", "--role=trainer", "--index=1", "--", "sh", "-c", script, "sh", *words]
    assert cluster.nrl(*command, typed="typed", code=7) == "|".join(["trainer-b", *words, "typed"])
    assert cluster.nrl("exec", "demo", typed="echo $POD\n") == "head\n"


def test_the_dashboard_answers_only_a_browser_that_has_followed_the_link(cluster):
    class Dashboard(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["Cookie"] == "ray-authentication-token=the-token" else 401)
            self.end_headers()

    direct = urllib.request.ProxyHandler({})
    browser = urllib.request.build_opener(direct, urllib.request.HTTPCookieProcessor())
    with HTTPServer(("127.0.0.1", 0), Dashboard) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        link = cluster.start(PLUGIN, "dashboard", "demo", DASHBOARD_PORT=str(server.server_port)).stdout.readline()
        page = browser.open(link.strip())
        assert page.status == 200
        assert "the-token" not in link
        for address, status in ((page.url, 401), (link.rpartition("/")[0], 404)):
            with pytest.raises(HTTPError, match=str(status)):
                urllib.request.build_opener(direct).open(address)
        server.shutdown()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another" in cluster.nrl("dashboard", "demo", f"--port={taken.getsockname()[1]}", code=1)
