"""Writes the "mma" kernel's result to global memory."""

import numpy as np

from ...language.arithmetic import int32, unroll
from ...language.declarations import device
from ...language.memory import ptr, registers, reinterpret
from ...language.threads import sync_warp, thread_index
from ...language.types import Registers
from ...ptx.ampere import load_shared_chunk, store_global_chunk
from ...ptx.chunks import Chunk
from ...spec.ampere import AmpereSpecialisation
from ..common.direct_store import store_pairs
from ..common.fragments import column_of, row_of
from ..common.matrices import Matrix
from ..common.shared_tiles import SharedTile


@device
def store_output(
    config: AmpereSpecialisation,
    out: Matrix,
    row: int,
    x: Registers,
    tile: SharedTile,
    tile_row: int,
) -> None:
    """Round the warp's matrix `x` and write the part that `out` has room for, from `row` on.

    A lane holds pairs of values, and stores of pairs fill half of each 32-byte sector. With
    `staged_output`, the pairs are gathered in the warp's rows of `tile`, and stored as chunks.
    """
    if config.stages_output:
        put_fragments(tile, tile_row, x)
        sync_warp()  # lanes read what other lanes wrote
        _copy_rows(tile, tile_row, out, row)
    else:
        store_pairs(config, out, row, x)


@device
def put_fragments(tile: SharedTile, tile_row: int, x: Registers) -> None:
    """Round the warp's matrix `x` into its rows of `tile`."""
    for m in range(x.shape[0]):
        for n in unroll(range(x.shape[1])):
            for r in range(2):
                pair = tile.element.pack(x[m, n, r, 0], x[m, n, r, 1])
                chunk = tile.at(16 * m + 8 * r, n, tile_row + row_of(0, 0), 0)
                place = ptr(reinterpret(chunk, tile.element.storage), column_of(0, 0))
                reinterpret(place, np.uint32)[0] = pair


@device
def _copy_rows(tile: SharedTile, tile_row: int, out: Matrix, out_row: int) -> None:
    across, values = tile.panel_chunks, tile.element.chunk_values
    lane_row, lane_chunk = thread_index() % 32 // across, thread_index() % across
    rows_left = int32(out.rows - out_row - lane_row)
    corner, corner_row = out.data, 0
    words = registers((4,), np.uint32(0))
    for row in unroll(range(0, tile.config.warp_rows, 32 // across)):
        if out.jumps(row):
            corner, corner_row = out.at(int32(row + out_row + lane_row), values * lane_chunk), row
        target = ptr(corner, (row - corner_row) * out.stride)
        for chunk in unroll(range(0, tile.panels * across, across)):
            if tile.has_chunk(chunk, lane_chunk):
                load_shared_chunk(ptr(words), tile.at(row, chunk, tile_row + lane_row, lane_chunk))
                address = reinterpret(ptr(target, values * chunk), Chunk)
                store_global_chunk(address, ptr(words), row < rows_left)
