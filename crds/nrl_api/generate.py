"""Writes the CRDs and their references from the models, and the troubleshooting page: `make generate`."""

import json
from collections.abc import Iterable
from itertools import filterfalse, product
from pathlib import Path

from nrl_api import admission_policy, names, porting_page
from nrl_api.protocol.known_faults import KNOWN_FAULTS, KnownFault
from nrl_api.rlprofile import RLProfile
from nrl_api.rlrun import RLRun
from nrl_api.schema import openapi, yaml_text
from nrl_api.schema.base import CelRule, Document, Json
from nrl_api.schema.string_types import RUN_NAME, RUN_NAME_LENGTH
from nrl_api.spec.from_run import CHECKPOINT_SELECTOR
from nrl_api.spec.mutability import transition_rules
from nrl_api.spec.root import Spec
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


def crd() -> Json:
    """Returns the CustomResourceDefinition of RLRun."""
    root = _root_schema("A reinforcement-learning run that post-trains a language model.", RLRun)
    _shorten_repeated_sections(root["properties"]["spec"])
    root["properties"]["status"] = openapi.schema_of(Status) | {
        "description": "What the run is doing, and what it has made.",
        "default": {"observedGeneration": -1},  # Or kstatus would take a run that nobody has seen for healthy.
    }
    scale = {"specReplicasPath": ".spec.cluster.rollout.replicas", "statusReplicasPath": ".status.rolloutPods"}
    root["x-kubernetes-validations"] = _crd_validations(transition_rules(Spec))
    root["properties"]["spec"]["x-kubernetes-validations"] = _crd_validations(Spec.rules)
    version = {
        "subresources": {"status": {}, "scale": scale},
        "additionalPrinterColumns": _COLUMNS,
        "schema": {"openAPIV3Schema": root},
    }
    return _definition(names.KIND, names.PLURAL, "Namespaced", version)


def _crd_validations(rules: Iterable[CelRule]) -> list[Json]:
    return [openapi.validation(rule) for rule in rules if admission_policy.must_be_in_crd(rule)]


def run_manifests() -> list[Json]:
    """Returns all that defines RLRun: the CRD, and the admission policy with the rules that the CRD leaves out."""
    spec_rules = list(filterfalse(admission_policy.must_be_in_crd, Spec.rules))
    transitions = list(filterfalse(admission_policy.must_be_in_crd, transition_rules(Spec)))
    return [crd(), admission_policy.policy(spec_rules, transitions), admission_policy.binding()]


def _shorten_repeated_sections(spec: Json) -> None:
    """Describes the fields of a data set's own workflow, environment and rewards by pointing to the run's.

    `kubectl apply` copies the whole CRD into an annotation, which holds 256 KiB.
    """
    data_fields = spec["properties"]["data"]["properties"]
    for data_list, section in product(("mixture", "eval"), ("workflow", "environment", "rewards")):
        for _, field, _ in openapi.fields(data_fields[data_list]["items"]["properties"][section]):
            field["description"] = f"See `spec.{section}`."


def profile_crd() -> Json:
    """Returns the CustomResourceDefinition of RLProfile."""
    root = _root_schema("The settings of a site, which apply to all RLRuns that name it.", RLProfile)
    version = {"additionalPrinterColumns": _PROFILE_COLUMNS, "schema": {"openAPIV3Schema": root}}
    return _definition(names.PROFILE_KIND, names.PROFILE_PLURAL, "Cluster", version)


def _root_schema(description: str, model: type[Document]) -> Json:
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


def _type_name(node: Json) -> str:
    if "enum" in node:
        return ", ".join(f"`{value}`" for value in node["enum"])
    if "x-kubernetes-int-or-string" in node:
        return "`best`, `latest` or a step" if node["pattern"] == CHECKPOINT_SELECTOR else "quantity"
    if "maximum" in node:
        return f"{node['type']}, {node['minimum']} to {node['maximum']}"
    return f"list of up to {node['maxItems']}" if "maxItems" in node else str(node["type"])


def _field_table(node: Json, *, defaults: bool) -> str:
    """Returns a Markdown table of all fields below `node`, with or without a column of defaults."""
    rows = [["Field", "Type", "Default", "Meaning"], ["---"] * 4]
    paths = {path for path, _, _ in openapi.fields(node)}
    for path, field, required in openapi.fields(node):
        if path.startswith("cluster.rollout.") and path.replace(".rollout.", ".trainer.", 1) in paths:
            continue  # The rollout pods have that field as the trainer's do.
        default = "" if field.get("default", {}) == {} else f"`{json.dumps(field['default'])}`"
        rows.append([f"`{path}`", _type_name(field), "required" if required else default, field["description"]])
    if not defaults:
        rows = [[name, type_name, meaning] for name, type_name, _, meaning in rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def reference() -> str:
    """Returns the text of docs/rlrun.md."""
    return f"""<!-- {_NOTICE} -->
# RLRun reference

`apiVersion: {names.API_VERSION}`, `kind: {names.KIND}`. `kubectl explain rlrun.spec` shows the same text.

A run's name has at most {RUN_NAME_LENGTH} lower-case letters, digits and dashes, and starts with a letter.
On a live run only `suspend`, `retries`, `ttlSecondsAfterFinished`, `keepClusterSeconds` and
`cluster.rollout.replicas` may change, the last only without a queue.
On a stopped one, anything may but `model`, `data`, `algorithm.name`, `storage` and `resumeFrom`.

## spec

Besides its own, `cluster.rollout` has the fields of `cluster.trainer`, but for `alternatives` and `waitSeconds`.

{_field_table(openapi.schema_of(RLRun)["properties"]["spec"], defaults=True)}
## status

{_field_table(openapi.schema_of(Status), defaults=False)}"""


def profile_reference() -> str:
    """Returns the text of docs/rlprofile.md."""
    return f"""<!-- {_NOTICE} -->
# RLProfile reference

`apiVersion: {names.API_VERSION}`, `kind: {names.PROFILE_KIND}`. [Profiles](profiles.md) says how runs use one.

{_field_table(openapi.schema_of(RLProfile)["properties"]["spec"], defaults=True)}"""


def _fault_section(fault: KnownFault) -> str:
    budget = fault.cause.budget
    retried = f"draws on `spec.retries.{budget}`" if budget else "is not tried again"
    return f"""
## {fault.name}

```
{fault.example}
```

{fault.explanation} The attempt ends as `{fault.cause}`, which {retried}.

{fault.remedy}
"""


def troubleshooting() -> str:
    """Returns the text of docs/troubleshooting.md."""
    return f"""<!-- {_NOTICE} -->
# Troubleshooting

nrl knows the faults below by their text: in the trainer's exceptions, in a crashed container's last output, and in an
entrypoint's last lines. `kubectl nrl status` then gives the cause and the remedy, from `status.diagnosis`. Each section
shows one of the wordings. Where several faults match, the first on this page counts.

The wordings of CUDA, cuDNN and NCCL come from the pinned libraries; none has been provoked on a GPU.
[The preflight](preflight.md) finds mistakes before a run has workers, and [failure modes](failure-modes.md) has the
other ways in which an attempt ends.
{"".join(map(_fault_section, KNOWN_FAULTS))}"""


def files() -> dict[Path, str]:
    """Returns the contents of each generated file, by its path in the repository."""
    runs = f"# {_NOTICE}\n{yaml_text.dump(*run_manifests())}"
    profiles = f"# {_NOTICE}\n{yaml_text.dump(profile_crd())}"
    # The chart has the CRDs as a template, since Helm never upgrades its crds/ folder.
    chart_template = "{{- if .Values.crds.install }}\n" + f"{runs}---\n{profiles}" + "{{- end }}\n"
    return {
        Path(f"crds/{names.RESOURCE}.yaml"): runs,
        Path(f"crds/{names.PROFILE_RESOURCE}.yaml"): profiles,
        Path("charts/nrl/templates/crd.yaml"): chart_template,
        Path("docs/rlrun.md"): reference(),
        Path("docs/rlprofile.md"): profile_reference(),
        Path("docs/troubleshooting.md"): troubleshooting(),
        Path("docs/porting.md"): f"<!-- {_NOTICE} -->\n{porting_page.text()}",
    }


if __name__ == "__main__":
    for target, content in files().items():
        target.write_text(content, encoding="utf-8")
