"""What has been filled in, and the manifest that it makes."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kubectl_nrl.form.fields import ROOT, SPEC, FieldKind, FormField, InvalidYaml
from kubectl_nrl.form.relevance import Relevance
from kubectl_nrl.manifest.document import FieldPath
from nrl_api.redaction.secret_names import HIDDEN
from nrl_api.rlrun import RLRun, model_for
from nrl_api.schema import yaml_text
from nrl_api.schema.base import Json
from nrl_api.schema.validation import Fault, faults_in
from nrl_api.spec.presets import PRESETS
from nrl_api.spec.training import LORA_LEARNING_RATE

_ALGORITHM = SPEC / "algorithm"
_LORA = SPEC / "model" / "lora"
_LEARNING_RATE = SPEC / "training" / "learningRate"


@dataclass(frozen=True)
class FormResult:
    document: Json  # Only what applies, and differs from the defaults.
    run: RLRun | None  # None if it is not valid.
    faults: list[Fault]
    relevance: Relevance
    unused: list[FormField]  # These have values, but would do nothing in this run, so the document leaves them out.

    @property
    def yaml(self) -> str:
        return yaml_text.dump(self.document)


class FormState:
    """It keeps the values of fields that do not apply just now, so that going back loses nothing."""

    def __init__(self, document: Json, folder: Path) -> None:
        self.folder = folder  # What its relative paths start from.
        self._document: Json = _without_nulls(ROOT, document)
        self._parked: dict[FieldPath, Json] = {}

    def get(self, field: FormField) -> Any:
        return _find(self._document, field.place)

    def default(self, field: FormField) -> Any:
        if _ALGORITHM.holds(field.place):
            preset = PRESETS.get(str(self.get(_ALGORITHM / "name")), {})
            if (value := _find(preset, field.place[len(_ALGORITHM.place) :])) is not None:
                return value
        if field == _LEARNING_RATE and self.get(_LORA) is not None:
            return LORA_LEARNING_RATE
        return field.node.get("default")

    def put(self, field: FormField, value: Any) -> None:
        """None unsets it. The sections above it are switched on, with the values that they had."""
        parent: Any = self._document
        for depth, key in enumerate(field.place[:-1], 1):
            if isinstance(key, str) and key not in parent:
                if value is None:
                    return
                parent[key] = self._parked.pop(field.place[:depth], {})
            parent = parent[key]
        if value is None:
            parent.pop(field.place[-1], None)
        else:
            parent[field.place[-1]] = value

    def tidy(self, field: FormField) -> None:
        """Removes the sections above it that are empty, for a form that has no switches for them."""
        for depth in range(len(field.place) - 1, 0, -1):
            above = FormField(field.place[:depth])
            if self.get(above) == {} and above.optional:
                self.put(above, None)

    def switch(self, section: FormField, on: bool) -> None:
        if on and self.get(section) is None:
            self.put(section, self._parked.pop(section.place, {}))
        elif not on and self.get(section) is not None:
            self._parked[section.place] = self.get(section)
            self.put(section, None)

    def add(self, items: FormField) -> None:
        self.put(items, [*(self.get(items) or ()), {}])

    def remove(self, item: FormField) -> None:
        items = FormField(item.place[:-1])
        self.put(items, [each for at, each in enumerate(self.get(items)) if at != item.place[-1]] or None)
        self._parked = {_moved_up(place, item): each for place, each in self._parked.items() if not item.holds(place)}

    def result(self) -> FormResult:
        relevance = Relevance(self._document)
        document = relevance.only(self._document)
        unused = list(_left_out(ROOT, self._document, document))
        faults = []
        for field, value in list(_leaves(ROOT, document)):
            if isinstance(value, InvalidYaml):
                faults.append(Fault(field.place, value.reason))
                _find(document, field.place[:-1])[field.place[-1]] = value.text  # A download keeps what was typed.
            elif HIDDEN in str(value):
                faults.append(Fault(field.place, "the run directory did not record this value; give it again"))
        document = self._minimal(_in_order(ROOT, document))
        run, model_faults = validate_document(document)
        reported = {fault.place for fault in faults}
        model_faults = [fault for fault in model_faults if fault.place not in reported]
        return FormResult(document, None if faults else run, [*faults, *model_faults], relevance, unused)

    def without_defaults(self) -> "FormState":
        """A copy with only what applies and differs from the defaults, even if it is not valid."""
        document = self.result().document
        if _meaning(document) is None:
            document = _in_order(ROOT, _without(document, *self._defaults_in(document)))
        return FormState(document, self.folder)

    def _defaults_in(self, document: Json) -> list[FieldPath]:
        return [field.place for field, value in _leaves(ROOT, document) if value == self.default(field)]

    def _minimal(self, document: Json) -> Json:
        """A default stays where the rest would mean something else without it, or is too wrong to tell."""
        defaults = self._defaults_in(document)
        bare = _without(document, *defaults)
        meaning = _meaning(document)
        bare_meaning = _meaning(bare)
        if meaning is None and bare_meaning is None:
            return document
        if meaning in (None, bare_meaning):
            return dict(_in_order(ROOT, bare))
        for place in defaults:
            if _meaning(fewer := _without(document, place)) == meaning:
                document = fewer
        return dict(_in_order(ROOT, document))


def validate_document(document: Json) -> tuple[RLRun | None, list[Fault]]:
    model = model_for(document)
    try:
        return model.model_validate(document), []
    except ValidationError as failure:
        return None, faults_in(failure, model)


def _meaning(document: Json) -> Json | None:
    run, _ = validate_document(document)
    return run.document() if run else None


def _moved_up(place: FieldPath, removed: FormField) -> FieldPath:
    """Where it is once that item has left its list."""
    items = FormField(removed.place[:-1])
    if not items.holds(place):
        return place
    index, *below = place[len(items.place) :]
    return (*items.place, int(index) - (int(index) > int(removed.place[-1])), *below)


def _find(value: Any, place: FieldPath) -> Any:
    for key in place:
        try:
            value = value[key]
        except (LookupError, TypeError):
            return None
    return value


def _leaves(field: FormField, value: Any) -> Iterator[tuple[FormField, Any]]:
    if field.kind in (FieldKind.SECTION, FieldKind.LIST):
        for key, item in enumerate(value) if field.kind is FieldKind.LIST else value.items():
            yield from _leaves(field / key, item)
    else:
        yield field, value


def _left_out(field: FormField, value: Any, kept: Any) -> Iterator[FormField]:
    """The fields that have a value in `value` and none in `kept`. An empty section may count as a value."""
    if value and field.kind in (FieldKind.SECTION, FieldKind.LIST):
        for key, item in enumerate(value) if field.kind is FieldKind.LIST else value.items():
            yield from _left_out(field / key, item, _find(kept, (key,)))
    elif kept is None and not _is_implied(field):
        yield field


def _without(document: Json, *places: FieldPath) -> Json:
    fewer = copy.deepcopy(document)
    for place in places:
        del _find(fewer, place[:-1])[place[-1]]
    return fewer


def _without_nulls(field: FormField, value: Any) -> Any:
    """But not within a field of YAML, where a null may be a value."""
    if field.kind is FieldKind.LIST:
        return [_without_nulls(field / index, item) for index, item in enumerate(value)]
    if field.kind is FieldKind.SECTION:
        return {key: _without_nulls(field / key, item) for key, item in value.items() if item is not None}
    return copy.deepcopy(value)


def _in_order(field: FormField, value: Any) -> Any:
    """As the models have the fields, and without the empty sections that say nothing."""
    if field.kind is FieldKind.LIST:
        return [_in_order(field / index, item) for index, item in enumerate(value)]
    if field.kind is not FieldKind.SECTION:
        return value
    found = {key: _in_order(field / key, value[key]) for key in field.node["properties"] if key in value}
    return {key: item for key, item in found.items() if item != {} or not _is_implied(field / key)}


def _is_implied(field: FormField) -> bool:
    return field.kind is FieldKind.SECTION and not field.optional and len(field.place) > 1
