"""Lets each of the two processes use the other's functions and objects."""

import builtins
import copy
import io
import operator
import sys
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import nullcontext, redirect_stdout
from itertools import count
from types import BuiltinFunctionType
from typing import Any, NamedTuple, NoReturn

from nrl_pod.grader import exceptions, values
from nrl_pod.grader.connection import Connection, Message
from nrl_pod.grader.remote_objects import ARITHMETIC, COMPARISONS, RemoteObject
from nrl_pod.grader.values import Codec

Operations = Mapping[str, Callable[..., Any]]

# What both processes do for each other. None of these leads from an object to a frame or to a module's globals.
SHARED_OPERATIONS: Operations = {
    "call": lambda function, /, *arguments, **keywords: function(*arguments, **keywords),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    **{name: getattr(builtins, name) for name in ("iter", "next", "reversed", "len", "hash", "format", "abs")},
    **{name: getattr(builtins, name) for name in ("bool", "str", "repr", "int", "float")},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "contains", "index")},
    **{name: getattr(operator, f"__{name}__") for name in (*ARITHMETIC, *COMPARISONS, "eq", "neg", "invert")},
}
_DATA_TYPES = {
    cls.__name__: cls for cls in (bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict, type(None))
}
_MAX_WATCHED_ATTRIBUTES = 8  # Each is compared with its earlier contents before every message.


class _WatchedAttribute(NamedTuple):
    """The copy of a remote object's container. A change to it, as by `node.children.append(child)`, is sent back."""

    target: RemoteObject
    name: str
    value: Any
    codec: Codec


class Peer:
    """This process's side of the calls between the two. An object that is no plain data crosses as a number."""

    def __init__(
        self,
        pipes: tuple[int, int],
        namespace: dict[str, Any],
        operations: Operations,
        remote_class: type[RemoteObject],
        abort: Callable[[str], NoReturn],
        *,
        trusts_other_side: bool,
    ) -> None:
        """`namespace` is that of this side's module, and `operations` are all that the other side may ask for."""
        self._namespace = namespace
        self._operations = operations
        self._remote_class = remote_class
        self._abort = abort
        self._trusts_other_side = trusts_other_side
        self._numbers = count()
        self._own_objects: dict[int, Any] = {}  # By their numbers. They are kept, so that no `id` is used again.
        self._own_number_by_id: dict[int, int] = {}
        self._stand_ins: dict[int, Any] = {}  # For the other side's objects, by its numbers.
        self._other_number_by_id: dict[int, int] = {}
        self._watched: deque[_WatchedAttribute] = deque(maxlen=_MAX_WATCHED_ATTRIBUTES)
        self.num_requests = 0
        self.connection = Connection(*pipes, self._serve, abort)

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Has the other side do an operation, and returns its result or raises its error."""
        return self._ask(Codec(self), operation, arguments, keywords)

    def read_attribute(self, target: RemoteObject, name: str) -> Any:
        codec = Codec(self)
        value = self._ask(codec, "getattr", (target, name), {})
        if values.is_container(value):
            codec.remember_contents()
            self._watched.append(_WatchedAttribute(target, name, value, codec))
        return value

    def encode_reference(self, value: Any, codec: Codec) -> list[Any]:
        if id(value) in self._other_number_by_id:
            return ["yours", self._other_number_by_id[id(value)]]
        cls = type(value)
        if cls in (type, BuiltinFunctionType):
            name = value.__name__
            is_builtin = not self._trusts_other_side and getattr(builtins, name, None) is value
            if is_builtin or _DATA_TYPES.get(name) is value:  # The solution runs its own `getattr` or `eval`.
                return ["builtin", name]
        if issubclass(cls, Exception):
            return ["exception", *map(codec.encode, exceptions.parts_of(value))]
        if id(value) not in self._own_number_by_id:
            number = next(self._numbers)
            self._own_objects[number] = value
            self._own_number_by_id[id(value)] = number
        number = self._own_number_by_id[id(value)]
        if exceptions.is_exception_class(value):
            return ["exception class", number, *map(codec.encode, exceptions.parts_of_class(value))]
        return ["mine", number, cls.__name__]

    def decode_reference(self, kind: str, parts: list[Any]) -> Any:
        if kind == "yours":
            return self._own_objects[parts[0]]
        if kind == "builtin":
            return (vars(builtins) | _DATA_TYPES if self._trusts_other_side else _DATA_TYPES)[parts[0]]
        if kind == "exception":
            return exceptions.build(*parts)
        number, *description = parts
        if kind == "exception class" and (known := exceptions.known_class(self._namespace, *description[:2])):
            return known
        if number not in self._stand_ins:
            if kind == "exception class":
                stand_in: Any = exceptions.build_class(*description)
            else:
                stand_in = self._remote_class(self, self._own_class(description[0]))
            self._stand_ins[number] = stand_in
            self._other_number_by_id[id(stand_in)] = number
        return self._stand_ins[number]

    def _own_class(self, name: str) -> type | None:
        cls = self._namespace.get(name)
        return cls if issubclass(type(cls), type) and cls.__module__ == self._namespace["__name__"] else None

    def _ask(self, codec: Codec, operation: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        self._send_changed_attributes()
        self.num_requests += 1
        request = {
            "operation": operation,
            "arguments": codec.encode((arguments, tuple(keywords.items()))),
            "capture": sys.stdout is not sys.__stdout__,  # Then the caller wants to see what is printed.
        }
        reply = self.connection.ask(request)
        try:
            codec.apply_changes(reply["changes"])
            result, error = codec.decode(reply["outcome"])
            sys.stdout.write(reply["printed"])
        except Exception as problem:  # noqa: BLE001 - the other side can send anything
            self._abort(f"the solution's reply cannot be read: {exceptions.describe(problem)}")
        if error is None:
            return result
        if isinstance(error, StopIteration) and operation != "next":  # It would end `all(map(f, cases))` early.
            raise RuntimeError("the call raised StopIteration")
        raise error

    def _serve(self, request: Message) -> Message:
        try:
            codec = Codec(self)
            arguments, keywords = codec.decode(request["arguments"])
            codec.remember_contents()
            printed = io.StringIO()
            with redirect_stdout(printed) if request["capture"] else nullcontext():
                outcome = self._outcome(request["operation"], arguments, dict(keywords))
            self._send_changed_attributes()
            return {"changes": codec.encode_changes(), "outcome": codec.encode(outcome), "printed": printed.getvalue()}
        except BaseException as problem:  # noqa: BLE001 - it must not reach a handler of the tests
            self._abort(exceptions.describe(problem))

    def _outcome(self, operation: str, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, Exception | None]:
        try:
            if operation == "refill":
                target, name, contents = arguments
                return values.copy_contents(contents, self._operations["getattr"](target, name)), None  # type: ignore[func-returns-value]
            if operation not in self._operations:
                raise TypeError(f"an object of the tests does not offer {operation}")
            return self._operations[operation](*arguments, **keywords), None
        except Exception as error:
            if isinstance(error, AssertionError) and not self._trusts_other_side:
                raise  # A callback's assertion has failed, which the solution must not get to catch.
            return None, error

    def _send_changed_attributes(self) -> None:
        for watched in list(self._watched):
            if watched.codec.changed_containers():
                watched.codec.remember_contents()
                self.ask("refill", watched.target, watched.name, watched.value)
