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
    earlier = [json.loads(line) for line in log]
    print(json.dumps({"verb": verb, "words": words, "flags": flags, "body": body}), file=log)


def require(verb, resource):
    if f"{verb} {resource}" in world["denied"]:
        sys.exit(f'Error from server (Forbidden): {resource} is forbidden: User "ada" cannot {verb} resource')


def create():
    if "--raw" in flags:
        asked = body["spec"]["resourceAttributes"]
        resource = ".".join(filter(None, [asked["resource"], asked["group"]]))
        resource = "/".join(filter(None, [resource, asked["subresource"]]))
        return {"status": {"allowed": f"{asked['verb']} {resource}" not in world["denied"]}}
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
        looks = sum(call["words"] == words for call in earlier)
        status = world["statuses"][min(looks, len(world["statuses"]) - 1)]
        metadata = {"name": name, "namespace": namespace, "uid": "1", "generation": 1}
        return {"metadata": metadata, "status": status and status | {"observedGeneration": 1}}
    items = world["objects"].get(kind, [])
    if name:
        return next((each for each in items if each["metadata"]["name"] == name), "")
    if flags["--output"] == "name":
        return "\n".join(f"{kind}/{each['metadata']['name']}" for each in items)
    return {"items": items}


def connect(*words):
    """Each pod's address is the last word of its name."""
    return "connected" if words[-1] in world["reachable"] else "blocked"


time.sleep(world.get("delay", 0))
if "outage" in world:
    sys.exit(world["outage"])
answer = {"create": create, "get": get, "exec": connect, "delete": lambda *_: "deleted"}[verb](*words)
print(answer if isinstance(answer, str) else json.dumps(answer), end="")
