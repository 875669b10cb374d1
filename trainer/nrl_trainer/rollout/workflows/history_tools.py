"""Whether two lists of tools, or the arguments of two calls, mean the same although a client has rewritten them."""

import json
from typing import Any

from nrl_api.schema.base import Json
from nrl_trainer.rollout.workflows.tool_calls import ToolSchemas

_SCHEMAS_BY_NAME = ("properties", "$defs", "definitions")
_LITERAL_KEYWORDS = ("default", "const", "enum", "examples")


def tools_by_name(tools: ToolSchemas) -> dict[str, Json]:
    """Returns what counts of each tool. That is neither their order, nor what libraries add to a schema by habit."""
    functions = [tool.get("function", tool) for tool in tools]
    return {
        str(function.get("name")): {
            "description": str(function.get("description") or "").strip(),
            "parameters": _plain_schema({"type": "object"} | _as_object(function.get("parameters"))),
        }
        for function in functions
    }


def same_arguments(known: Any, sent: Any, parameters: Json) -> bool:
    """Whether a tool with these parameters would do the same for both."""
    return _same_value(known, sent, parameters, parameters)


def _plain_schema(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_plain_schema, schema))
    if not isinstance(schema, dict):
        return schema
    plain = {}
    for keyword, value in schema.items():
        if keyword in _LITERAL_KEYWORDS:
            plain[keyword] = value
        elif keyword in ("$schema", "title") or _says_nothing(keyword, value):
            continue
        elif keyword in _SCHEMAS_BY_NAME:
            plain[keyword] = {name: _plain_schema(inner) for name, inner in _as_object(value).items()}
        elif keyword == "required" and isinstance(value, list):
            plain[keyword] = sorted(map(str, value))
        else:
            plain[keyword] = _plain_schema(value)
    return plain


def _says_nothing(keyword: str, value: Any) -> bool:
    """Whether a keyword is empty, or is the one that a client's strict mode adds to every object."""
    return value in (None, "", [], {}) or (keyword == "additionalProperties" and value is False)


def _same_value(known: Any, sent: Any, schema: Json, root: Json) -> bool:
    if isinstance(known, str) != isinstance(sent, str):
        known = _cast(known)
        sent = _cast(sent)
    if isinstance(known, dict) and isinstance(sent, dict):
        return _same_object(known, sent, _keyword(schema, "properties", root), root)
    if isinstance(known, list) and isinstance(sent, list):
        item_schema = _keyword(schema, "items", root)
        pairs = zip(known, sent, strict=False)
        return len(known) == len(sent) and all(_same_value(*pair, item_schema, root) for pair in pairs)
    return bool(known == sent) and isinstance(known, bool) == isinstance(sent, bool)


def _same_object(known: Json, sent: Json, properties: Json, root: Json) -> bool:
    for key in known.keys() | sent.keys():
        schema = _as_object(properties.get(key))
        if key in known and key in sent:
            is_same = _same_value(known[key], sent[key], schema, root)
        elif key in known and properties and key not in properties:
            is_same = True  # The client has dropped an argument that the tool does not take.
        else:
            value = known.get(key, sent.get(key))
            is_same = value is None or _same_value(schema.get("default"), value, schema, root)
        if not is_same:
            return False
    return True


def _keyword(schema: Json, keyword: str, root: Json) -> Json:
    """Returns a keyword's value, also from behind a reference or in an alternative, as pydantic writes them."""
    definitions = _as_object(root.get("$defs") or root.get("definitions"))
    alternatives = schema.get("anyOf")
    for option in map(_as_object, [schema, *(alternatives if isinstance(alternatives, list) else ())]):
        resolved = _as_object(definitions.get(str(option.get("$ref")).rpartition("/")[2], option))
        if keyword in resolved:
            return _as_object(resolved[keyword])
    return {}


def _cast(value: Any) -> Any:
    """Returns the number, truth value, list or object that a text spells. Anything else stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except (ValueError, RecursionError):
        return value


def _as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
