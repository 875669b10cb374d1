"""Validation rules that are written once, and checked both by the API server, in CEL, and offline, in Python.

The API server evaluates a CRD's rules at each write of the status too, and copies an object's schema whenever one reads
a field of it. So each predicate walks its path once, and most rules of `Spec` go to `admission_policy.py`.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from pydantic_core import InitErrorDetails, ValidationError

from nrl_api.schema.base import CelRule, Document, FieldError, Inapplicable, Json
from nrl_api.schema.markers import Marker, fields_marked, section_model


@dataclass(frozen=True)
class Predicate:
    """A condition on a document, as a CEL expression and as the Python function that does the same."""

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
    """Refuses a document for which `when` holds, and blames `field`."""

    field: str
    when: Predicate
    message: str
    inapplicable: Inapplicable | None = None


def unused(field: str, when: Predicate, message: str, is_in_use: Predicate | None = None) -> ValidationRule:
    """Returns the rule that refuses a field where it would do nothing.

    A field with a default is always present, so it needs an `is_in_use` that tells whether the user chose its value.
    """
    return ValidationRule(field, (is_in_use or given(field)) & when, message, Inapplicable((field,), when.holds))


def marked_fields_in_use(model: type[Document], marker: Marker) -> dict[str, Predicate]:
    """Returns, by path, a predicate for each marked field that tells whether the user has set it.

    The API server fills in defaults, so a field that has one counts as set only with another value. A marked section
    with defaults stands for each of them.
    """
    optional: dict[str, Predicate] = {}
    defaults: Json = {}
    for field in fields_marked(model, marker):
        section = section_model(field.info)
        if field.info.default is None:
            optional[field.path] = given(field.path)
        elif section:
            defaults |= leaves(section().document(), f"{field.path}.")
        else:
            defaults[field.path] = field.info.default
    return optional | {path: differs(path, default) for path, default in defaults.items()}


def cel_rules(rules: Iterable[ValidationRule]) -> tuple[CelRule, ...]:
    """Returns the rules in the form that the API server checks."""
    return tuple(CelRule((~rule.when).cel, rule.message, rule.field, rule.inapplicable) for rule in rules)


def enforce(rules: Iterable[ValidationRule], document: Json) -> None:
    """Checks the rules offline, and raises for the first that the document breaks, and for each field to remove.

    Other rules that it breaks may only follow from the first, and all may follow from a wrong mode.
    """
    errors: dict[str, FieldError] = {}
    for rule in rules:
        if (not errors or rule.inapplicable) and rule.when.holds(document):
            errors.setdefault(rule.field, FieldError(rule.field, rule.message))
        if "mode" in errors:
            break
    if errors:
        details = [
            InitErrorDetails(type="value_error", input=document, ctx={"error": error}) for error in errors.values()
        ]
        raise ValidationError.from_exception_data("Spec", details)  # The only way for a validator to raise several.


def given(*paths: str) -> Predicate:
    """Holds if any of the fields is set."""
    return reduce(or_, (_of_field(path, f"{_optional_path(path)}.hasValue()", lambda _: True) for path in paths))


def among(path: str, *values: str | int) -> Predicate:
    """Holds if the field has one of the values."""
    blank = json.dumps(type(values[0])())
    return _of_field(
        path, f"{_optional_path(path)}.orValue({blank}) in {json.dumps(values)}", lambda value: value in values
    )


def differs(path: str, default: object) -> Predicate:
    """Holds if the field is set to something other than `default`."""
    cel = f"{_optional_path(path)}.orValue({json.dumps(default)}) != {json.dumps(default)}"
    return _of_field(path, cel, lambda value: bool(value != default))


def above(path: str, limit: float) -> Predicate:
    """Holds if the field is greater than `limit`."""
    return _of_field(path, f"{_optional_path(path)}.orValue({limit}) > {limit}", lambda value: bool(value > limit))


def some_has(path: str, *keys: str) -> Predicate:
    """Holds if any item of the list has any of the keys."""
    macro = f"exists(item, {_item_has(keys)})"
    return _of_list(path, macro, lambda items: any(item.keys() & keys for item in items))


def all_have(path: str, *keys: str) -> Predicate:
    """Holds if the list is set and each of its items has any of the keys."""
    macro = f"all(item, {_item_has(keys)})"
    return _of_list(path, macro, lambda items: all(item.keys() & keys for item in items))


def repeats(path: str, key: str) -> Predicate:
    """Holds if two items of the list have the same value for the key."""
    macro = f"exists(a, !self.{path}.exists_one(b, a.{key} == b.{key}))"
    return _of_list(path, macro, lambda items: len({item[key] for item in items}) < len(items))


def leaves(document: Json, prefix: str = "") -> Json:
    """Returns the values of a nested document by their dotted paths. A list counts as one value."""
    flat: Json = {}
    for key, value in document.items():
        if isinstance(value, dict):
            flat |= leaves(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _optional_path(path: str) -> str:
    """Returns the CEL expression that gives no value, and no error, where a part of the path is unset."""
    return f"self.?{path.replace('.', '.?')}"


def _item_has(keys: Iterable[str]) -> str:
    return " || ".join(f"has(item.{key})" for key in keys)


def _of_list(path: str, macro: str, test: Callable[[Any], bool]) -> Predicate:
    return _of_field(path, f"{_optional_path(path)}.hasValue() && self.{path}.{macro}", test)


def _of_field(path: str, cel: str, test: Callable[[Any], bool]) -> Predicate:
    """Returns a predicate on one field, which is false where the field is unset."""

    def holds(document: Json) -> bool:
        value: Any = document
        for key in path.split("."):
            if (value := value.get(key)) is None:
                return False
        return test(value)

    return Predicate(f"({cel})", holds)
