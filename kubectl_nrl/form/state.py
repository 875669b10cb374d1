"""The values that have been filled in, and the manifest that they make."""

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
from nrl_api.spec.presets import PRESETS, TEACHER_ALONE
from nrl_api.spec.teachers import HAS_TRAINING_REWARDS
from nrl_api.spec.training import LORA_LEARNING_RATE

_ALGORITHM = SPEC / "algorithm"
_LORA = SPEC / "model" / "lora"
_LEARNING_RATE = SPEC / "training" / "learningRate"


@dataclass(frozen=True)
class FormResult:
    """The manifest that a form's values make, and what is wrong with it."""

    document: Json  # It has only what applies and differs from the defaults.
    run: RLRun | None  # None if the document is not valid.
    faults: list[Fault]
    relevance: Relevance
    unused: list[FormField]  # These have values, but would do nothing in this run, so the document leaves them out.

    @property
    def yaml(self) -> str:
        return yaml_text.dump(self.document)


class FormState:
    """The values of a form. It keeps those that do not apply just now, so that going back loses nothing."""

    def __init__(self, document: Json, folder: Path) -> None:
        self.folder = folder  # The manifest's relative paths start from here.
        self._document: Json = _without_nulls(ROOT, document)
        self._switched_off: dict[FieldPath, Json] = {}  # The values of the sections that are switched off.

    def get(self, field: FormField) -> Any:
        """Returns the field's value, or None if it is unset."""
        return _value_at(self._document, field.place)

    def default(self, field: FormField) -> Any:
        """Returns what the field is if left unset, which may depend on the algorithm's preset or on LoRA."""
        if _ALGORITHM.contains(field.place):
            name = str(self.get(_ALGORITHM / "name"))
            is_teacher_alone = name == "distill" and not HAS_TRAINING_REWARDS.holds(self.get(SPEC))
            preset = TEACHER_ALONE if is_teacher_alone else PRESETS.get(name, {})
            preset_value = _value_at(preset, field.place[len(_ALGORITHM.place) :])
            if preset_value is not None:
                return preset_value
        if field == _LEARNING_RATE and self.get(_LORA) is not None:
            return LORA_LEARNING_RATE
        return field.schema.get("default")

    def put(self, field: FormField, value: Any) -> None:
        """Sets a field, or unsets it with None. Setting switches on the sections above it, with their old values."""
        parent: Any = self._document
        for depth, key in enumerate(field.place[:-1], 1):
            if isinstance(key, str) and key not in parent:
                if value is None:
                    return
                parent[key] = self._switched_off.pop(field.place[:depth], {})
            parent = parent[key]
        if value is None:
            parent.pop(field.place[-1], None)
        else:
            parent[field.place[-1]] = value

    def remove_empty_parents(self, field: FormField) -> None:
        """Removes the optional sections above a field that are empty, for a form that has no switches for them."""
        section = field.parent
        while section != ROOT:
            if self.get(section) == {} and section.optional:
                self.put(section, None)
            section = section.parent

    def switch_section(self, section: FormField, on: bool) -> None:
        """Adds or removes an optional section. Its values are remembered while it is off."""
        if on and self.get(section) is None:
            self.put(section, self._switched_off.pop(section.place, {}))
        elif not on and self.get(section) is not None:
            self._switched_off[section.place] = self.get(section)
            self.put(section, None)

    def add_item(self, list_field: FormField) -> None:
        items = self.get(list_field) or []
        self.put(list_field, [*items, {}])

    def remove_item(self, item: FormField) -> None:
        items = self.get(item.parent)
        kept_items = [value for index, value in enumerate(items) if index != item.place[-1]]
        self.put(item.parent, kept_items or None)
        self._switched_off = {
            _place_after_removal(place, item): value
            for place, value in self._switched_off.items()
            if not item.contains(place)
        }

    def result(self) -> FormResult:
        """Builds the shortest manifest that means these values, and validates it."""
        relevance = Relevance(self._document)
        document = relevance.keep_applicable(self._document)
        unused = list(_dropped_fields(ROOT, self._document, document))
        faults = []
        for field, value in list(_leaves(ROOT, document)):
            if isinstance(value, InvalidYaml):
                faults.append(Fault(field.place, value.reason))
                section = _value_at(document, field.parent.place)
                section[field.place[-1]] = value.text  # A download keeps what was typed.
            elif HIDDEN in str(value):
                faults.append(Fault(field.place, "the run directory did not record this value; give it again"))
        document = self._minimize(_in_schema_order(ROOT, document))
        run, model_faults = validate_document(document)
        reported_places = {fault.place for fault in faults}
        model_faults = [fault for fault in model_faults if fault.place not in reported_places]
        return FormResult(document, None if faults else run, [*faults, *model_faults], relevance, unused)

    def without_defaults(self) -> "FormState":
        """Returns a copy with only what applies and differs from the defaults, even if it is not valid."""
        document = self.result().document
        if _resolve(document) is None:
            document = _in_schema_order(ROOT, _without(document, self._places_of_defaults(document)))
        return FormState(document, self.folder)

    def _places_of_defaults(self, document: Json) -> list[FieldPath]:
        return [field.place for field, value in _leaves(ROOT, document) if value == self.default(field)]

    def _minimize(self, document: Json) -> Json:
        """Removes the values that equal their defaults.

        A default stays where the rest would mean something else without it, or is too wrong to tell.
        """
        default_places = self._places_of_defaults(document)
        stripped = _without(document, default_places)
        resolved = _resolve(document)
        resolved_stripped = _resolve(stripped)
        if resolved is None and resolved_stripped is None:
            return document
        if resolved is None or resolved == resolved_stripped:
            return dict(_in_schema_order(ROOT, stripped))
        for place in default_places:
            shorter = _without(document, [place])
            if _resolve(shorter) == resolved:
                document = shorter
        return dict(_in_schema_order(ROOT, document))


def validate_document(document: Json) -> tuple[RLRun | None, list[Fault]]:
    """Returns the run that a manifest describes, or else None and its faults."""
    model = model_for(document)
    try:
        return model.model_validate(document), []
    except ValidationError as error:
        return None, faults_in(error, model)


def _resolve(document: Json) -> Json | None:
    """Returns the manifest with all defaults and presets filled in, or None if it is not valid."""
    run, _ = validate_document(document)
    return run.document() if run else None


def _place_after_removal(place: FieldPath, removed_item: FormField) -> FieldPath:
    """Returns where a field is once an item has been removed from a list, which moves the later items up."""
    list_field = removed_item.parent
    if not list_field.contains(place):
        return place
    index, *inner_keys = place[len(list_field.place) :]
    if int(index) > int(removed_item.place[-1]):
        return (*list_field.place, int(index) - 1, *inner_keys)
    return place


def _value_at(value: Any, place: FieldPath) -> Any:
    for key in place:
        try:
            value = value[key]
        except (LookupError, TypeError):
            return None
    return value


def _entries(field: FormField, value: Any) -> Iterator[tuple[str | int, Any]]:
    """Yields the indexes and items of a list, or the keys and values of a section."""
    yield from enumerate(value) if field.kind is FieldKind.LIST else value.items()


def _leaves(field: FormField, value: Any) -> Iterator[tuple[FormField, Any]]:
    """Yields each field that has an input of its own, with its value."""
    if field.is_nested:
        for key, item in _entries(field, value):
            yield from _leaves(field / key, item)
    else:
        yield field, value


def _dropped_fields(field: FormField, value: Any, kept: Any) -> Iterator[FormField]:
    """Yields the fields that have a value in `value` and none in `kept`. An empty section may count as a value."""
    if value and field.is_nested:
        for key, item in _entries(field, value):
            yield from _dropped_fields(field / key, item, _value_at(kept, (key,)))
    elif kept is None and not _is_implied(field):
        yield field


def _without(document: Json, places: list[FieldPath]) -> Json:
    document = copy.deepcopy(document)
    for place in places:
        del _value_at(document, place[:-1])[place[-1]]
    return document


def _without_nulls(field: FormField, value: Any) -> Any:
    """Returns a deep copy without null fields. Nulls within a YAML field stay, since they may be values there."""
    if field.kind is FieldKind.LIST:
        return [_without_nulls(field / index, item) for index, item in enumerate(value)]
    if field.kind is FieldKind.SECTION:
        return {key: _without_nulls(field / key, item) for key, item in value.items() if item is not None}
    return copy.deepcopy(value)


def _in_schema_order(field: FormField, value: Any) -> Any:
    """Returns a value with its keys in the schema's order, and without the empty sections that say nothing."""
    if field.kind is FieldKind.LIST:
        return [_in_schema_order(field / index, item) for index, item in enumerate(value)]
    if field.kind is not FieldKind.SECTION:
        return value
    ordered = {key: _in_schema_order(field / key, value[key]) for key in field.schema["properties"] if key in value}
    return {key: item for key, item in ordered.items() if item != {} or not _is_implied(field / key)}


def _is_implied(field: FormField) -> bool:
    """Whether the field is a section that means the same when it is empty as when it is left out."""
    return field.kind is FieldKind.SECTION and not field.optional and len(field.place) > 1
