"""Which fields would do nothing in a manifest. The models' own rules say so."""

from collections.abc import Iterator
from typing import Any, get_args

from kubectl_nrl.form.fields import ROOT, FieldKind, FormField
from nrl_api.rlrun import RLRun
from nrl_api.schema import openapi
from nrl_api.schema.base import NO_CRD_DEFAULT, Document, Json


class Relevance:
    def __init__(self, document: Json) -> None:
        self._idle: set[tuple[FormField, str]] = set()  # A section, and the pattern of a field below it.
        # To leave out one field may idle another, as rewards do their judge, or bring back one that it had idled.
        tried = [self._idle]
        while (found := set(_idle(RLRun, ROOT, _as_stored(ROOT, self.only(document))))) not in tried:
            tried.append(found)
            self._idle = found

    def applies(self, field: FormField) -> bool:
        if self._is_idle(field):
            return False
        return not field.children or any(map(self.applies, field.children))

    def only(self, value: Any, field: FormField = ROOT) -> Any:
        """A copy without what is idle."""
        if field.kind is FieldKind.LIST:
            return [self.only(item, field / index) for index, item in enumerate(value)]
        if field.kind is FieldKind.SECTION:
            return {key: self.only(item, field / key) for key, item in value.items() if not self._is_idle(field / key)}
        return value

    def _is_idle(self, field: FormField) -> bool:
        pattern = field.pattern
        return any((FormField(field.place[:depth]), pattern) in self._idle for depth in range(len(field.place)))


def _as_stored(field: FormField, value: Any) -> Any:
    """With the defaults that the API server fills in, as the rules expect it."""
    if field.kind is FieldKind.LIST:
        return [_as_stored(field / index, item) for index, item in enumerate(value)]
    if field.kind is not FieldKind.SECTION:
        return value
    nodes = field.node["properties"].items()
    defaults = {key: node["default"] for key, node in nodes if "default" in node and not NO_CRD_DEFAULT.keys() & node}
    defaults |= {"spec": {}} if field == ROOT else {}  # A file that is loaded may not have one yet.
    return {key: _as_stored(field / key, item) for key, item in (defaults | value).items()}


def _idle(model: type[Document], field: FormField, value: Json) -> Iterator[tuple[FormField, str]]:
    for rule in model.rules:
        if rule.inapplicable and rule.inapplicable.holds(value):
            yield from ((field, openapi.dotted([field.pattern, path])) for path in rule.inapplicable.fields)
    for name, info in model.model_fields.items():
        below = _model_in(info.annotation)
        key = info.alias or name
        if below and isinstance(found := value.get(key, {}), list):
            for index, item in enumerate(found):
                yield from _idle(below, field / key / index, item)
        elif below:
            yield from _idle(below, field / key, found)


def _model_in(annotation: Any) -> type[Document] | None:
    if isinstance(annotation, type) and issubclass(annotation, Document):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
