"""Replays what a user did in the form on the state that the form began with."""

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

    An address is a field's path in which each item of a list has an id in place of its index. Items are numbered as
    they are loaded or added, and keep their ids when others are removed. So an edit reaches the item that the user
    saw, however stale the browser's view was.
    """

    action: Literal["type", "tick", "switch", "add", "remove"]
    address: FieldPath
    text: str = ""
    checked: bool = False
    beginner: bool = False  # That mode has no switches, so a section is removed with its last value.


class EditedForm:
    """A copy of a form's initial state with the user's edits applied, in `state`."""

    def __init__(self, initial_state: FormState, edits: Iterable[Edit]) -> None:
        self.state = copy.deepcopy(initial_state)
        self._removed_addresses: set[FieldPath] = set()
        self._typed_texts: dict[FieldPath, str] = {}  # By address.
        for edit in edits:
            self._apply(edit)

    def address(self, field: FormField) -> FieldPath:
        """Returns the address by which an edit names the field."""
        address: FieldPath = ()
        for key in field.place:
            if isinstance(key, int):
                item_id = next(islice(self._item_ids(address), key, None))
                address = (*address, item_id)
            else:
                address = (*address, key)
        return address

    def was_typed_in(self, field: FormField) -> bool:
        return self.address(field) in self._typed_texts

    def text(self, field: FormField) -> str:
        """Returns the field's value, spelled as it was typed: 3e-5 does not come back as 3e-05."""
        value = self.state.get(field)
        typed_text = self._typed_texts.get(self.address(field))
        if typed_text is None:
            return field.format(value)
        is_switched_off = value is None and field.parse(typed_text) is not None
        return "" if is_switched_off else typed_text

    def _item_ids(self, list_address: FieldPath) -> Iterator[int]:
        """Yields the ids of a list's items in order, followed by those that new items would get."""
        return (item_id for item_id in count() if (*list_address, item_id) not in self._removed_addresses)

    def _field_at(self, address: FieldPath) -> FormField:
        """Returns the field that an address names now. It is the inverse of `address`."""
        place = list(address)
        for depth, key in enumerate(address):
            if isinstance(key, int):
                earlier_items = [(*address[:depth], item_id) for item_id in range(key)]
                place[depth] = sum(item not in self._removed_addresses for item in earlier_items)
        return FormField(tuple(place))

    def _apply(self, edit: Edit) -> None:
        if any(FormField(removed).contains(edit.address) for removed in self._removed_addresses):
            return
        field = self._field_at(edit.address)
        match edit.action:
            case "type":
                self._typed_texts[edit.address] = edit.text
                self.state.put(field, field.parse(edit.text))
                if edit.beginner:
                    self.state.remove_empty_parents(field)
            case "tick":
                # A checkbox cannot be left blank, so its default stands for unset.
                is_default = edit.checked == self.state.default(field)
                self.state.put(field, None if is_default else edit.checked)
            case "switch":
                self.state.switch_section(field, edit.checked)
            case "add":
                self.state.add_item(field)
            case "remove":
                self.state.remove_item(field)
                self._removed_addresses.add(edit.address)
