"""A stand-in for kubectl, for the tests of `doctor` and of completion. Its cluster is the file that WORLD names."""

import json
import os
import sys
import time


class KubectlCall:
    """One command line. It is appended to the world's log, and a failure raises SystemExit with kubectl's message."""

    def __init__(self, arguments, read_stdin):
        with open(os.environ["WORLD"]) as file:  # noqa: PTH123 - pathlib would double its start-up time
            self.world = json.load(file)
        self.flags = dict(word.partition("=")[::2] for word in arguments if word.startswith("--"))
        self.verb, *self.words = (word for word in arguments if not word.startswith("--"))
        self.body = json.loads(read_stdin()) if "--filename" in self.flags else None
        self.namespace = self.flags.get("--namespace", "research")
        with open(os.environ["WORLD"] + ".log", "a+") as log:  # noqa: PTH123
            log.seek(0)
            self.earlier_calls = [json.loads(line) for line in log]
            record = {"verb": self.verb, "words": self.words, "flags": self.flags, "body": self.body}
            print(json.dumps(record), file=log)

    def output(self):
        time.sleep(self.world.get("delay", 0))
        if "outage" in self.world:
            sys.exit(self.world["outage"])
        handlers = {"create": self._create, "get": self._get, "exec": self._connect, "delete": lambda *_: "deleted"}
        response = handlers[self.verb](*self.words)
        return response if isinstance(response, str) else json.dumps(response)

    def _require(self, verb, resource):
        if f"{verb} {resource}" in self.world["denied"]:
            sys.exit(f'Error from server (Forbidden): {resource} is forbidden: User "ada" cannot {verb} resource')

    def _create(self):
        body = self.body
        if "--raw" in self.flags:
            attributes = body["spec"]["resourceAttributes"]
            resource = ".".join(filter(None, [attributes["resource"], attributes["group"]]))
            resource = "/".join(filter(None, [resource, attributes["subresource"]]))
            return {"status": {"allowed": f"{attributes['verb']} {resource}" not in self.world["denied"]}}
        self._require("create", f"{body['kind'].lower()}s")
        refusal = self.world["refusals"].get(body["kind"])
        if refusal and self.flags.get("--dry-run") == "server":
            sys.exit(refusal)
        return body | {"metadata": body["metadata"] | {"namespace": self.namespace, "uid": "1", "generation": 1}}

    def _get(self, resource=None, name=None):
        if "--raw" in self.flags:
            return self.world["raw"][self.flags["--raw"]]
        self._require("get" if name else "list", resource)
        if name and name.startswith("nrl-doctor-"):
            return self._probe_pod(name) if resource == "pod" else self._probe_run(name)
        items = self.world["objects"].get(resource, [])
        if name:
            return next((item for item in items if item["metadata"]["name"] == name), "")
        if self.flags["--output"] == "name":
            return "\n".join(f"{resource}/{item['metadata']['name']}" for item in items)
        return {"items": items}

    def _probe_pod(self, name):
        conditions = [{"type": "Ready", "status": str(self.world["podsStart"])}]
        status = {"podIP": name.rpartition("-")[2], "conditions": conditions}
        return {"metadata": {"name": name, "uid": name}, "spec": {}, "status": status}

    def _probe_run(self, name):
        """Each poll gets the next of the world's statuses, and the last one from then on."""
        poll_count = sum(call["words"] == self.words for call in self.earlier_calls)
        statuses = self.world["statuses"]
        status = statuses[min(poll_count, len(statuses) - 1)]
        metadata = {"name": name, "namespace": self.namespace, "uid": "1", "generation": 1}
        return {"metadata": metadata, "status": status and status | {"observedGeneration": 1}}

    def _connect(self, *words):
        """Plays the script that tries a connection. Each pod's address is the last word of its name."""
        return "connected" if words[-1] in self.world["reachable"] else "blocked"


if __name__ == "__main__":
    print(KubectlCall(sys.argv[1:], sys.stdin.read).output(), end="")
