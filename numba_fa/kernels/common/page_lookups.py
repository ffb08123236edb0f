"""Reads the page numbers of a block of keys one step before its copies need them."""

from typing import Any, NamedTuple

from ...language.arithmetic import int32, unroll
from ...language.declarations import struct
from ...language.memory import Pointer
from ...language.types import Registers
from ...spec.element import Element
from ...spec.specialisation import Specialisation
from .shared_tiles import first_lane_row, rows_per_warp
from .tables import PageTable

LANE_KEYS = 8
"""A lane looks up at most so many keys of a block. `PageLookups.pages` is (2, LANE_KEYS)."""


@struct
class PageLookups(NamedTuple):
    """Each lane looks up the rows that it finds in `SharedTile.start_gather`, for both K and V.

    A read of the table takes as long as a step of the main loop, so nothing may wait for one.
    """

    config: Specialisation
    table: PageTable
    batch: int
    warps: int
    pages: Registers  # these are the lane's pages in the current block, and in the next one

    def look_ahead(self, key: int) -> None:
        """Make the next block the current one, and start to look up the block at `key`."""
        if self.config.paged:
            for row in unroll(range(0, rows_per_warp(self.config.block_k, self.warps), 32)):
                own_key, nth = int32(key + self.first_row() + row), row // 32
                self.pages[0, nth] = self.pages[1, nth]
                self.pages[1, nth] = self.table.unchecked(self.batch, own_key)

    def first_row(self) -> int:
        """Return the first of the lane's rows in a block."""
        return int32(first_lane_row(self.config.block_k, self.warps))

    def find(self, key: int, nth: int) -> tuple[int, int]:
        """Return the page and the slot of the lane's `nth` key in the current block."""
        return self.table.readable(int(self.pages[0, nth]), key)

    def applied_to(self, matrix: Any) -> Any:
        """Return K or V as a matrix whose rows can be gathered only from the current block."""
        if self.config.paged:
            element, data, first_row, rows, stride, page_stride, _, _ = matrix
            return _LookedUpMatrix(element, data, first_row, rows, stride, page_stride, self)
        return matrix


@struct
class _LookedUpMatrix(NamedTuple):
    element: Element
    data: Pointer
    first_row: int
    rows: int
    stride: int
    page_stride: int
    lookups: PageLookups

    def offset(self, row: int, nth: int) -> int:
        page, slot = self.lookups.find(row, nth)
        return page * self.page_stride + slot * self.stride
