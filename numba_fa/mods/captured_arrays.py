"""The arrays and floats that a user's mod captures, as kernel arguments and in the simulator."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from ..language.memory import Pointer
from ..language.types import BytePointer, Int32, Int64, Real

MOST_AXES = 4
DTYPES: dict[str, np.dtype[Any]] = {
    dtype.name: dtype for dtype in map(np.dtype, [*"?bBhHiIqQefd", bfloat16])
}


class CapturedFloat(NamedTuple):
    value: Real


class CapturedArray(NamedTuple):
    """A captured array as a kernel argument. `UserFunction` holds its dtype and ndim."""

    data: BytePointer
    size_0: Int32
    size_1: Int32
    size_2: Int32
    size_3: Int32
    stride_0: Int64  # in bytes
    stride_1: Int64
    stride_2: Int64
    stride_3: Int64


def captured_array(data: Any, shape: Sequence[int], strides: Sequence[int]) -> CapturedArray:
    """Build a `CapturedArray` on the host, where `data` is the number of a buffer.

    `data` must be readable even if the array is empty: a GPU reads it before the index fails.
    """
    if len(shape) > MOST_AXES or max(shape, default=0) >= 2**31:
        raise ValueError(
            f"a captured array has shape {tuple(shape)}; "
            f"it may have up to {MOST_AXES} axes, each shorter than 2^31"
        )
    unused = [0] * (MOST_AXES - len(shape))
    return CapturedArray(data, *shape, *unused, *(x if all(shape) else 0 for x in strides), *unused)


class ArrayView:
    """A captured array as the mod sees it in the simulator. Integers come out as Python ints."""

    __slots__ = ("_data", "_is_unchecked", "_real", "_strides", "shape")

    def __init__(
        self,
        data: Pointer,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        real: type,
        is_unchecked: bool,
    ) -> None:
        self._is_unchecked = is_unchecked
        self._data, self.shape, self._strides, self._real = data, shape, strides, real

    @classmethod
    def of(
        cls, array: CapturedArray, dtype: str, ndim: int, real: type, is_unchecked: bool
    ) -> "ArrayView":
        data = Pointer(array.data.memory, array.data.address, DTYPES[dtype])
        shape, strides = array[1:5][:ndim], array[5:][:ndim]
        has_rows = all(shape) and shape[-1:] > (1,)
        if is_unchecked and has_rows and strides[-1] != DTYPES[dtype].itemsize:  # a GPU would err
            raise RuntimeError(f"an array with strides {strides} was taken to be contiguous")
        return cls(data, shape, strides, real, is_unchecked)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array without axes has no len()")
        return self.shape[0]

    def _locate(self, index: Any) -> tuple[Pointer, int]:
        """Return where an index leads, and how many axes it uses."""
        indices = index if isinstance(index, tuple) else (index,)
        used, address = len(indices), self._data.address
        if used > self.ndim:
            raise IndexError(f"{used} indices are too many for an array of shape {self.shape}")
        for each, size, stride in zip(indices, self.shape, self._strides, strict=False):
            if isinstance(each, bool) or not isinstance(each, int | np.integer):
                raise TypeError(f"an index must be an integer, not {each!r}")
            if self._is_unchecked and not 0 <= each < size:  # a GPU would read past the array
                raise RuntimeError(f"index {index} was wrongly proved to be within {self.shape}")
            if not -size <= each < size:
                raise IndexError(f"index {index} is out of range for shape {self.shape}")
            address += operator.index(each) % size * stride
        return Pointer(self._data.memory, address, self._data.dtype), used

    def add_at(self, index: tuple[int, ...], value: Any) -> None:
        self._locate(index)[0][0] += value

    def __getitem__(self, index: Any) -> Any:
        data, used = self._locate(index)
        if used < self.ndim:
            rest = self.shape[used:], self._strides[used:], self._real, self._is_unchecked
            return ArrayView(data, *rest)
        value = data[0]
        if data.dtype.kind in "iu":
            return int(value.astype(np.int64))  # a GPU has no integer wider than int64
        return bool(value) if data.dtype.kind == "b" else self._real(value)

    def _needs_index(self, *_: Any) -> Any:
        raise TypeError("a captured array must be indexed down to one element; a[()] if it is 0-d")

    # Python and NumPy would otherwise accept these operations, which do not compile for a GPU.
    __bool__ = __eq__ = __ne__ = __iter__ = __array__ = _needs_index
    # Python refuses these itself, but without saying what to do.
    __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __abs__ = __invert__ = _needs_index
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = _needs_index
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _needs_index
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _needs_index
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _needs_index

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("a captured array is read-only")

    def __repr__(self) -> str:
        return f"<captured {self._data.dtype} array of shape {self.shape}>"
