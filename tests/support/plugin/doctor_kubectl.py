"""A stand-in for kubectl, for the tests of `doctor` and of completion. Its cluster is the file that WORLD names."""

import json
import os
import sys
import time

with open(os.environ["WORLD"]) as file:  # noqa: PTH123 - pathlib would double its start-up time
    world = json.load(file)
flags = dict(word.partition("=")[::2] for word in sys.argv[1:] if word.startswith("--"))
verb, *words = (word for word in sys.argv[1:] if not word.startswith("--"))
body = json.load(sys.stdin) if "--filename" in flags else None
namespace = flags.get("--namespace", "research")
with open(os.environ["WORLD"] + ".log", "a+") as log:  # noqa: PTH123
    log.seek(0)
    earlier_calls = [json.loads(line) for line in log]
    print(json.dumps({"verb": verb, "words": words, "flags": flags, "body": body}), file=log)


def require(verb, resource):
    if f"{verb} {resource}" in world["denied"]:
        sys.exit(f'Error from server (Forbidden): {resource} is forbidden: User "ada" cannot {verb} resource')


def create():
    if "--raw" in flags:
        attributes = body["spec"]["resourceAttributes"]
        resource = ".".join(filter(None, [attributes["resource"], attributes["group"]]))
        resource = "/".join(filter(None, [resource, attributes["subresource"]]))
        return {"status": {"allowed": f"{attributes['verb']} {resource}" not in world["denied"]}}
    require("create", f"{body['kind'].lower()}s")
    if refusal := flags.get("--dry-run") == "server" and world["refusals"].get(body["kind"]):
        sys.exit(refusal)
    return body | {"metadata": body["metadata"] | {"namespace": namespace, "uid": "1", "generation": 1}}


def get(kind=None, name=None):
    if "--raw" in flags:
        return world["raw"][flags["--raw"]]
    require("get" if name else "list", kind)
    if kind == "pod" and name.startswith("nrl-doctor-"):
        status = {
            "podIP": name.rpartition("-")[2],
            "conditions": [{"type": "Ready", "status": str(world["podsStart"])}],
        }
        return {"metadata": {"name": name, "uid": name}, "spec": {}, "status": status}
    if name and name.startswith("nrl-doctor-"):
        poll_count = sum(call["words"] == words for call in earlier_calls)
        status = world["statuses"][min(poll_count, len(world["statuses"]) - 1)]
        metadata = {"name": name, "namespace": namespace, "uid": "1", "generation": 1}
        return {"metadata": metadata, "status": status and status | {"observedGeneration": 1}}
    items = world["objects"].get(kind, [])
    if name:
        return next((item for item in items if item["metadata"]["name"] == name), "")
    if flags["--output"] == "name":
        return "\n".join(f"{kind}/{item['metadata']['name']}" for item in items)
    return {"items": items}


def connect(*words):
    """Plays the script that tries a connection. Each pod's address is the last word of its name."""
    return "connected" if words[-1] in world["reachable"] else "blocked"


time.sleep(world.get("delay", 0))
if "outage" in world:
    sys.exit(world["outage"])
response = {"create": create, "get": get, "exec": connect, "delete": lambda *_: "deleted"}[verb](*words)
print(response if isinstance(response, str) else json.dumps(response), end="")
