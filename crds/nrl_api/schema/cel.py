"""Refusals that are written once, and checked both by the API server, in CEL, and offline.

The API server evaluates every rule at each write of the status too, and copies an object's schema whenever a rule reads
one of its fields. So a test walks its path once.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from nrl_api.schema.base import CelRule, FieldError, Inapplicable, Json


@dataclass(frozen=True)
class Predicate:
    cel: str
    holds: Callable[[Json], bool]

    def __and__(self, other: "Predicate") -> "Predicate":
        return Predicate(
            f"({self.cel} && {other.cel})", lambda document: self.holds(document) and other.holds(document)
        )

    def __or__(self, other: "Predicate") -> "Predicate":
        return Predicate(f"({self.cel} || {other.cel})", lambda document: self.holds(document) or other.holds(document))

    def __invert__(self) -> "Predicate":
        return Predicate(f"!{self.cel}", lambda document: not self.holds(document))


@dataclass(frozen=True)
class ValidationRule:
    field: str
    when: Predicate
    message: str
    inapplicable: Inapplicable | None = None


def unused(field: str, when: Predicate, message: str, stated: Predicate | None = None) -> ValidationRule:
    """Of a field that would do nothing. `stated` tells whether a field with a default has been given."""
    return ValidationRule(field, (stated or given(field)) & when, message, Inapplicable((field,), when.holds))


def rules_of(refusals: Iterable[ValidationRule]) -> tuple[CelRule, ...]:
    return tuple(CelRule((~each.when).cel, each.message, each.field, each.inapplicable) for each in refusals)


def refuse(refusals: Iterable[ValidationRule], document: Json) -> None:
    for each in refusals:
        if each.when.holds(document):
            raise FieldError(each.field, each.message)


def given(*paths: str) -> Predicate:
    """Any of them."""
    return reduce(or_, (_test(path, f"{_maybe(path)}.hasValue()", lambda _: True) for path in paths))


def among(path: str, *values: str | int) -> Predicate:
    blank = json.dumps(type(values[0])())
    return _test(path, f"{_maybe(path)}.orValue({blank}) in {json.dumps(values)}", lambda found: found in values)


def differs(path: str, default: object) -> Predicate:
    cel = f"{_maybe(path)}.orValue({json.dumps(default)}) != {json.dumps(default)}"
    return _test(path, cel, lambda found: bool(found != default))


def above(path: str, limit: float) -> Predicate:
    return _test(path, f"{_maybe(path)}.orValue({limit}) > {limit}", lambda found: bool(found > limit))


def some_has(path: str, key: str) -> Predicate:
    return _of_list(path, f"exists(item, has(item.{key}))", lambda items: any(key in each for each in items))


def all_have(path: str, key: str) -> Predicate:
    return _of_list(path, f"all(item, has(item.{key}))", lambda items: all(key in each for each in items))


def repeats(path: str, key: str) -> Predicate:
    macro = f"exists(a, !self.{path}.exists_one(b, a.{key} == b.{key}))"
    return _of_list(path, macro, lambda items: len({each[key] for each in items}) < len(items))


def leaves(document: Json, prefix: str = "") -> Json:
    """By their dotted paths."""
    found: Json = {}
    for key, value in document.items():
        found |= leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found


def _maybe(path: str) -> str:
    return f"self.?{path.replace('.', '.?')}"


def _of_list(path: str, macro: str, test: Callable[[Any], bool]) -> Predicate:
    return _test(path, f"{_maybe(path)}.hasValue() && self.{path}.{macro}", test)


def _test(path: str, cel: str, test: Callable[[Any], bool]) -> Predicate:
    """False where the field is unset."""

    def holds(document: Json) -> bool:
        found: Any = document
        for key in path.split("."):
            if (found := found.get(key)) is None:
                return False
        return test(found)

    return Predicate(f"({cel})", holds)
