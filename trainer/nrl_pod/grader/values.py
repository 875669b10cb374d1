"""Turns plain data into JSON and back. Decoding calls only the constructors that are listed here.

A string, a float, a small integer, a boolean and None stand for themselves. All else is `[kind, *parts]`.
"""

import collections
import importlib
import operator
from collections.abc import Callable
from enum import Enum
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple, Protocol

from nrl_pod.grader.task import SOLUTION_MODULE, TESTS_MODULE

_MAX_SMALL_INTEGER = 2**63  # Python refuses to write a very large one in decimal.
_SEEN = "seen"


class References(Protocol):
    """Encodes and decodes what is no plain data."""

    def encode_reference(self, value: Any, codec: "Codec") -> list[Any]: ...

    def decode_reference(self, kind: str, parts: list[Any]) -> Any: ...


class _Kind(NamedTuple):
    parts: Callable[[Any], Any]  # Gives the arguments of `build` for a value.
    build: Callable[..., Any]


def _imported(module: str, path: str) -> Callable[..., Any]:
    """Returns a constructor whose module is imported only once it is needed."""
    return lambda *parts: operator.attrgetter(path)(importlib.import_module(module))(*parts)


@cache
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def _numpy_array(dtype: str, shape: tuple[int, ...], items: tuple[Any, ...]) -> Any:
    return importlib.import_module("numpy").array(items, dtype).reshape(shape)


def _in_iso_format(name: str) -> _Kind:
    return _Kind(lambda value: [value.isoformat()], _imported("datetime", f"{name}.fromisoformat"))


_bounds = operator.attrgetter("start", "stop", "step")
# These are by each class's package and name, so that no module is imported to tell a value's kind.
_IMMUTABLE_KINDS = {
    "builtins.int": _Kind(lambda value: [hex(value)], lambda digits: int(digits, 16)),
    "builtins.float": _Kind(lambda value: [float.hex(value)], float.fromhex),
    "builtins.str": _Kind(lambda value: [str.__str__(value)], str.__str__),
    "builtins.bytes": _Kind(lambda value: [value.hex()], bytes.fromhex),
    "builtins.complex": _Kind(operator.attrgetter("real", "imag"), complex),
    "builtins.tuple": _Kind(iter, lambda *items: items),
    "builtins.frozenset": _Kind(iter, lambda *items: frozenset(items)),
    "builtins.range": _Kind(_bounds, range),
    "builtins.slice": _Kind(_bounds, slice),
    "builtins.dict_keys": _Kind(iter, lambda *keys: dict.fromkeys(keys).keys()),
    "builtins.dict_values": _Kind(iter, lambda *values: dict(enumerate(values)).values()),
    "builtins.dict_items": _Kind(iter, lambda *items: dict(items).items()),
    "namedtuple": _Kind(
        lambda value: [type(value).__name__, value._fields, *value],
        lambda name, fields, *items: _named_tuple_class(name, fields)(*items),
    ),
    "array.array": _Kind(lambda value: [value.typecode, tuple(value)], _imported("array", "array")),
    "decimal.Decimal": _Kind(lambda value: [str(value)], _imported("decimal", "Decimal")),
    "fractions.Fraction": _Kind(operator.attrgetter("numerator", "denominator"), _imported("fractions", "Fraction")),
    "datetime.datetime": _in_iso_format("datetime"),
    "datetime.date": _in_iso_format("date"),
    "datetime.time": _in_iso_format("time"),
    "datetime.timedelta": _Kind(
        operator.attrgetter("days", "seconds", "microseconds"), _imported("datetime", "timedelta")
    ),
    "pathlib.PosixPath": _Kind(lambda value: [str(value)], _imported("pathlib", "Path")),
    "uuid.UUID": _Kind(lambda value: [value.hex], _imported("uuid", "UUID")),
    "numpy.generic": _Kind(lambda value: [value.item()], lambda item: item),
    "numpy.ndarray": _Kind(lambda value: [value.dtype.str, value.shape, tuple(value.ravel().tolist())], _numpy_array),
}
# `build` makes an empty container of these kinds, whose items follow, since one of them may be the container itself.
_CONTAINER_KINDS = {
    "builtins.list": _Kind(lambda _: [], list),
    "builtins.dict": _Kind(lambda _: [], dict),
    "builtins.set": _Kind(lambda _: [], set),
    "builtins.bytearray": _Kind(lambda _: [], bytearray),
    "collections.Counter": _Kind(lambda _: [], collections.Counter),
    "collections.OrderedDict": _Kind(lambda _: [], collections.OrderedDict),
    "collections.defaultdict": _Kind(lambda value: [value.default_factory], collections.defaultdict),
    "collections.deque": _Kind(lambda value: [(), value.maxlen], collections.deque),
}


class Codec:
    """Encodes and decodes the values of one call. Both sides number the containers in the order they meet them.

    So a container that occurs twice is still one, and a change that the callee makes to it can be sent back.
    """

    def __init__(self, references: References) -> None:
        self._references = references
        self._containers: list[Any] = []
        self._index_by_id: dict[int, int] = {}
        self._remembered_items: list[list[Any]] = []

    def encode(self, value: Any) -> Any:
        cls: type = type(value)
        if value is None or cls in (str, float, bool) or (cls is int and abs(value) < _MAX_SMALL_INTEGER):
            return value
        if id(value) in self._index_by_id:
            return [_SEEN, self._index_by_id[id(value)]]
        kind = _kind_of(value)
        if kind is None or _has_own_behavior(cls):
            return self._references.encode_reference(value, self)
        if kind in _IMMUTABLE_KINDS:
            return [kind, *map(self.encode, _IMMUTABLE_KINDS[kind].parts(value))]
        parts = self._encode_all(_CONTAINER_KINDS[kind].parts(value))
        self._number(value)
        return [kind, parts, self._encode_all(_items(value))]

    def decode(self, encoded: Any) -> Any:
        if encoded is None or type(encoded) in (str, float, bool, int):
            return encoded
        kind, *parts = encoded
        if kind == _SEEN:
            return self._containers[parts[0]]
        if kind in _IMMUTABLE_KINDS:
            return _IMMUTABLE_KINDS[kind].build(*self._decode_all(parts))
        if kind not in _CONTAINER_KINDS:
            return self._references.decode_reference(kind, self._decode_all(parts))
        container = _CONTAINER_KINDS[kind].build(*self._decode_all(parts[0]))
        self._number(container)
        _fill(container, self._decode_all(parts[1]))
        return container

    def remember_contents(self) -> None:
        self._remembered_items = [_items(container) for container in self._containers]

    def changed_containers(self) -> list[int]:
        """Returns the numbers of the containers that have changed since `remember_contents`."""
        pairs = zip(self._remembered_items, map(_items, self._containers), strict=False)
        return [
            index
            for index, (before, now) in enumerate(pairs)
            if len(before) != len(now) or any(map(operator.is_not, before, now))
        ]

    def encode_changes(self) -> list[Any]:
        return [[index, self._encode_all(_items(self._containers[index]))] for index in self.changed_containers()]

    def apply_changes(self, changes: list[Any]) -> None:
        for index, items in changes:
            _fill(self._containers[index], self._decode_all(items))

    def _encode_all(self, values: Any) -> list[Any]:
        return [self.encode(value) for value in values]

    def _decode_all(self, encoded_values: list[Any]) -> list[Any]:
        return [self.decode(encoded) for encoded in encoded_values]

    def _number(self, container: Any) -> None:
        self._index_by_id[id(container)] = len(self._containers)
        self._containers.append(container)


def plain_value(value: Any) -> Any:
    """Returns an instance of a subclass, such as an IntEnum's member, as plain data. All else stays as it is."""
    kind = _kind_of(value)
    if kind is None or isinstance(value, bool):
        return value
    if kind in _IMMUTABLE_KINDS:
        return _IMMUTABLE_KINDS[kind].build(*_IMMUTABLE_KINDS[kind].parts(value))
    container = _CONTAINER_KINDS[kind].build(*_CONTAINER_KINDS[kind].parts(value))
    _fill(container, _items(value))
    return container


def is_plain(value: Any) -> bool:
    return value is None or _kind_of(value) is not None


def is_container(value: Any) -> bool:
    return _kind_of(value) in _CONTAINER_KINDS


def copy_contents(source: Any, target: Any) -> None:
    """Gives one container the items of another."""
    _fill(target, _items(source))


def _kind_of(value: Any) -> str | None:
    cls: type = type(value)
    return _kind_of_class(cls)


@cache
def _kind_of_class(cls: type) -> str | None:
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "namedtuple"
    names = (f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__)
    return next((name for name in names if name in _IMMUTABLE_KINDS or name in _CONTAINER_KINDS), None)


@cache
def _has_own_behavior(cls: type) -> bool:
    """Whether a subclass of plain data has public methods, which a copy of its data would lack."""
    own_classes = [base for base in cls.__mro__ if base.__module__ in (SOLUTION_MODULE, TESTS_MODULE)]
    members = [member for base in own_classes for name, member in vars(base).items() if not name.startswith("_")]
    return issubclass(cls, Enum) or any(isinstance(member, FunctionType | property) for member in members)


def _items(container: Any) -> list[Any]:
    """Returns a container's items. Those of a dict are its keys and its values in turn."""
    if isinstance(container, dict):
        return [item for pair in container.items() for item in pair]
    return list(container)


def _fill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
