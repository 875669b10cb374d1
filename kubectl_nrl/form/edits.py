"""Replays what a user did in the form on the sheet that the form began with."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Literal

from kubectl_nrl.form.fields import FormField
from kubectl_nrl.form.state import FormState
from kubectl_nrl.manifest.document import FieldPath


@dataclass(frozen=True)
class Edit:
    """One thing that a user did to a field.

    An address is a place in which each item of a list has an id for its index. Items are numbered as they are loaded
    or added, and keep their ids when others are removed. So an edit reaches the item that the user saw, however old
    the drawing of the form was.
    """

    action: Literal["type", "tick", "switch", "add", "remove"]
    address: FieldPath
    text: str = ""
    checked: bool = False
    beginner: bool = False  # That mode has no switches, so a section goes when its last value does.


class EditedForm:
    def __init__(self, start: FormState, edits: Iterable[Edit]) -> None:
        self.sheet = copy.deepcopy(start)
        self._removed: set[FieldPath] = set()
        self._typed: dict[FieldPath, str] = {}
        for edit in edits:
            self._apply(edit)

    def address(self, field: FormField) -> FieldPath:
        address: FieldPath = ()
        for key in field.place:
            part = next(islice(self._item_ids(address), key, None)) if isinstance(key, int) else key
            address = (*address, part)
        return address

    def was_typed_in(self, field: FormField) -> bool:
        return self.address(field) in self._typed

    def text(self, field: FormField) -> str:
        """The field's value, spelled as it was typed: 3e-5 does not come back as 3e-05."""
        value = self.sheet.get(field)
        typed = self._typed.get(self.address(field))
        if typed is None:
            return field.text(value)
        is_switched_off = value is None and field.parse(typed) is not None
        return "" if is_switched_off else typed

    def _item_ids(self, list_address: FieldPath) -> Iterator[int]:
        return (item_id for item_id in count() if (*list_address, item_id) not in self._removed)

    def _field_at(self, address: FieldPath) -> FormField:
        place = list(address)
        for depth, key in enumerate(address):
            if isinstance(key, int):
                place[depth] = sum((*address[:depth], earlier) not in self._removed for earlier in range(key))
        return FormField(tuple(place))

    def _apply(self, edit: Edit) -> None:
        if any(FormField(removed).holds(edit.address) for removed in self._removed):
            return
        field = self._field_at(edit.address)
        match edit.action:
            case "type":
                self._typed[edit.address] = edit.text
                self.sheet.put(field, field.parse(edit.text))
                if edit.beginner:
                    self.sheet.tidy(field)
            case "tick":
                # A box cannot be left blank, so its default stands for unset.
                self.sheet.put(field, None if edit.checked == self.sheet.default(field) else edit.checked)
            case "switch":
                self.sheet.switch(field, edit.checked)
            case "add":
                self.sheet.add(field)
            case "remove":
                self.sheet.remove(field)
                self._removed.add(edit.address)
