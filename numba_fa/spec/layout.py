"""Where an array's elements lie in memory."""

import math
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

HOST = -1
"""This is the `device` of host memory."""

Description = tuple[Sequence[int], Sequence[int] | None, bool, Any, int, int]
"""A `Layout` in its library's own terms, which is hashable and costs almost nothing to make.

It holds the shape, the strides (None if contiguous), whether those count bytes, the dtype, the
device, and the address modulo 16.
"""
Descriptions = tuple[Description, ...]


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, and 0 where there is no second element to step to
    dtype: str
    item_bytes: int
    device: int
    misalignment: int  # of the first element, from a multiple of 16 bytes

    @classmethod
    def contiguous(cls, shape: Sequence[int], dtype: str, device: int) -> "Layout":
        """Return the layout of a new array."""
        width = item_bytes(dtype)
        strides, step = [], 0 if 0 in shape else width
        for size in reversed(shape):
            strides.append(step if size > 1 else 0)
            step *= size
        return cls(tuple(shape), tuple(strides[::-1]), dtype, width, device, 0)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> range:
        """The bytes from the lowest to the highest, counted from the first element's address."""
        if self.size == 0:
            return range(0)
        low, high = 0, self.item_bytes
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return range(low, high)

    def with_axes(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> "Layout":
        return Layout(shape, strides, *self[2:])

    def starts_like(self, wider: "Layout") -> bool:
        """Return whether, at the same address, this is the first columns of `wider`."""
        return (self.shape[:-1], *self[1:]) == (wider.shape[:-1], *wider[1:]) and (
            self.shape[-1:] <= wider.shape[-1:]
        )

    def without_repeats(self) -> "Layout":
        """Return this layout with one element along each axis that is broadcast."""
        axes = zip(self.shape, self.strides, strict=True)
        shape = tuple(size if stride or not self.size else 1 for size, stride in axes)
        return self._replace(shape=shape)

    def has_distinct_elements(self) -> bool:
        """Return whether each axis steps clear of all that have a shorter stride."""
        covered = self.item_bytes
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < covered:
                return self.size == 0
            covered += (size - 1) * stride
        return True

    def view(self, address: int) -> NDArray[Any]:
        """Return the raw bits at `address`, which may be read only if that is host memory."""
        typestr = f"<u{self.item_bytes}"
        if self.size == 0:  # its address may be null, which NumPy refuses
            return np.empty(self.shape, typestr)
        interface = {"shape": self.shape, "strides": self.strides, "typestr": typestr, "version": 3}
        return np.asarray(
            SimpleNamespace(__array_interface__=interface | {"data": (address, False)})
        )


@lru_cache(maxsize=64)  # K and V usually have the same description
def layout_of(description: Description) -> Layout:
    shape, strides, in_bytes, dtype, device, misalignment = description
    dtype = dtype_name(dtype)
    width = item_bytes(dtype)
    if strides is None:
        strides, in_bytes = Layout.contiguous(shape, dtype, device).strides, True
    unit = 0 if 0 in shape else 1 if in_bytes else width
    # Libraries put anything in the stride of an axis that has nothing to step over.
    strides = [x * unit if size > 1 else 0 for size, x in zip(shape, strides, strict=False)]
    return Layout(tuple(shape), tuple(strides), dtype, width, device, misalignment)


@lru_cache(maxsize=64)
def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


@lru_cache(maxsize=64)
def item_bytes(dtype: str) -> int:
    return numpy_dtype(dtype).itemsize


def overlap(a: Layout, a_address: int, b: Layout, b_address: int) -> bool:
    """Return whether two arrays share a byte. Interleaved slices of one buffer do not."""
    try:
        return bool(np.shares_memory(a.view(a_address), b.view(b_address), max_work=100_000))  # type: ignore[call-overload,arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True
