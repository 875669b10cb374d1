"""Holds a number for each token in a few bytes. In a list, each takes over 30, and is pickled on its own."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from pickle import PickleBuffer
from struct import calcsize
from typing import Any, SupportsIndex, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

Number = TypeVar("Number", int, float, bool)
_OUT_OF_BAND_PROTOCOL = 5


class CompactArray(Sequence[Number]):
    """An immutable sequence of Python's numbers, kept as bytes. It equals a list of the same numbers.

    `numpy.asarray` gives a view of it. It is not itself a NumPy array, since Ray would keep that pinned in its object
    store, and a dataclass with one cannot be compared.
    """

    __slots__ = ("_length", "data", "typecode")

    def __init__(self, typecode: str, data: bytes | memoryview) -> None:
        self.typecode: Any = typecode  # As `struct` and NumPy know it.
        self.data = bytes(data)  # This copies a view of Ray's object store, which can then free the object.
        self._length = len(self.data) // calcsize(typecode)

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Number: ...

    @overload
    def __getitem__(self, index: slice) -> "CompactArray[Number]": ...

    def __getitem__(self, index: int | slice) -> "Number | CompactArray[Number]":
        if isinstance(index, slice) and index.indices(self._length) == (0, self._length, 1):
            return self
        selected: Any = self._view()[index]
        return CompactArray(self.typecode, selected) if isinstance(index, slice) else selected

    def __iter__(self) -> Iterator[Number]:
        return iter(self._view())

    def __reversed__(self) -> Iterator[Number]:
        return iter(self._view()[::-1])

    def __eq__(self, other: object) -> bool:
        if isinstance(other, CompactArray) and other.typecode == self.typecode:
            return self.data == other.data
        if isinstance(other, CompactArray | list):
            return self.tolist() == list(other)
        return NotImplemented

    def __repr__(self) -> str:
        return f"CompactArray({self.tolist()})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(np.frombuffer(self.data, self.typecode), dtype, copy=copy)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Lets Ray copy the bytes straight into its object store, and not first into a pickle."""
        data = PickleBuffer(self.data) if int(protocol) >= _OUT_OF_BAND_PROTOCOL else self.data
        return CompactArray, (self.typecode, data)

    def tolist(self) -> list[Number]:
        return list(self._view())

    def _view(self) -> "memoryview[Any]":
        return memoryview(self.data).cast(self.typecode)


def ints(numbers: Iterable[int] | NDArray[Any]) -> CompactArray[int]:
    """Returns the numbers in 32 bits each."""
    if isinstance(numbers, CompactArray):
        return numbers
    packed = numbers.astype(np.int32) if isinstance(numbers, np.ndarray) else array("i", numbers)
    return CompactArray("i", packed.tobytes())


def floats(numbers: Iterable[float] | NDArray[Any]) -> CompactArray[float]:
    """Returns the numbers in float32, as a model gives them, or in float64 if that would round any of them."""
    if isinstance(numbers, CompactArray):
        return numbers
    wide = np.asarray(numbers if isinstance(numbers, np.ndarray) else array("d", numbers), np.float64)
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float32)
    is_exact = ((narrow == wide) | np.isnan(wide)).all()
    return CompactArray("f", narrow.tobytes()) if is_exact else CompactArray("d", wide.tobytes())


def bools(flags: Sequence[bool]) -> CompactArray[bool]:
    """Returns the flags in a byte each."""
    if isinstance(flags, CompactArray):
        return flags
    return CompactArray("?", np.asarray(flags, bool).tobytes())


def join_ints(parts: Iterable[Sequence[int]]) -> CompactArray[int]:
    return CompactArray("i", b"".join([ints(part).data for part in parts]))


def join_floats(parts: Sequence[Sequence[float]]) -> CompactArray[float]:
    return floats(parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=np.float64))


def compact_field(frozen: object, name: str, convert: Any) -> None:
    """Replaces a field of a frozen dataclass, unless it is None, with what one of the functions above makes of it."""
    numbers = getattr(frozen, name)
    if numbers is not None and type(numbers) is not CompactArray:
        object.__setattr__(frozen, name, convert(numbers))
