"""Writes a warp's matrix to global memory in whole chunks, without touching shared memory."""

import numpy as np

from ...language.arithmetic import int32, unroll
from ...language.declarations import device
from ...language.memory import ptr, registers, reinterpret
from ...language.threads import from_lane_xor, thread_index
from ...language.types import Registers
from ...ptx.ampere import store_global_chunk
from ...ptx.chunks import Chunk
from ...spec.specialisation import Specialisation
from .direct_store import store_pairs
from .fragments import row_of
from .matrices import Matrix


@device
def store_rows(config: Specialisation, out: Matrix, first_row: int, x: Registers) -> None:
    """Round the warp's 16 rows `x`, and write the part that `out` has room for.

    A row of a fragment's tile packs into one chunk, of which four lanes each hold a quarter. They
    exchange quarters, four chunks at a time, until each lane holds a whole chunk.
    """
    if not config.stores_chunks:
        store_pairs(config, out, first_row, x)
        return
    values = out.element.chunk_values
    quarter, chunks = thread_index() % 4, config.head_dim_v // values
    words = registers((4,), np.uint32(0))
    for r in unroll(range(2)):
        row = int32(first_row + row_of(0, r))
        target = out.at(row, values * quarter)
        for first in unroll(range(0, chunks, 4)):
            for i in range(4):
                n = min(first + i, chunks - 1)
                words[i] = out.element.pack(x[0, n, r, 0], x[0, n, r, 1])
            _transpose_pair(words, 0, 1)
            _transpose_pair(words, 2, 1)
            _transpose_pair(words, 0, 2)
            _transpose_pair(words, 1, 2)
            exists = (row < out.rows) & ((first + 4 <= chunks) | (first + quarter < chunks))
            store_global_chunk(reinterpret(ptr(target, values * first), Chunk), ptr(words), exists)


@device
def _transpose_pair(words: Registers, i: int, bit: int) -> None:
    """Transpose the 2x2 matrix of words `i` and `i + bit` in two lanes that differ in `bit`."""
    is_upper = thread_index() & bit != 0
    given = int32(int(words[i] if is_upper else words[i + bit]))
    taken = np.uint32(from_lane_xor(given, bit) & 0xFFFFFFFF)
    words[i], words[i + bit] = (taken, words[i + bit]) if is_upper else (words[i], taken)
