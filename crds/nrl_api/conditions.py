"""Refusals that are written once, and checked both by the API server, in CEL, and offline."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import Any

from nrl_api.base import FieldError, Idle, Json, Rule


@dataclass(frozen=True)
class When:
    cel: str
    holds: Callable[[Json], bool]

    def __and__(self, other: "When") -> "When":
        return When(f"({self.cel} && {other.cel})", lambda document: self.holds(document) and other.holds(document))

    def __or__(self, other: "When") -> "When":
        return When(f"({self.cel} || {other.cel})", lambda document: self.holds(document) or other.holds(document))

    def __invert__(self) -> "When":
        return When(f"!{self.cel}", lambda document: not self.holds(document))


@dataclass(frozen=True)
class Refusal:
    field: str
    when: When
    message: str
    idle: Idle | None = None


def unused(field: str, when: When, message: str, stated: When | None = None) -> Refusal:
    """Of a field that would do nothing. `stated` tells whether a field with a default has been given."""
    return Refusal(field, (stated or given(field)) & when, message, Idle((field,), when.holds))


def rules_of(refusals: Iterable[Refusal]) -> tuple[Rule, ...]:
    return tuple(Rule((~each.when).cel, each.message, each.field, each.idle) for each in refusals)


def refuse(refusals: Iterable[Refusal], document: Json) -> None:
    for each in refusals:
        if each.when.holds(document):
            raise FieldError(each.field, each.message)


def given(*paths: str) -> When:
    """Any of them."""
    return reduce(or_, (_test(path, "", lambda _: True) for path in paths))


def among(path: str, *values: object) -> When:
    return _test(path, f"self.{path} in {json.dumps(values)}", lambda found: found in values)


def differs(path: str, default: object) -> When:
    return _test(path, f"self.{path} != {json.dumps(default)}", lambda found: bool(found != default))


def above(path: str, limit: float) -> When:
    return _test(path, f"self.{path} > {json.dumps(limit)}", lambda found: bool(found > limit))


def some_has(path: str, key: str) -> When:
    return _test(path, f"self.{path}.exists(item, has(item.{key}))", lambda items: any(key in each for each in items))


def all_have(path: str, key: str) -> When:
    return _test(path, f"self.{path}.all(item, has(item.{key}))", lambda items: all(key in each for each in items))


def repeats(path: str, key: str) -> When:
    cel = f"self.{path}.exists(a, !self.{path}.exists_one(b, a.{key} == b.{key}))"
    return _test(path, cel, lambda items: len({each[key] for each in items}) < len(items))


def leaves(document: Json, prefix: str = "") -> Json:
    """By their dotted paths."""
    found: Json = {}
    for key, value in document.items():
        found |= leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found


def _test(path: str, cel: str, test: Callable[[Any], bool]) -> When:
    """False where the field is unset."""
    keys = path.split(".")
    there = [f"has(self.{above})" for above in accumulate(keys, lambda above, key: f"{above}.{key}")]

    def holds(document: Json) -> bool:
        found: Any = document
        for key in keys:
            if (found := found.get(key)) is None:
                return False
        return test(found)

    return When(f"({' && '.join(filter(None, [*there, cel]))})", holds)
