"""Lays out the fields of a mode or a tab as a tree of widgets, for the browser to draw."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from kubectl_nrl.form import essentials
from kubectl_nrl.form.cluster_options import ClusterOptions, suggestions
from kubectl_nrl.form.edits import EditedForm
from kubectl_nrl.form.fields import ROOT, SPEC, FieldKind, FormField
from kubectl_nrl.form.state import FormResult
from kubectl_nrl.manifest.document import FieldPath
from nrl_api.schema import openapi

_SPEC_KEYS_BY_TAB = {
    "Run": ("mode", "project", "model"),
    "Algorithm": ("algorithm", "warmUp"),
    "Data": ("data", "evaluation"),
    "Rewards": ("rewards", "auxiliaryModels", "workflow", "environment", "sandbox"),
    "Training": ("training",),
    "Rollout": ("rollout", "buffer"),
    "Hardware": ("profile", "queue", "priority", "cluster"),
    "Storage": ("storage", "fsGroup", "checkpoints", "resumeFrom"),
    "Code": ("image", "entrypoint", "framework", "code", "env", "envFrom", "mounts", "services"),
}
_YAML_PLACEHOLDERS = {"array": "[one, another]", "object": "key: value"}

WidgetKind = Literal["section", "optional", "list", "item", "line", "multiline", "choice", "checkbox"]


@dataclass(frozen=True)
class Widget:
    """An input or a group of inputs. It is sent as JSON to `ui/static/fields.js`, which draws it."""

    kind: WidgetKind
    label: str
    address: FieldPath = ()  # It is empty for a group of the beginner's mode, which is no field.
    path: str = ""
    description: str = ""
    text: str = ""
    placeholder: str = ""
    options: list[str] = dataclasses.field(default_factory=list)
    checked: bool = False
    can_add: bool = False
    can_remove: bool = False
    faults: list[str] = dataclasses.field(default_factory=list)
    children: list["Widget"] = dataclasses.field(default_factory=list)


def tabs() -> dict[str, list[FormField]]:
    """Returns the fields of each of the expert's tabs. A field of the spec that no tab names is under More."""
    fields_by_tab = {title: [SPEC / key for key in keys] for title, keys in _SPEC_KEYS_BY_TAB.items()}
    fields_by_tab["Run"] = [*(ROOT / "metadata").children, *fields_by_tab["Run"]]
    placed_fields = {field for fields in fields_by_tab.values() for field in fields}
    fields_by_tab["More"] = [field for field in SPEC.children if field not in placed_fields]
    return fields_by_tab


def widgets(form: EditedForm, result: FormResult, options: ClusterOptions | None, tab: str | None) -> list[Widget]:
    """Returns the widgets of an expert's tab, or those of the beginner's mode if `tab` is None."""
    builder = _WidgetBuilder(form, result, options, beginner=tab is None)
    if tab:
        return builder.build(tabs()[tab])
    groups = []
    for title, labels in essentials.GROUPS.items():
        if children := builder.build(labels.keys(), labels):
            groups.append(Widget("section", title, children=children))
    return groups


class _WidgetBuilder:
    """Builds the widgets of one view. Each fault goes to the first widget that can show it."""

    def __init__(self, form: EditedForm, result: FormResult, options: ClusterOptions | None, *, beginner: bool) -> None:
        self._form = form
        self._state = form.state
        self._options = options
        self._beginner = beginner
        self._relevance = result.relevance
        self._unplaced_faults = list(result.faults)

    def build(self, fields: Iterable[FormField], labels: dict[FormField, str] | None = None) -> list[Widget]:
        """Returns a widget for each field that applies.

        Inputs of one shape go together. Sections come last, except those with which the spec's model begins.
        """
        labels = labels or {}
        shown_fields = list(filter(self._relevance.applies, fields))
        leading_sections = list(takewhile(lambda field: field.is_nested, shown_fields))
        other_fields = sorted(shown_fields[len(leading_sections) :], key=_shape)
        return [self._build_one(field, labels.get(field, field.label)) for field in leading_sections + other_fields]

    def _build_one(self, field: FormField, label: str) -> Widget:
        if field.kind is FieldKind.SECTION:
            return self._section(field, label)
        if field.kind is FieldKind.LIST:
            return self._list(field, label)
        return self._input(field, label)

    def _bare_widget(self, kind: WidgetKind, field: FormField, label: str) -> Widget:
        return Widget(kind, label, self._form.address(field), field.path, field.description)

    def _section(self, field: FormField, label: str) -> Widget:
        widget = self._bare_widget("optional" if field.optional else "section", field, label)
        if field.optional and self._state.get(field) is None:
            return replace(widget, faults=self._take_faults(field.contains))
        faults = self._take_faults(lambda place: place == field.place)
        return replace(widget, checked=True, faults=faults, children=self.build(field.children))

    def _list(self, field: FormField, label: str) -> Widget:
        length = len(self._state.get(field) or ())
        can_remove = length > 1 or not self._beginner
        can_add = "maxItems" not in field.schema or length < field.schema["maxItems"]
        children = [self._item(field / index, can_remove=can_remove) for index in range(length)]
        faults = self._take_faults(lambda place: place == field.place)
        return replace(self._bare_widget("list", field, label), children=children, faults=faults, can_add=can_add)

    def _item(self, item: FormField, *, can_remove: bool) -> Widget:
        faults = self._take_faults(lambda place: place == item.place)
        fields = filter(self._beginner_needs, item.children) if self._beginner else item.children
        children = self.build(fields)
        return replace(self._bare_widget("item", item, ""), can_remove=can_remove, faults=faults, children=children)

    def _beginner_needs(self, field: FormField) -> bool:
        """Whether the beginner's mode shows this field of a list's item.

        One that was typed in stays, or it would vanish when it is cleared to take another value.
        """
        is_required = field.place[-1] in field.parent.schema.get("required", ())
        has_fault = any(field.contains(fault.place) for fault in self._unplaced_faults)
        return is_required or has_fault or self._state.get(field) is not None or self._form.was_typed_in(field)

    def _input(self, field: FormField, label: str) -> Widget:
        def shows_here(place: FieldPath) -> bool:
            # The beginner's mode has no sections, so their faults show at the first field in them.
            is_parent = len(place) > 1 and FormField(place).contains(field.place)
            return field.contains(place) or (self._beginner and is_parent)

        value = self._state.get(field)
        default = self._state.default(field)
        widget = replace(self._bare_widget("line", field, label), faults=self._take_faults(shows_here, field))
        if field.kind is FieldKind.SWITCH:
            return replace(widget, kind="checkbox", checked=bool(default if value is None else value))

        text = self._form.text(field)
        options = suggestions(field, self._options)
        widget = replace(widget, text=text, placeholder=field.format(default), options=options)
        if field.kind is FieldKind.CHOICE:
            if text and text not in options:  # A wrong value that was loaded must show.
                options = [*options, text]
            return replace(widget, kind="choice", options=options)
        if field.kind is FieldKind.YAML:
            return replace(widget, kind="multiline", placeholder=_YAML_PLACEHOLDERS[field.schema["type"]])
        if field.kind is FieldKind.PROSE or "\n" in text:
            return replace(widget, kind="multiline")
        return widget

    def _take_faults(self, shows_here: Callable[[FieldPath], bool], field: FormField | None = None) -> list[str]:
        """Returns the messages of the unplaced faults that match. One within the YAML of `field` says where it is."""
        faults = [fault for fault in self._unplaced_faults if shows_here(fault.place)]
        messages = []
        for fault in faults:
            self._unplaced_faults.remove(fault)
            inner_path = openapi.dotted(fault.place[len(field.place) :]) if field else ""
            messages.append(f"{inner_path}: {fault.reason}" if inner_path else fault.reason)
        return messages


def _shape(field: FormField) -> tuple[bool, bool, bool]:
    """Returns a sort key that puts lines first, then checkboxes, then multiline inputs, then sections."""
    is_multiline = field.kind in (FieldKind.PROSE, FieldKind.YAML)
    return field.is_nested, is_multiline, field.kind is FieldKind.SWITCH
