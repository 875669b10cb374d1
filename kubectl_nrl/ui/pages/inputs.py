"""Draws any field of the manifest, and what is below it."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby, takewhile
from typing import Any

import streamlit as st

from kubectl_nrl.form.fields import Field, Kind
from kubectl_nrl.form.offers import Offers, suggestions
from kubectl_nrl.form.sheet import Result, Sheet
from kubectl_nrl.ui.pages import plain
from nrl_api import schema

_SHEET, _EDITION = "sheet", "edition"
_NESTED = (Kind.SECTION, Kind.LIST)
_WIDE = (Kind.PROSE, Kind.YAML)


def sheet_of(first: Sheet) -> Sheet:
    """This browser tab's."""
    if _SHEET not in st.session_state:
        begin_with(copy.deepcopy(first))
    sheet: Sheet = st.session_state[_SHEET]
    return sheet


def begin_with(sheet: Sheet) -> None:
    st.session_state[_SHEET] = sheet
    _start_afresh()


def _start_afresh() -> None:
    """Widgets remember their values by their keys, so after such a change they get new keys."""
    st.session_state[_EDITION] = st.session_state.get(_EDITION, 0) + 1


class Inputs:
    """The sheet is the truth. A widget begins with its value there, and writes each change back."""

    def __init__(self, sheet: Sheet, result: Result, offers: Offers | None, *, brief: bool) -> None:
        """`brief` shows only what an item needs, and has no switches for sections."""
        self._sheet, self._offers, self._brief = sheet, offers, brief
        self._faults, self._relevance = list(result.faults), result.relevance

    def applying(self, fields: Iterable[Field]) -> list[Field]:
        return list(filter(self._relevance.applies, fields))

    def draw(self, fields: Iterable[Field], labels: dict[Field, str] | None = None) -> None:
        """Short fields go side by side. Sections come last, but for those with which the model begins."""
        shown = self.applying(fields)
        leading = list(takewhile(lambda field: field.kind in _NESTED, shown))
        for (nested, wide, _), some in groupby([*leading, *sorted(shown[len(leading) :], key=_row)], _row):
            with st.container() if nested else st.grid(2 if wide else 3, min_column_width=170):
                for field in some:
                    label = (labels or {}).get(field, field.label)
                    if nested:
                        (self._list if field.kind is Kind.LIST else self._section)(field, label)
                    else:
                        with st.container(gap="xxsmall"):
                            self._leaf(field, label)

    def _section(self, field: Field, label: str) -> None:
        present = self._sheet.get(field) is not None
        with st.container(border=present or not field.optional):
            if field.optional:
                self._widget(st.toggle, field, f"**{label}**", present, partial(self._sheet.switch, field))
            else:
                st.markdown(f"**{label}**", help=_help(field))
            shown = present or not field.optional
            self._blame(lambda place: place == field.place if shown else field.holds(place))
            if shown:
                self.draw(field.children)

    def _list(self, field: Field, label: str) -> None:
        items = [field / index for index in range(len(self._sheet.get(field) or ()))]
        with st.container(border=bool(items) and not self._brief):
            if items and not self._brief:
                st.markdown(f"**{label}**", help=_help(field))
            for item in items:
                with st.container(border=not self._brief or len(items) > 1):
                    self._blame(item.place.__eq__)
                    self.draw(filter(self._is_needed, item.children) if self._brief else item.children)
                    if not self._brief or len(items) > 1:
                        remove = partial(self._remove, item)
                        st.button("Remove", self._key(item), on_click=remove, icon=":material/close:", type="tertiary")
            self._blame(field.place.__eq__)
            st.button(
                f"Add to {label.lower()}",
                self._key(field),
                help=None if items else _help(field),
                on_click=partial(self._sheet.add, field),
                icon=":material/add:",
                disabled=len(items) >= field.node.get("maxItems", len(items) + 1),
                type="tertiary",
            )

    def _is_needed(self, field: Field) -> bool:
        required = field.place[-1] in Field(field.place[:-1]).node.get("required", ())
        return required or self._sheet.get(field) is not None or any(field.holds(each.place) for each in self._faults)

    def _leaf(self, field: Field, label: str) -> None:
        value, default = self._sheet.get(field), self._sheet.default(field)
        text, hint, write = field.text(value), field.text(default), partial(self._write, field)
        choices = suggestions(field, self._offers)
        if field.kind is Kind.SWITCH:
            shown = default if value is None else value
            self._widget(st.checkbox, field, label, shown, partial(self._tick, field), look=f"{default}")
        elif choices:
            free = field.kind is not Kind.CHOICE
            options = list(dict.fromkeys(filter(None, [*choices, text])))
            hint = hint or ("Choose, or type" if free else " ")
            settings = {"options": options, "index": None, "accept_new_options": free, "placeholder": hint}
            self._widget(st.selectbox, field, label, text or None, write, look="choice", **settings)
        elif field.kind in _WIDE or "\n" in text:
            example = {"array": "[one, another]", "object": "key: value"}.get(field.node["type"], "")
            self._widget(st.text_area, field, label, text, write, placeholder=example, height="content")
        else:
            self._widget(st.text_input, field, label, text, write, placeholder=hint, autocomplete="off")
        # A brief form has no sections, so their faults show at the first field in them.
        self._blame(
            lambda place: field.holds(place) or (self._brief and len(place) > 1 and Field(place).holds(field.place)),
            field,
        )

    def _widget(
        self,
        kind: Callable[..., object],
        field: Field,
        label: str,
        value: object,
        write: Callable[[Any], None],
        look: str = "",
        **settings: object,
    ) -> None:
        key = self._key(field, look)

        def changed() -> None:
            if key == self._key(field, look):  # Or an item has gone meanwhile, and another has its place.
                write(st.session_state[key])

        st.session_state.setdefault(key, value)
        kind(label, key=key, help=_help(field), on_change=changed, **settings)

    def _key(self, field: Field, look: str = "") -> str:
        return f"{field.path}@{st.session_state[_EDITION]}{look}"

    def _write(self, field: Field, text: str | None) -> None:
        self._sheet.put(field, field.parse(text or ""))
        if self._brief:
            self._sheet.tidy(field)

    def _tick(self, field: Field, on: bool) -> None:
        """A box cannot be left blank, so its default stands for unset."""
        self._sheet.put(field, None if on == self._sheet.default(field) else on)

    def _remove(self, item: Field) -> None:
        self._sheet.remove(item)
        _start_afresh()

    def _blame(self, is_here: Callable[[Any], object], leaf: Field | None = None) -> None:
        for fault in [each for each in self._faults if is_here(each.place)]:
            within = schema.dotted(fault.place[len(leaf.place) :]) if leaf else ""
            plain.line(f"{within}: {fault.reason}" if within else fault.reason, "fault")
            self._faults.remove(fault)


def _row(field: Field) -> tuple[bool, bool, bool]:
    return field.kind in _NESTED, field.kind in _WIDE, field.kind is Kind.SWITCH


def _help(field: Field) -> str:
    return f"{field.description}\n\n`{field.path}`"
