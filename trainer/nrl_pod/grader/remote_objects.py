"""Stands in for an object of the other process, and decides which operations on it that process may answer."""

import operator
from collections.abc import Callable, Generator
from typing import Any, Protocol

from nrl_pod.grader.values import is_container

ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
COMPARISONS = ("lt", "le", "gt", "ge")
_FORWARDED = (
    *("call", "iter", "next", "reversed", "len", "getitem", "setitem", "delitem", "setattr", "contains"),
    *("bool", "hash", "str", "repr", "format", "int", "float", "index", "neg", "abs", "invert", "enter", "exit"),
)
_READABLE_DUNDERS = ("__name__", "__qualname__", "__doc__")  # Libraries trust others, such as `__array_interface__`.
# A test gives these methods what it expects, and believes their answer.
_COMPARING_METHODS = ("startswith", "endswith", "issubset", "issuperset", "isdisjoint", "equals")


class Owner(Protocol):
    """The process that has the real objects."""

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any: ...

    def read_attribute(self, target: "RemoteObject", name: str) -> Any: ...


class RemoteObject:
    """An object of the other process, which is asked for every operation. The solution gets the tests' objects so."""

    _remote_owner: Owner
    _remote_class: type | None  # This process's class of the same name, as when the prompt defines it for both.

    def __init__(self, owner: Owner, same_named_class: type | None) -> None:
        vars(self).update(_remote_owner=owner, _remote_class=same_named_class)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._remote_class or type(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in _READABLE_DUNDERS:
            raise AttributeError(name)
        return self._remote_owner.read_attribute(self, name)

    def __eq__(self, other: object) -> Any:
        return self is other or self._remote_operate("eq", self, other)

    def __deepcopy__(self, _: object) -> Any:
        return self._remote_owner.ask("deepcopy", self)

    def __copy__(self) -> Any:
        return self._remote_owner.ask("copy", self)

    def _remote_operate(self, name: str, left: Any, right: Any) -> Any:
        """Applies a binary operator, of which this object is one operand."""
        return self._remote_owner.ask(name, left, right) if is_remote(left) and is_remote(right) else NotImplemented


def _forwarding(name: str) -> Callable[..., Any]:
    def forward(self: RemoteObject, /, *arguments: Any, **keywords: Any) -> Any:
        return self._remote_owner.ask(name, self, *arguments, **keywords)

    return forward


def _operating(name: str, *, reflected: bool) -> Callable[..., Any]:
    def operate(self: RemoteObject, other: Any) -> Any:
        return self._remote_operate(name, other, self) if reflected else self._remote_operate(name, self, other)

    return operate


for _name in _FORWARDED:
    setattr(RemoteObject, f"__{_name}__", _forwarding(_name))
for _name in (*ARITHMETIC, *COMPARISONS):
    setattr(RemoteObject, f"__{_name}__", _operating(_name, reflected=False))
for _name in ARITHMETIC:
    setattr(RemoteObject, f"__r{_name}__", _operating(_name, reflected=True))


class SolutionObject(RemoteObject):
    """An object of the solution, as the tests get it. It never learns what they compare it with.

    An object that was told could answer `==`, `<`, `-` or `in` with whatever passes. So where the other operand is the
    tests' own, the object is asked for its plain value, and the operator is applied here. Only an instance of what the
    tests call as a class is asked for `in` and for arithmetic, which are then the very things that are tested.
    """

    _remote_is_class = False  # The tests have taken it by a name in CapWords.
    _remote_is_instance = False  # It comes from calling such a class, or from arithmetic on such an instance.

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        result = self._remote_owner.ask("call", self, *arguments, **keywords)
        return _mark(result, "_remote_is_instance") if self._remote_is_class else result

    def __getattr__(self, name: str) -> Any:
        if name not in _COMPARING_METHODS or self._remote_is_instance:
            return super().__getattr__(name)
        value = self._remote_plain_value()
        if is_remote(value):
            raise AttributeError(name)
        return getattr(value, name)

    def __contains__(self, item: object) -> bool:
        if self._remote_is_instance:
            return bool(self._remote_owner.ask("contains", self, item))
        value = self._remote_plain_value()
        return any(member is item or member == item for member in value) if is_remote(value) else item in value

    def __instancecheck__(self, instance: object) -> bool:
        if is_remote(instance):
            return bool(self._remote_owner.ask("isinstance", instance, self))
        return bool(type(instance).__name__ == self.__name__)  # A named tuple has come as data.

    def __await__(self) -> Generator[None, None, Any]:
        yield from ()
        return self._remote_owner.ask("await", self)

    def _remote_operate(self, name: str, left: Any, right: Any) -> Any:
        ask = self._remote_owner.ask
        if name == "eq" and is_remote(left) and is_remote(right):
            return bool(ask("eq", left, right)) and ask("state", left) == ask("state", right)
        is_safe_to_ask = self._remote_is_instance and name in ARITHMETIC and name != "sub"
        if is_safe_to_ask or (is_remote(left) and is_remote(right)):
            result = ask(name, left, right)
            return _mark(result, "_remote_is_instance") if self._remote_is_instance else result
        value = self._remote_plain_value()
        if is_remote(value):
            return NotImplemented
        operands = (value, right) if left is self else (left, value)
        return getattr(operator, f"__{name}__")(*operands)

    def _remote_plain_value(self) -> Any:
        """Returns the object as plain data, or else itself. It cannot be a new number for each of a test's bounds."""
        if "_remote_value" in vars(self):
            return self._remote_value
        value = self._remote_owner.ask("plain", self)
        if not is_container(value):
            vars(self)["_remote_value"] = value
        return value


def is_remote(value: object) -> bool:
    return issubclass(type(value), RemoteObject)


def as_class(value: Any) -> Any:
    """Notes that the tests mean this object as a class, and returns it."""
    return _mark(value, "_remote_is_class")


def _mark(value: Any, flag: str) -> Any:
    if is_remote(value):
        vars(value)[flag] = True
    return value
