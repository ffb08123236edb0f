"""Reads the page numbers of a block of keys one step before its copies need them."""

from typing import Any, NamedTuple

import numpy as np

from ...language.arithmetic import int32, unroll
from ...language.declarations import struct
from ...language.memory import registers
from ...language.types import Registers
from ...spec.specialisation import Specialisation
from .shared_tiles import MOST_LANE_ROWS, SharedTile, first_lane_row, rows_per_warp
from .tables import PageTable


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
                self.pages[0, row // 32] = self.pages[1, row // 32]
                self.pages[1, row // 32] = self.table.unchecked(self.batch, key + self.row(row))

    def row(self, offset: int) -> int:
        """Return the lane's row among the warp's 32 from `offset` on."""
        return int32(first_lane_row(self.config.block_k, self.warps) + offset)

    def find(self, key: int, offset: int) -> tuple[int, int]:
        """Return the page and the slot of `row(offset)` in the current block, which is at `key`."""
        return self.table.readable(int(self.pages[0, offset // 32]), key + self.row(offset))

    def start_load(self, tile: SharedTile, matrix: Any, key: int) -> None:
        """Start filling a tile with the current block of K or of V."""
        if self.config.paged:
            offsets = registers((MOST_LANE_ROWS,), np.int64(0))
            for row in unroll(range(0, rows_per_warp(tile.rows, self.warps), 32)):
                offsets[row // 32] = matrix.offset_in(*self.find(key, row))
            tile.start_copies(matrix, key, self.warps, offsets)
        elif self.config.gathers_keys:
            tile.start_gather(matrix, key, self.warps)
        else:
            tile.start_load(matrix, key)
