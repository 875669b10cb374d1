"""Finds the fields that would do nothing in a manifest, by the rules that the spec's models declare."""

from collections.abc import Iterator
from typing import Any, get_args

from kubectl_nrl.form.fields import ROOT, FieldKind, FormField
from nrl_api.rlrun import RLRun
from nrl_api.schema import openapi
from nrl_api.schema.base import NO_CRD_DEFAULT, Document, Json

# A section, and the pattern of a field below it that one of the section's rules makes inapplicable.
_Exclusion = tuple[FormField, str]


class Relevance:
    """Says which fields apply to one manifest."""

    def __init__(self, document: Json) -> None:
        self._exclusions: set[_Exclusion] = set()
        # Leaving out one field may make another inapplicable, as rewards do their judge, or bring back one that it
        # had excluded. So the rules are evaluated until their result repeats.
        earlier_results = []
        while True:
            earlier_results.append(self._exclusions)
            stored_document = _with_server_defaults(ROOT, self.keep_applicable(document))
            exclusions = set(_find_exclusions(RLRun, ROOT, stored_document))
            if exclusions in earlier_results:
                break
            self._exclusions = exclusions

    def applies(self, field: FormField) -> bool:
        """Whether the field would do something. A section applies if any of its fields does."""
        if self._is_excluded(field):
            return False
        return not field.children or any(map(self.applies, field.children))

    def keep_applicable(self, value: Any, field: FormField = ROOT) -> Any:
        """Returns a copy of a field's value without the fields that do not apply."""
        if field.kind is FieldKind.LIST:
            return [self.keep_applicable(item, field / index) for index, item in enumerate(value)]
        if field.kind is FieldKind.SECTION:
            keys = [key for key in value if not self._is_excluded(field / key)]
            return {key: self.keep_applicable(value[key], field / key) for key in keys}
        return value

    def _is_excluded(self, field: FormField) -> bool:
        pattern = field.pattern
        ancestors = (FormField(field.place[:depth]) for depth in range(len(field.place)))
        return any((ancestor, pattern) in self._exclusions for ancestor in ancestors)


def _with_server_defaults(field: FormField, value: Any) -> Any:
    """Returns a value with the defaults that the API server fills in, which is how the rules expect it."""
    if field.kind is FieldKind.LIST:
        return [_with_server_defaults(field / index, item) for index, item in enumerate(value)]
    if field.kind is not FieldKind.SECTION:
        return value
    defaults = {
        key: schema["default"]
        for key, schema in field.schema["properties"].items()
        if "default" in schema and NO_CRD_DEFAULT.keys().isdisjoint(schema)
    }
    if field == ROOT:
        defaults["spec"] = {}  # A file that is loaded may not have one yet.
    return {key: _with_server_defaults(field / key, item) for key, item in (defaults | value).items()}


def _find_exclusions(model: type[Document], section: FormField, value: Json) -> Iterator[_Exclusion]:
    """Evaluates the rules of a section's model, and of all the models below it."""
    for rule in model.rules:
        if rule.inapplicable and rule.inapplicable.holds(value):
            for path in rule.inapplicable.fields:
                yield section, openapi.dotted([section.pattern, path])
    for name, info in model.model_fields.items():
        child_model = _model_in(info.annotation)
        if not child_model:
            continue
        key = info.alias or name
        child_value = value.get(key, {})
        if isinstance(child_value, list):
            for index, item in enumerate(child_value):
                yield from _find_exclusions(child_model, section / key / index, item)
        else:
            yield from _find_exclusions(child_model, section / key, child_value)


def _model_in(annotation: Any) -> type[Document] | None:
    """Returns the model within an annotation such as `list[Model] | None`, if there is one."""
    if isinstance(annotation, type) and issubclass(annotation, Document):
        return annotation
    for argument in get_args(annotation):
        if model := _model_in(argument):
            return model
    return None
