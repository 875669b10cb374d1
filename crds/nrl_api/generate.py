"""Writes the CRDs and their references from the models, and the troubleshooting page: `make generate`."""

import json
from pathlib import Path

from nrl_api import names
from nrl_api.protocol.known_faults import SIGNATURES, KnownFault
from nrl_api.rlprofile import RLProfile
from nrl_api.rlrun import RLRun
from nrl_api.schema import openapi, yaml_text
from nrl_api.schema.base import Document, Json
from nrl_api.schema.string_types import RUN_NAME, RUN_NAME_LENGTH
from nrl_api.status import Status

_NOTICE = "Generated from crds/nrl_api by `make generate`. Do not edit."
_COLUMNS: list[Json] = [
    {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
    {"name": "Step", "type": "integer", "jsonPath": ".status.progress.step"},
    {"name": "Reward", "type": "number", "jsonPath": ".status.progress.metrics.reward"},
    {"name": "Loss", "type": "number", "jsonPath": ".status.progress.metrics.loss"},
    {"name": "Checkpoint", "type": "integer", "jsonPath": ".status.checkpoints[0].step"},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    {"name": "Project", "type": "string", "jsonPath": ".spec.project", "priority": 1},
    {"name": "Queue", "type": "string", "jsonPath": ".status.queue", "priority": 1},
    {"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1},
]
_PROFILE_COLUMNS: list[Json] = [
    {"name": "Queue", "type": "string", "jsonPath": ".spec.queue"},
    {"name": "Pod-Security", "type": "string", "jsonPath": ".spec.podSecurity"},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
]
# At the root, since the queue may be the profile's, which only the status shows.
_NO_SCALING_IN_A_QUEUE = {
    "rule": "!(has(oldSelf.spec.queue) || (has(oldSelf.status) && has(oldSelf.status.queue))) || oldSelf.spec.suspend"
    " || !has(self.spec.cluster.rollout) || !has(oldSelf.spec.cluster.rollout)"
    " || self.spec.cluster.rollout.replicas == oldSelf.spec.cluster.rollout.replicas",
    "message": "a run with a queue was admitted at its size; stop it, scale it, and resume it",
    "fieldPath": ".spec.cluster.rollout.replicas",
}


def crd() -> Json:
    root = _root("A reinforcement-learning run that post-trains a language model.", RLRun)
    about: Json = {"description": "What the run is doing, and what it has made."}
    about |= {"default": {"observedGeneration": -1}}  # Or kstatus would take a run that nobody has seen for healthy.
    root["properties"]["status"] = openapi.schema_of(Status) | about
    scale = {"specReplicasPath": ".spec.cluster.rollout.replicas", "statusReplicasPath": ".status.rolloutPods"}
    version = {
        "subresources": {"status": {}, "scale": scale},
        "additionalPrinterColumns": _COLUMNS,
        "schema": {"openAPIV3Schema": root | {"x-kubernetes-validations": [_NO_SCALING_IN_A_QUEUE]}},
    }
    return _definition(names.KIND, names.PLURAL, "Namespaced", version)


def profile_crd() -> Json:
    root = _root("What is true of a site, for all RLRuns that name it.", RLProfile)
    version = {"additionalPrinterColumns": _PROFILE_COLUMNS, "schema": {"openAPIV3Schema": root}}
    return _definition(names.PROFILE_KIND, names.PROFILE_PLURAL, "Cluster", version)


def _root(description: str, model: type[Document]) -> Json:
    name = {"type": "string", "pattern": RUN_NAME, "maxLength": RUN_NAME_LENGTH}
    properties = {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object", "properties": {"name": name}},
        "spec": openapi.for_api_server(openapi.schema_of(model)["properties"]["spec"]),
    }
    return {"type": "object", "description": description, "required": ["spec"], "properties": properties}


def _definition(kind: str, plural: str, scope: str, version: Json) -> Json:
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Removing a CRD would delete all of its objects, so `helm uninstall` leaves it.
        "metadata": {"name": f"{plural}.{names.GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": names.GROUP,
            "names": {"kind": kind, "plural": plural, "singular": kind.lower()},
            "scope": scope,
            "versions": [{"name": names.VERSION, "served": True, "storage": True} | version],
        },
    }


def _kind(node: Json) -> str:
    if "enum" in node:
        return ", ".join(f"`{value}`" for value in node["enum"])
    if "x-kubernetes-int-or-string" in node:
        return "quantity"
    if "maximum" in node:
        return f"{node['type']}, {node['minimum']} to {node['maximum']}"
    return f"list of up to {node['maxItems']}" if "maxItems" in node else str(node["type"])


def _table(node: Json, *, defaults: bool) -> str:
    rows = [["Field", "Type", "Default", "Meaning"], ["---"] * 4]
    for path, field, required in openapi.fields(node):
        # The rollout pods have the same fields as the trainer's.
        if not path.startswith("cluster.rollout."):
            default = "" if field.get("default", {}) == {} else f"`{json.dumps(field['default'])}`"
            rows.append([f"`{path}`", _kind(field), "required" if required else default, field["description"]])
    return "".join(f"| {' | '.join(row if defaults else row[:2] + row[3:])} |\n" for row in rows)


def reference() -> str:
    return f"""<!-- {_NOTICE} -->
# RLRun reference

`apiVersion: {names.API_VERSION}`, `kind: {names.KIND}`. `kubectl explain rlrun.spec` shows the same text.

A run's name has at most {RUN_NAME_LENGTH} lower-case letters, digits and dashes, and starts with a letter.
On a live run only `suspend`, `retries`, `ttlSecondsAfterFinished`, `keepClusterSeconds` and
`cluster.rollout.replicas` may change, the last only without a queue.
On a stopped one, anything may but `model`, `data`, `algorithm.name`, `storage` and `resumeFrom`.

## spec

`cluster.rollout` has the fields of `cluster.trainer`.

{_table(openapi.schema_of(RLRun)["properties"]["spec"], defaults=True)}
## status

{_table(openapi.schema_of(Status), defaults=False)}"""


def profile_reference() -> str:
    return f"""<!-- {_NOTICE} -->
# RLProfile reference

`apiVersion: {names.API_VERSION}`, `kind: {names.PROFILE_KIND}`. [Profiles](profiles.md) says how runs use one.

{_table(openapi.schema_of(RLProfile)["properties"]["spec"], defaults=True)}"""


def _section(signature: KnownFault) -> str:
    budget = signature.cause.budget
    retried = f"draws on `spec.retries.{budget}`" if budget else "is not tried again"
    return f"""
## {signature.name}

```
{signature.example}
```

{signature.wrong} The attempt ends as `{signature.cause}`, which {retried}.

{signature.remedy}
"""


def troubleshooting() -> str:
    return f"""<!-- {_NOTICE} -->
# Troubleshooting

nrl knows the faults below by their text: in the trainer's exceptions, in a crashed container's last output, and in an
entrypoint's last lines. `kubectl nrl status` then gives the cause and the remedy, from `status.diagnosis`. Each section
shows one of the wordings. Where several faults match, the first on this page counts.

The wordings of CUDA, cuDNN and NCCL come from the pinned libraries; none has been provoked on a GPU.
[The preflight](preflight.md) finds mistakes before a run has workers, and [failure modes](failure-modes.md) has the
other ways in which an attempt ends.
{"".join(map(_section, SIGNATURES))}"""


def files() -> dict[Path, str]:
    """By path in the repository. The chart has the CRDs as a template, since Helm never upgrades its crds/ folder."""
    runs, profiles = (f"# {_NOTICE}\n{yaml_text.dump(each)}" for each in (crd(), profile_crd()))
    return {
        Path(f"crds/{names.RESOURCE}.yaml"): runs,
        Path(f"crds/{names.PROFILE_RESOURCE}.yaml"): profiles,
        Path(
            "charts/nrl/templates/crd.yaml"
        ): f"{{{{- if .Values.crds.install }}}}\n{runs}---\n{profiles}{{{{- end }}}}\n",
        Path("docs/rlrun.md"): reference(),
        Path("docs/rlprofile.md"): profile_reference(),
        Path("docs/troubleshooting.md"): troubleshooting(),
    }


if __name__ == "__main__":
    for target, content in files().items():
        target.write_text(content, encoding="utf-8")
