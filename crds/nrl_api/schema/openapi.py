"""Turns a model into the structural schema that Kubernetes takes. Errors, `--set` and the docs read it too."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from nrl_api.schema.base import NO_CRD_DEFAULT, CelRule, Document, Json

Location = Sequence[str | int]


class _WithRules(GenerateJsonSchema):
    """Adds each model's CEL rules, and keeps its fields in the order of their declaration."""

    def model_schema(self, schema: Any) -> Json:
        result = super().model_schema(schema)
        result.pop("description", None)  # A class's docstring is for developers. Users read the fields' descriptions.
        model = schema["cls"]
        if model.rules:
            result["x-kubernetes-validations"] = [validation(rule) for rule in model.rules]
        for field in model.model_fields.values():
            # An empty default makes the API server fill in the defaults below it.
            if isinstance(field.default_factory, type) and issubclass(field.default_factory, Document):
                result["properties"][field.alias]["default"] = {}
        return result

    def sort(self, value: Json, parent_key: str | None = None) -> Json:
        return value


def validation(rule: CelRule) -> Json:
    """Returns the rule as an item of `x-kubernetes-validations`."""
    item = {"rule": rule.cel, "message": rule.message}
    if rule.field:
        item["fieldPath"] = f".{rule.field}"
    return item


@cache
def schema_of(model: type[Document]) -> Json:
    """Returns the model's structural schema. It is cached, so callers must not change it."""
    raw = model.model_json_schema(schema_generator=_WithRules)
    return _structural(raw, raw.get("$defs", {}))


def _structural(node: Json, definitions: Json) -> Json:
    """Rewrites JSON Schema into what Kubernetes allows: no references, no unions and no `const`."""
    node = {key: value for key, value in node.items() if key not in ("title", "$defs") and value is not None}
    if "anyOf" in node:
        (only,) = (option for option in node.pop("anyOf") if option.get("type") != "null")
        return _structural(only | node, definitions)
    if "$ref" in node:
        target = definitions[node.pop("$ref").rpartition("/")[2]]
        return _structural(target | node, definitions)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "exclusiveMinimum" in node:
        node |= {"minimum": node["exclusiveMinimum"], "exclusiveMinimum": True}
    if "properties" in node:
        node["properties"] = {key: _structural(value, definitions) for key, value in node["properties"].items()}
    if "items" in node:
        node["items"] = _structural(node["items"], definitions)
    values = node.pop("additionalProperties", False)
    if values:
        inner = _structural(values, definitions)
        node |= {"additionalProperties": inner} if inner else {"x-kubernetes-preserve-unknown-fields": True}
    return node


def for_api_server(node: Json) -> Json:
    """Returns a copy of a schema without the defaults that the operator applies instead."""
    dropped = {"default", *NO_CRD_DEFAULT} if NO_CRD_DEFAULT.keys() <= node.keys() else set()
    result = {key: value for key, value in node.items() if key not in dropped}
    if "properties" in node:
        result["properties"] = {key: for_api_server(value) for key, value in node["properties"].items()}
        # The API server checks a default against the CEL rules as it stands, before it fills in those below it.
        if "default" in result:
            properties = result["properties"].items()
            result["default"] = {key: field["default"] for key, field in properties if "default" in field}
    if "items" in node:
        result["items"] = for_api_server(node["items"])
    return result


def child(node: Json, key: str | int) -> Json:
    """Returns the schema of one key or item of `node`, which is empty where the schema says nothing."""
    if isinstance(key, int):
        return dict(node.get("items", {}))
    return dict(node.get("properties", {}).get(key) or node.get("additionalProperties", {}))


def fields(node: Json, path: str = "") -> Iterator[tuple[str, Json, bool]]:
    """Yields every field below `node`, depth first: its path, its schema, and whether it is required."""
    if "items" in node:
        yield from fields(node["items"], f"{path}[]")
    for key, value in node.get("properties", {}).items():
        below = f"{path}.{key}" if path else key
        yield below, value, key in node.get("required", ())
        yield from fields(value, below)


def dotted(location: Location) -> str:
    """Returns a location as a path such as `spec.rewards[0].name`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).removeprefix(".")
