"""Reads YAML as kubectl does, with the line of every key, and writes YAML that kubectl reads back the same."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from nrl_api.errors import UserError, one_line
from nrl_api.schema.openapi import Location, dotted

MAX_VALUES = 50_000
MAX_DEPTH = 40
MAX_CHARACTERS = 2**21  # Of all keys and values, with aliases written out. Kubernetes stores objects of 1.5 MiB.
MAX_SCALAR_CHARACTERS = 2**18  # As much as Kubernetes allows an object's annotations.
MAX_NUMBER_CHARACTERS = 400
_USE_A_DATA_FILE = "data goes in a file of its own"
_TAG = "tag:yaml.org,2002:"
_HINTS = {
    "\t": "indent with spaces, not tabs",
    "\xa0": "there is a no-break space here, as copying from a web page leaves; type a plain one",
    "```": "remove the Markdown fence",
}
_EXPONENT = re.compile(r"^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)[eE][-+]?[0-9]+$")


class _LimitExceeded(Exception):
    def __init__(self, mark: Any, problem: str) -> None:
        super().__init__(problem)
        self.line = mark.line + 1


class _Loader(yaml.SafeLoader):
    """A loader that checks the limits as it reads. PyYAML needs 15 s for a megabyte of short values."""

    _values = 0
    _depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        self._values += not is_key
        if self._values > MAX_VALUES:
            raise _LimitExceeded(event.start_mark, f"more than {MAX_VALUES} values; {_USE_A_DATA_FILE}")
        if self._depth > MAX_DEPTH:
            raise _LimitExceeded(event.start_mark, f"nested more than {MAX_DEPTH} levels deep")
        if isinstance(event, yaml.ScalarEvent) and len(event.value) > MAX_SCALAR_CHARACTERS:
            problem = f"a value has {len(event.value)} characters, and may have {MAX_SCALAR_CHARACTERS}"
            raise _LimitExceeded(event.start_mark, f"{problem}; {_USE_A_DATA_FILE}")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def resolve(self, kind: type[yaml.Node], value: str, implicit: tuple[bool, bool]) -> str:
        tag: str = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        # PyYAML takes 1e-6 for text, 1:30 for 90 and 2026-01-01 for a date. Kubernetes does none of these.
        if _EXPONENT.match(value):
            return f"{_TAG}float"
        if ":" in value or tag in (f"{_TAG}timestamp", f"{_TAG}value"):
            return f"{_TAG}str"
        return tag


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None
        if "\n" in text.strip() and text.replace("\n", "").isprintable():
            style = "|"
        elif not text.isprintable():
            style = '"'  # PyYAML would write other line breaks as they are, and read them back as line feeds.
        return self.represent_scalar(f"{_TAG}str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
# So that text which Kubernetes would read as a number or a truth value is quoted.
_Dumper.add_implicit_resolver(f"{_TAG}float", _EXPONENT, list("-+.0123456789"))
_Dumper.add_implicit_resolver(f"{_TAG}int", re.compile(r"^[-+]?0o?[0-9_]+$"), list("-+0"))
_Dumper.add_implicit_resolver(f"{_TAG}bool", re.compile(r"^[yYnN]$"), list("yYnN"))


def dump(*documents: object) -> str:
    """Returns the documents as YAML, with their keys in order and no aliases."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


@dataclass(frozen=True)
class Parsed:
    """One YAML document, and the line on which each of its fields is written."""

    value: object
    lines: dict[tuple[str | int, ...], int]

    def line(self, location: Location) -> int:
        """Returns the line of a field, or of its nearest parent that is written down."""
        place = tuple(location)
        while place not in self.lines:
            place = place[:-1]
        return self.lines[place]


def parse(text: str, source: str) -> list[Parsed]:
    """Returns the documents of `text` that are not empty. `source` names the file in an error."""
    with suppress(ValueError, RecursionError):
        json.loads(text)
        text = text.replace("\t", " ")  # JSON is YAML, except that it may be indented with tabs.
    try:
        nodes = list(yaml.compose_all(text, _Loader))
        builder = _ValueBuilder(source)
        documents = [builder.document(node) for node in nodes]
    except _LimitExceeded as error:
        raise UserError(f"{source}:{error.line}: {error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        nearby_text = "".join(text.split("\n")[max(0, line - 2) : line])
        hint = next((f"; {advice}" for sign, advice in _HINTS.items() if sign in nearby_text), "")
        raise UserError(one_line(f"{source}:{line}: not valid YAML: {error.problem}{hint}")) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{source}:{line}: not valid YAML: it holds a control character") from None
    return [document for document in documents if document.value is not None]


class _ValueBuilder:
    """Makes values of the nodes of a file's documents, with each alias written out."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._lines: dict[tuple[str | int, ...], int] = {}
        self._scalars = _Loader("")
        self._count = 0
        self._characters = 0

    def document(self, node: yaml.Node) -> Parsed:
        self._lines = {(): node.start_mark.line + 1}
        return Parsed(self._value(node, (), 0), self._lines)

    def _error(self, node: yaml.Node, problem: str) -> UserError:
        return UserError(one_line(f"{self._source}:{node.start_mark.line + 1}: {problem}"))

    def _value(self, node: yaml.Node, place: tuple[str | int, ...], depth: int) -> object:
        # Aliases can make a short file endless.
        self._count += 1
        if self._count > MAX_VALUES or depth > MAX_DEPTH:
            raise self._error(node, f"more than {MAX_VALUES} values or {MAX_DEPTH} levels, with aliases written out")
        if node.tag.removeprefix(_TAG) not in ("map", "seq", "str", "int", "float", "bool", "null"):
            raise self._error(node, f"the tag {node.tag} is not supported")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place, depth)
        if isinstance(node, yaml.SequenceNode):
            self._lines |= {(*place, index): item.start_mark.line + 1 for index, item in enumerate(node.value)}
            return [self._value(item, (*place, index), depth + 1) for index, item in enumerate(node.value)]
        self._count_characters(node)
        if node.tag in (f"{_TAG}int", f"{_TAG}float") and len(node.value) > MAX_NUMBER_CHARACTERS:
            problem = f"a number may have at most {MAX_NUMBER_CHARACTERS} characters; put it in quotes if it is text"
            raise self._error(node, f"{dotted(place)}: {problem}")
        try:
            value = self._scalars.construct_object(node, deep=True)
            # JSON escapes an emoji as two halves.
            return value.encode("utf-16", "surrogatepass").decode("utf-16") if isinstance(value, str) else value
        except (ValueError, KeyError, IndexError):
            raise self._error(node, f"{dotted(place)}: not a valid {node.tag.removeprefix(_TAG)}") from None

    def _count_characters(self, scalar: yaml.Node) -> None:
        self._characters += len(scalar.value)
        if self._characters > MAX_CHARACTERS:
            problem = f"more than {MAX_CHARACTERS} characters, with aliases written out; {_USE_A_DATA_FILE}"
            raise self._error(scalar, problem)

    def _mapping(self, node: yaml.MappingNode, place: tuple[str | int, ...], depth: int) -> dict[str, object]:
        bases: list[dict[str, object]] = []
        entries: dict[str, object] = {}
        key_lines: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be text")
            if key.tag == f"{_TAG}merge":
                for part in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    base = self._value(part, place, depth + 1)
                    if not isinstance(base, dict):
                        raise self._error(key, "only a mapping can be merged with <<")
                    bases.append(base)
                continue
            self._count_characters(key)
            key_place = (*place, key.value)
            if key.value in key_lines:
                raise self._error(key, f"{dotted(key_place)}: given twice, first on line {key_lines[key.value]}")
            key_lines[key.value] = self._lines[key_place] = key.start_mark.line + 1
            entries[key.value] = self._value(value, key_place, depth + 1)
        return {name: item for part in [*reversed(bases), entries] for name, item in part.items()}
