"""A stand-in for kubectl, whose cluster is a JSON file. `exec` runs the real command, on this machine."""

import json
import os
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ["STAND_IN_HOME"])
READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
state = json.loads((HOME / "state.json").read_text())
arguments = sys.argv[1 : sys.argv.index("--") if "--" in sys.argv else None]
flags = dict(argument.partition("=")[::2] for argument in arguments if argument.startswith("-"))
verb, *words = (argument for argument in arguments if not argument.startswith("-"))


def save():
    temporary = HOME / f"state-{os.getpid()}.tmp"  # A test may read the file at any moment.
    temporary.write_text(json.dumps(state))
    temporary.replace(HOME / "state.json")


def of_kind(word):
    return state.setdefault(word.partition(".")[0].removesuffix("s"), [])


def selected(item):
    labels = (label.split("=") for label in flags.get("--selector", "").split(",") if label)
    visible = item["metadata"]["namespace"] == "default" or flags.get("--all-namespaces", "False") != "False"
    return visible and all(item["metadata"].get("labels", {}).get(key) == value for key, value in labels)


def get(kind, name=None):
    if kind.startswith("rlruns") and state["later"]:  # One change for each poll.
        change = state["later"].pop(0)
        state["rlrun"] = change.get("runs", state["rlrun"])
        for path, text in change.get("append", {}).items():
            with Path(path).open("ab") as file:
                file.write(text.encode("latin-1"))
        save()
    items = [item for item in of_kind(kind) if selected(item) and name in (None, item["metadata"]["name"])]
    print(json.dumps(items[0]) if name and items else "" if name else json.dumps({"items": items}), end="")


def create():
    item = json.load(sys.stdin)
    name = item["metadata"].get("name") or f"{item['metadata']['generateName']}{len(state['calls'])}"
    item["metadata"] |= {"name": name, "uid": f"uid-{name}", "namespace": "default"}
    item["status"] = READY if item["kind"] == "Pod" else {"reader": {"image": "operator"}} | state.get("new_status", {})
    of_kind(item["kind"].lower()).append(item)
    state["created"].append(item)
    save()
    print(json.dumps(item))


def delete(kind, name):
    of_kind(kind)[:] = [item for item in of_kind(kind) if item["metadata"]["name"] != name]
    save()


def annotate(kind, name, annotation):
    (item,) = (item for item in of_kind(kind) if item["metadata"]["name"] == name)
    key, value = annotation.split("=")
    item["metadata"].setdefault("annotations", {})[key] = value
    save()


def execute(name):
    """`faults` has an entry for each exec that runs `transfer send`."""
    if not (pod := next((pod for pod in state["pod"] if pod["metadata"]["name"] == name), None)):
        sys.exit(f'Error from server (NotFound): pods "{name}" not found')
    command = sys.argv[sys.argv.index("--") + 1 :]
    command = [f"{HOME}{word}" if word.startswith("/workspace") else word for word in command]
    if {"write", "remove"} & set(command) and '"readOnly": true' in json.dumps(pod):
        sys.exit("Read-only file system\ncommand terminated with exit code 3")
    command[0] = sys.executable if command[0] == "python" else command[0]
    stdin = sys.stdin.buffer.read() if "--stdin" in flags else b""
    result = subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=False)
    data = bytearray(result.stdout)
    fault = state["faults"].pop(0) if "send" in command and state["faults"] else None
    state["sent"] += len(data)
    save()
    if fault == "garble":
        data[-1] ^= 1
    elif fault:
        del data[len(data) * 2 // 3 :]
    if fault == "lose the pod":
        delete("pod", name)
    sys.stdout.buffer.write(data)
    if result.returncode:
        sys.exit(f"command terminated with exit code {result.returncode}")


state["calls"].append(" ".join(sys.argv[1:]))
save()
if any(text in state["calls"][-1] for text in state["forbidden"]):
    sys.exit("Error from server (Forbidden): that is forbidden")
elif verb in ("version", "logs"):
    print(state.get(verb, "{}"))
else:
    {"get": get, "create": create, "delete": delete, "annotate": annotate, "exec": execute}[verb](*words)
