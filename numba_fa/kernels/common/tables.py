"""Reads a call's small or broadcast arrays in place. Their strides count bytes."""

from typing import NamedTuple

import numpy as np

from ...language.arithmetic import int32
from ...language.declarations import device, struct
from ...language.memory import Pointer, ptr, reinterpret
from ...language.types import BytePointer, Int32, Int64, Real
from ...spec.element import Element
from .divisor import Divisor


@struct
class Table(NamedTuple):
    """A table has a value for each score. The stride of a broadcast axis is 0."""

    data: BytePointer
    batch_stride: Int64
    head_stride: Int64
    token_stride: Int64
    key_stride: Int64

    def at(self, batch: int, head: int, token: int, key: int) -> Pointer:
        row = batch * self.batch_stride + head * self.head_stride + token * self.token_stride
        return ptr(ptr(self.data, row), key * self.key_stride)

    def number(self, element: Element, batch: int, head: int, token: int, key: int) -> Real:
        return element.widen(reinterpret(self.at(batch, head, token, key), element.storage)[0])


@struct
class Integers(NamedTuple):
    """A vector or a matrix of int32 or int64, whose values the host has not checked."""

    data: BytePointer
    row_stride: Int64
    column_stride: Int64
    is_wide: Int32

    def at(self, row: int, column: int) -> Pointer:
        return ptr(self.data, row * self.row_stride + column * self.column_stride)

    def read(self, row: int, column: int) -> int:
        """Return an entry. One that does not fit in int32 becomes -2^31, which is never valid."""
        halves = reinterpret(self.at(row, column), np.int32)
        low, high = int(halves[0]), int(halves[self.is_wide])  # no branch parts the two loads
        return int32(-(2**31) if (high != low >> 31) & (self.is_wide != 0) else low)


@struct
class PageTable(NamedTuple):
    numbers: Integers  # the axes are [batch, place in the sequence]
    places: Int32
    pages: Int32
    page_size: Divisor

    def find(self, batch: int, key: int) -> tuple[int, int]:
        """Return the number of a key's page, which may be garbage, and the key's slot in it."""
        return self.numbers.read(batch, self._place(key)), self.page_size.divide(key)[1]

    def unchecked(self, batch: int, key: int) -> int:
        """Return the low 32 bits of a key's page number. The thread need not wait for them yet."""
        return int32(int(reinterpret(self.numbers.at(batch, self._place(key)), np.int32)[0]))

    def readable(self, page: int, key: int) -> tuple[int, int]:
        """Return the nearest page that exists, and the key's slot in it."""
        return clamp(page, 0, self.pages - 1), self.page_size.divide(key)[1]

    def exists(self, page: int) -> bool:
        return (page >= 0) & (page < self.pages)

    def places_of(self, first_key: int, end_key: int) -> tuple[int, int]:
        """Return the first place in the table that these keys take, and how many they take."""
        first, _ = self.page_size.divide(max(first_key, 0))
        last, _ = self.page_size.divide(max(end_key - 1, 0))
        return int32(first), int32(last + 1 - first if first_key < end_key else 0)

    def _place(self, key: int) -> int:
        return min(self.page_size.divide(key)[0], int32(self.places - 1))


@device
def clamp(value: int, lowest: int, highest: int) -> int:
    return min(max(int32(value), int32(lowest)), int32(highest))
