"""A stand-in for kubectl, whose pods are folders of this machine. `exec` runs here, and `port-forward` on loopback.

$CLUSTER holds run.json, and a preStop folder for each pod. The run's pauses are the markers in those.
"""

import json
import os
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

from nrl_pod.debugger import markers

CLUSTER = Path(os.environ["CLUSTER"])
ADDRESSES = {"head": None, "trainer-a": "10.0.0.1", "trainer-b": "10.0.0.2"}


def get_run():
    run = json.loads((CLUSTER / "run.json").read_text())
    pauses = [pause | {"address": ip} for pod, ip in ADDRESSES.items() for pause in markers.pauses(CLUSTER / pod)]
    run["status"].setdefault("paused", pauses)
    return run


def get_pods(selector):
    def pod(name):
        ray = {"name": "ray", "state": {"running": {}}, "restartCount": 0}
        return {
            "metadata": {"name": name, "uid": name, "labels": {"nrl.dev/role": name.partition("-")[0]}},
            "spec": {},
            "status": {"podIP": ADDRESSES[name] or "10.0.0.9", "containerStatuses": [ray]},
        }

    return {"items": [pod(name) for name in reversed(ADDRESSES) if selector == "--selector=nrl.dev/uid=first"]}


def execute(arguments):
    options = arguments[: arguments.index("--")]
    command = arguments[arguments.index("--") + 1 :]
    (pod,) = (option for option in options if not option.startswith("-"))
    if "--container=ray" not in options or not (CLUSTER / pod).exists():
        sys.exit("error: container not found")
    if "--stdin" not in options:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    command = [{"/nrl/door": str(CLUSTER / pod), "python": sys.executable}.get(word, word) for word in command]
    os.execvpe(command[0], command, os.environ | {"POD": pod, "RAY_AUTH_TOKEN": "the-token"})


def forward(address, _pod, ports):
    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    local, remote = ports.split(":")
    try:
        server = socket.create_server((address.removeprefix("--address="), int(local or 0)))
    except OSError:
        sys.exit("error: unable to listen on any of the requested ports")
    print(f"Forwarding from 127.0.0.1:{server.getsockname()[1]} -> {remote}", flush=True)
    remote = os.environ["DASHBOARD_PORT"] if remote == "8265" else remote
    while True:
        ends = server.accept()[0], socket.create_connection(("127.0.0.1", int(remote)))
        for pair in (ends, ends[::-1]):
            threading.Thread(target=pump, args=pair, daemon=True).start()


if __name__ == "__main__":
    verb, *rest = sys.argv[1:]
    if verb == "get":
        print(json.dumps(get_pods(rest[-1]) if "pods" in rest else get_run()))
    elif verb == "exec":
        execute(rest)
    else:
        forward(*rest)
