"""The JSON Schema with which an editor completes and checks a manifest."""

import json

from nrl_api.rlrun import RLRun
from nrl_api.schema import openapi
from nrl_api.schema.base import Json
from nrl_api.schema.string_types import BUILT_IN_PARTS

_EXTENDS = {"type": ["string", "null"], "description": "The path of a manifest that this one changes."}


def text() -> str:
    """Returns the schema as JSON. A manifest that has `extends` need not have the required fields."""
    crd_schema = openapi.schema_of(RLRun)
    root = _to_json_schema(crd_schema)
    root["properties"] |= {"extends": _EXTENDS, "status": {"description": "Passed over."}}
    del root["properties"]["metadata"]["additionalProperties"]  # `kubectl get` adds some.
    root |= {"$schema": "http://json-schema.org/draft-07/schema#", "title": "RLRun", "description": "A run of nrl."}
    root |= {"if": {"required": ["extends"]}, "else": _required_fields(crd_schema), "type": "object"}
    return json.dumps(root, indent=1, ensure_ascii=False) + "\n"


def _to_json_schema(node: Json) -> Json:
    """Drops Kubernetes' extensions and `required`, and allows null everywhere, since it means unset."""
    result = {key: value for key, value in node.items() if not key.startswith("x-") and key != "required"}
    types = [node["type"]] if "type" in node else ["integer", "string"]
    result["type"] = [*types, "null"]
    if "enum" in node:
        result["enum"] = [*node["enum"], None]
    if built_in := BUILT_IN_PARTS.get(node.get("pattern", "")):
        result["examples"] = list(built_in)
    if node.get("exclusiveMinimum"):
        result["exclusiveMinimum"] = result.pop("minimum")
    if "properties" in node:
        result["properties"] = {key: _to_json_schema(value) for key, value in node["properties"].items()}
        result["additionalProperties"] = False
        result.pop("default", None)
    for key in node.keys() & {"items", "additionalProperties"}:
        result[key] = _to_json_schema(node[key])
    return result


def _required_fields(node: Json) -> Json:
    """Returns a schema that says only which fields are required. It is apart, since a base may give any field."""
    properties = {key: _required_fields(value) for key, value in node.get("properties", {}).items()}
    schema = {
        "required": node.get("required"),
        "properties": {key: value for key, value in properties.items() if value},
        "items": _required_fields(node["items"]) if "items" in node else None,
    }
    return {key: value for key, value in schema.items() if value}
