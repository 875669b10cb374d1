"""The JSON Schema with which an editor completes and checks a manifest."""

import json

from nrl_api.rlrun import RLRun
from nrl_api.schema import openapi
from nrl_api.schema.base import Json
from nrl_api.schema.string_types import BUILT_IN_PARTS

_EXTENDS = {"type": ["string", "null"], "description": "The path of a manifest that this one changes."}


def text() -> str:
    structural = openapi.schema_of(RLRun)
    root = _plain(structural)
    root["properties"] |= {"extends": _EXTENDS, "status": {"description": "Passed over."}}
    del root["properties"]["metadata"]["additionalProperties"]  # `kubectl get` adds some.
    about = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "RLRun", "description": "A run of nrl."}
    whole = {"if": {"required": ["extends"]}, "else": _required(structural)}
    return json.dumps(root | about | whole | {"type": "object"}, indent=1, ensure_ascii=False) + "\n"


def _plain(node: Json) -> Json:
    """Without Kubernetes' own words. Null means unset, anywhere."""
    result = {key: value for key, value in node.items() if not key.startswith("x-") and key != "required"}
    result["type"] = [*([node["type"]] if "type" in node else ["integer", "string"]), "null"]
    if "enum" in node:
        result["enum"] = [*node["enum"], None]
    if built_in := BUILT_IN_PARTS.get(node.get("pattern", "")):
        result["examples"] = list(built_in)
    if node.get("exclusiveMinimum"):
        result["exclusiveMinimum"] = result.pop("minimum")
    if "properties" in node:
        result["properties"] = {key: _plain(value) for key, value in node["properties"].items()}
        result["additionalProperties"] = False
        result.pop("default", None)
    for key in node.keys() & {"items", "additionalProperties"}:
        result[key] = _plain(node[key])
    return result


def _required(node: Json) -> Json:
    """Apart from the rest, since a base may give any field."""
    below = {key: found for key, value in node.get("properties", {}).items() if (found := _required(value))}
    parts = {
        "required": node.get("required"),
        "properties": below,
        "items": "items" in node and _required(node["items"]),
    }
    return {key: value for key, value in parts.items() if value}
