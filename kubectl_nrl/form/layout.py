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

_TABS = {
    "Run": ("mode", "project", "model"),
    "Algorithm": ("algorithm", "warmUp"),
    "Data": ("data", "evaluation"),
    "Rewards": ("rewards", "auxiliaryModels", "workflow"),
    "Training": ("training",),
    "Rollout": ("rollout", "buffer"),
    "Hardware": ("profile", "queue", "priority", "cluster"),
    "Storage": ("storage", "fsGroup", "checkpoints", "resumeFrom"),
    "Code": ("image", "entrypoint", "framework", "code", "env", "envFrom", "mounts", "services"),
}
_NESTED = (FieldKind.SECTION, FieldKind.LIST)
_MULTILINE = (FieldKind.PROSE, FieldKind.YAML)
_YAML_EXAMPLES = {"array": "[one, another]", "object": "key: value"}

WidgetKind = Literal["section", "optional", "list", "item", "line", "multiline", "choice", "checkbox"]


@dataclass(frozen=True)
class Widget:
    kind: WidgetKind
    label: str
    address: FieldPath = ()  # Empty for a group of the beginner's mode, which is no field.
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
    """The expert's tabs. A field of the spec that has no tab of its own is under More."""
    by_title = {title: [SPEC / key for key in keys] for title, keys in _TABS.items()}
    by_title["Run"] = [*(ROOT / "metadata").children, *by_title["Run"]]
    by_title["More"] = [field for field in SPEC.children if not any(field in fields for fields in by_title.values())]
    return by_title


def widgets(edited: EditedForm, result: FormResult, offers: ClusterOptions | None, tab: str | None) -> list[Widget]:
    """With no `tab`, those of the beginner's mode."""
    layout = _Layout(edited, result, offers, beginner=tab is None)
    if tab:
        return layout.widgets(tabs()[tab])
    groups = {title: layout.widgets(labels, labels) for title, labels in essentials.GROUPS.items()}
    return [Widget("section", title, children=children) for title, children in groups.items() if children]


class _Layout:
    def __init__(
        self, edited: EditedForm, result: FormResult, offers: ClusterOptions | None, *, beginner: bool
    ) -> None:
        self._edited = edited
        self._sheet = edited.sheet
        self._offers = offers
        self._beginner = beginner
        self._relevance = result.relevance
        self._unplaced_faults = list(result.faults)

    def widgets(self, fields: Iterable[FormField], labels: dict[FormField, str] | None = None) -> list[Widget]:
        """Fields of one shape go together. Sections come last, but for those with which the model begins."""
        shown = list(filter(self._relevance.applies, fields))
        leading = list(takewhile(lambda field: field.kind in _NESTED, shown))
        ordered = [*leading, *sorted(shown[len(leading) :], key=_shape)]
        builders = {FieldKind.SECTION: self._section, FieldKind.LIST: self._list}
        return [
            builders.get(field.kind, self._input)(field, (labels or {}).get(field, field.label)) for field in ordered
        ]

    def _widget(self, kind: WidgetKind, field: FormField, label: str) -> Widget:
        return Widget(kind, label, self._edited.address(field), field.path, field.description)

    def _section(self, field: FormField, label: str) -> Widget:
        widget = self._widget("optional" if field.optional else "section", field, label)
        if field.optional and self._sheet.get(field) is None:
            return replace(widget, faults=self._take_faults(field.holds))
        faults = self._take_faults(lambda place: place == field.place)
        return replace(widget, checked=True, faults=faults, children=self.widgets(field.children))

    def _list(self, field: FormField, label: str) -> Widget:
        length = len(self._sheet.get(field) or ())
        return replace(
            self._widget("list", field, label),
            children=[
                self._item(field / index, can_remove=length > 1 or not self._beginner) for index in range(length)
            ],
            faults=self._take_faults(lambda place: place == field.place),
            can_add=length < field.node.get("maxItems", length + 1),
        )

    def _item(self, item: FormField, *, can_remove: bool) -> Widget:
        faults = self._take_faults(lambda place: place == item.place)
        children = self.widgets(filter(self._beginner_needs, item.children) if self._beginner else item.children)
        return replace(self._widget("item", item, ""), can_remove=can_remove, faults=faults, children=children)

    def _beginner_needs(self, field: FormField) -> bool:
        """One that was typed in stays, or it would vanish when it is cleared to take another value."""
        required = field.place[-1] in FormField(field.place[:-1]).node.get("required", ())
        has_fault = any(field.holds(fault.place) for fault in self._unplaced_faults)
        return required or has_fault or self._sheet.get(field) is not None or self._edited.was_typed_in(field)

    def _input(self, field: FormField, label: str) -> Widget:
        def shows_here(place: FieldPath) -> bool:
            # The beginner's mode has no sections, so their faults show at the first field in them.
            return field.holds(place) or (self._beginner and len(place) > 1 and FormField(place).holds(field.place))

        value = self._sheet.get(field)
        default = self._sheet.default(field)
        widget = replace(self._widget("line", field, label), faults=self._take_faults(shows_here, field))
        if field.kind is FieldKind.SWITCH:
            return replace(widget, kind="checkbox", checked=bool(default if value is None else value))
        text = self._edited.text(field)
        widget = replace(widget, text=text, placeholder=field.text(default), options=suggestions(field, self._offers))
        if field.kind is FieldKind.CHOICE:
            is_unlisted = text and text not in widget.options  # A wrong value that was loaded must show.
            return replace(widget, kind="choice", options=[*widget.options, text] if is_unlisted else widget.options)
        if field.kind is FieldKind.YAML:
            return replace(widget, kind="multiline", placeholder=_YAML_EXAMPLES[field.node["type"]])
        if field.kind is FieldKind.PROSE or "\n" in text:
            return replace(widget, kind="multiline")
        return widget

    def _take_faults(self, shows_here: Callable[[FieldPath], bool], field: FormField | None = None) -> list[str]:
        """Each fault shows once. One within the YAML of `field` says where."""
        reasons = []
        for fault in [fault for fault in self._unplaced_faults if shows_here(fault.place)]:
            within = openapi.dotted(fault.place[len(field.place) :]) if field else ""
            reasons.append(f"{within}: {fault.reason}" if within else fault.reason)
            self._unplaced_faults.remove(fault)
        return reasons


def _shape(field: FormField) -> tuple[bool, bool, bool]:
    return field.kind in _NESTED, field.kind in _MULTILINE, field.kind is FieldKind.SWITCH
