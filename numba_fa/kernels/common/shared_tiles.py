"""Lays out tiles in shared memory for the tensor cores.

A *chunk* is the 16 bytes that one thread copies, or that one lane hands to `ldmatrix`. A tile is
cut into *panels* of 8 or 4 chunks across, and stored panel after panel. If the values are
split into terms, each term has such a tile, and those follow one another.
"""

from typing import NamedTuple

import numpy as np

from ...language.arithmetic import divide, int32, unroll
from ...language.declarations import device, struct
from ...language.memory import Pointer, ptr, registers, reinterpret
from ...language.threads import from_lane, sync_block, sync_warp, thread_index
from ...language.types import Real
from ...ptx.ampere import cp_async, cp_async_wait, load_global_chunk, store_shared_chunk
from ...ptx.chunks import Chunk
from ...spec.element import Element
from ...spec.specialisation import Specialisation
from .conversion import convert, load_raw, split_pair
from .matrices import Matrix, has_row


@struct
class SharedTile(NamedTuple):
    config: Specialisation
    element: Element
    data: Pointer
    rows: int
    chunks: int  # a row of the matrix has this many chunks, but the tile may be wider
    panels: int
    panel_chunks: int

    def end(self) -> Pointer:
        return self.term(self.config.terms).data

    def term(self, number: int) -> "SharedTile":
        return self.from_column(
            number * self.panels * self.panel_chunks * self.element.chunk_values
        )

    def from_column(self, column: int) -> "SharedTile":
        """Return the tile that starts at this column, which must be the first of a panel."""
        config, element, data, rows, chunks, panels, across = self
        return SharedTile(config, element, ptr(data, column * rows), rows, chunks, panels, across)

    def at(self, row: int, chunk: int, lane_row: int, lane_chunk: int) -> Pointer:
        """Return the address of chunk `chunk + lane_chunk` of row `row + lane_row`.

        The swizzle, an XOR with the row, spreads the same chunk of 8 rows over all 32 banks.
        It repeats every 8 rows and every panel. Keeping the lane's part apart lets the compiler
        reach the whole tile from a few address registers, with constant offsets. For that,
        `lane_chunk` must not lead out of the panel.
        """
        across, values = self.panel_chunks, self.element.chunk_values
        row, lane_row = row // 8 * 8, row % 8 + lane_row
        place = chunk % across + lane_chunk
        if self.config.swizzled:
            place ^= lane_row * across // 8 % across
        varying = ptr(self.data, values * (lane_row * across + place))
        offset = values * across * (chunk // across * self.rows + row)
        return reinterpret(ptr(varying, offset), Chunk)

    def start_load(self, matrix: Matrix, first_row: int) -> None:
        """Start filling the tile, with zeros past the matrix's edges. The whole block calls this.

        Each round of copies covers some rows of one panel, a chunk per thread.
        """
        if self.config.gathers_keys or (self.element.is_operand and not matrix.element.is_operand):
            self.start_gather(matrix, first_row, self.config.all_warps)
            return
        across, values = self.panel_chunks, self.element.chunk_values
        lane_row, lane_chunk = thread_index() // across, thread_index() % across
        rows_left = int32(matrix.rows - first_row - lane_row)
        corner, corner_row = matrix.data, 0
        round_rows = self.config.threads // across
        for row in unroll(range(0, self.rows, round_rows)):
            if matrix.jumps(row):
                corner = matrix.at(int32(row + first_row + lane_row), values * lane_chunk)
                corner_row = row
            if row + round_rows <= self.rows or row + lane_row < self.rows:
                source = ptr(corner, (row - corner_row) * matrix.stride)
                for chunk in unroll(range(0, self.panels * across, across)):
                    exists = (row < rows_left) & self.has_chunk(chunk, lane_chunk)
                    target = self.at(row, chunk, lane_row, lane_chunk)
                    self._copy(target, reinterpret(ptr(source, values * chunk), Chunk), exists)

    def start_gather(self, matrix: Matrix, first_row: int, warps: int) -> None:
        """Do what `start_load` does, with so many warps, for rows that are costly to find.

        Each lane finds one row, so that all are looked up at once, and passes it on by a shuffle.
        """
        if self.element.is_operand and not matrix.element.is_operand:
            self._gather_converted(matrix, first_row, warps)
            return
        across, values = self.panel_chunks, self.element.chunk_values
        lane, warp_rows = thread_index() % 32, rows_per_warp(self.rows, warps)
        found_row = first_lane_row(self.rows, warps)
        lane_row, lane_chunk = (
            thread_index() // 32 % warps * warp_rows + lane // across,
            lane % across,
        )
        data, offset = ptr(matrix.data, values * lane_chunk), 0
        for row in unroll(range(0, warp_rows, 32 // across)):
            if row % 32 == 0:
                offset = matrix.offset(int32(first_row + found_row + row), row // 32)
            source = ptr(data, from_lane(offset, int32(row % 32 + lane // across)))
            is_read = has_row(self.config, matrix, int32(first_row + lane_row + row))
            if warps * warp_rows == self.rows or row + lane_row < self.rows:
                for chunk in unroll(range(0, self.panels * across, across)):
                    exists = is_read & self.has_chunk(chunk, lane_chunk)
                    target = self.at(row, chunk, lane_row, lane_chunk)
                    self._copy(target, reinterpret(ptr(source, values * chunk), Chunk), exists)

    def _gather_converted(self, matrix: Matrix, first_row: int, warps: int) -> None:
        """Gather through registers. A batch of loads is in flight before the first is converted."""
        config, across, values = self.config, self.panel_chunks, self.element.chunk_values
        lane, warp_rows = thread_index() % 32, rows_per_warp(self.rows, warps)
        lane_row = thread_index() // 32 % warps * warp_rows + lane // across
        found_row, count = first_lane_row(self.rows, warps), warp_rows * across // 32 * self.panels
        raw = registers((config.loads_at_once, 2, 4), np.uint32(0))
        source, offset = matrix.data, 0
        for first in unroll(range(0, count, config.loads_at_once)):
            for i in unroll(range(config.loads_at_once)):
                row, chunk = self._place_in_gather(first + i)
                if row % 32 == 0 and chunk == 0 and row < warp_rows:
                    offset = matrix.offset(int32(first_row + found_row + row), row // 32)
                if chunk == 0 and row < warp_rows:
                    source = ptr(matrix.data, from_lane(offset, int32(row % 32 + lane // across)))
                exists = has_row(config, matrix, int32(first_row + lane_row + row))
                exists &= (row + lane_row < self.rows) & self.has_chunk(chunk, lane % across)
                if row < warp_rows:
                    load_raw(config, raw, i, ptr(source, values * (chunk + lane % across)), exists)
            sync_warp()  # or ptxas moves each load down to its use, and they wait in turn
            for i in unroll(range(config.loads_at_once)):
                row, chunk = self._place_in_gather(first + i)
                if row < warp_rows and (
                    warps * warp_rows == self.rows or row + lane_row < self.rows
                ):
                    words = registers((config.terms, 4), np.uint32(0))
                    convert(config, words, raw, i)
                    for term in unroll(range(config.terms)):
                        target = self.term(term).at(row, chunk, lane_row, lane % across)
                        store_shared_chunk(target, ptr(words, term))

    def _place_in_gather(self, number: int) -> tuple[int, int]:
        """Return the first row and chunk of one of a warp's rounds of loads."""
        return (
            number // self.panels * 32 // self.panel_chunks,
            number % self.panels * self.panel_chunks,
        )

    def read(self, row: int, column: int) -> Real:
        value = self.element.widen(self._value(row, column)[0])
        for term in unroll(range(1, self.config.terms)):
            value += self.element.widen(self.term(term)._value(row, column)[0])
        return value

    def write(self, row: int, column: int, value: Real) -> None:
        if self.config.splits_operands:
            terms = split_pair(value, value)
            for term in unroll(range(self.config.terms)):
                self.term(term)._value(row, column)[0] = terms[term] & 0xFFFF
        else:
            self._value(row, column)[0] = self.element.narrow(value)

    def _value(self, row: int, column: int) -> Pointer:
        chunk, place = divide(column, self.element.chunk_values)
        return ptr(reinterpret(self.at(0, chunk, row, 0), self.element.storage), place)

    def clear_row(self, row: int) -> None:
        """Fill a row with zeros, using one thread."""
        zeros = registers((4,), np.uint32(0))
        for chunk in range(self.config.terms * self.panels * self.panel_chunks):
            store_shared_chunk(self.at(0, chunk, row, 0), ptr(zeros))

    def wait(self) -> None:
        """Wait until all copies that the block has started, into any tile, have finished."""
        if self.config.async_copy:
            cp_async_wait()  # wait for this thread's copies
        sync_block()  # wait for the other threads' copies

    def _copy(self, target: Pointer, source: Pointer, exists: bool) -> None:
        if self.config.async_copy:
            cp_async(target, source, exists)
        else:  # the chunk goes through registers, so the thread stalls until it arrives
            words = registers((4,), np.uint32(0))
            load_global_chunk(ptr(words), source, exists)
            store_shared_chunk(target, ptr(words))

    def has_chunk(self, chunk: int, lane_chunk: int) -> bool:
        # The first test is decided at compile time, and only a last, partial panel fails it.
        return chunk + self.panel_chunks <= self.chunks or chunk + lane_chunk < self.chunks


@device
def rows_per_warp(rows: int, warps: int) -> int:
    """Return how many of a tile's rows each warp gathers."""
    return (rows // 8 + warps - 1) // warps * 8


@device
def first_lane_row(rows: int, warps: int) -> int:
    """Return the first row that this lane finds in a gather. Its others follow in steps of 32."""
    return thread_index() // 32 % warps * rows_per_warp(rows, warps) + thread_index() % 32


@device
def shared_tile(
    config: Specialisation, element: Element, data: Pointer, rows: int, columns: int
) -> SharedTile:
    """Return a tile at `data`, whose rows are padded to a multiple of four chunks."""
    chunks = columns // element.chunk_values
    width = (chunks + 3) // 4 * 4
    panel_chunks = 8 if width % 8 == 0 else 4
    start = reinterpret(data, element.storage)
    return SharedTile(config, element, start, rows, chunks, width // panel_chunks, panel_chunks)
