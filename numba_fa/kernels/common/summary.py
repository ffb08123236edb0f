"""A mask may have any pattern, and a block summary tells a kernel in which blocks it matters.

The scores are cut into *cells* of 64 tokens by 32 keys. A cell has a bit that says whether the
pattern shows any of its scores, and one that says whether it hides any. A word holds 32 cells.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from ...language.arithmetic import divide, int32, lowest_bit, unroll
from ...language.declarations import struct
from ...language.memory import Pointer, ptr
from ...language.threads import any_lane, block_index, shared_memory, sync_block, thread_index
from ...language.types import Int32, Int32Pointer, Int64, When
from ...spec.features import Features
from ...spec.specialisation import CELL_TOKENS, Specialisation
from .captures import MaskCaptures
from .gate import Gate
from .sequences import Sequences
from .tables import Table
from .task import Task

CELL_KEYS = 32
WORD_KEYS = 32 * CELL_KEYS
SHOWS, HIDES = 0, 1


@struct
class Pattern(NamedTuple):
    """The pattern combines the user's `mask` and `mask_mod`."""

    mask: Annotated[Table, When(Table, "has_mask")]
    captured: Annotated[MaskCaptures, When(MaskCaptures, "mask_mod")]

    def shows(
        self, config: Features, batch: int, head: int, token: int, key: int
    ) -> tuple[bool, bool]:
        """Return whether a score is shown, and whether `mask_mod` failed where `mask` shows it."""
        shown, failed = True, False
        if config.has_mask:
            shown &= bool(self.mask.at(batch, head, token, key)[0])
        if config.mask_mod:
            kept, failed = config.mask_mod(self.captured, int32(batch), int32(head), token, key)
            shown, failed = shown & kept, shown & failed
        return shown, failed


@struct
class Summary(NamedTuple):
    """The axes are [batch, head, row of cells, word, SHOWS or HIDES].

    The batch and head axes may be broadcast.
    """

    words: Int32Pointer
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int64

    def at(self, batch: int, head: int, row: int, word: int) -> Pointer:
        offset = batch * self.batch_stride + head * self.head_stride + row * self.row_stride
        return ptr(self.words, offset + 2 * word)

    def find(
        self, config: Specialisation, task: Task, what: int, queries: range, key: int, end: int
    ) -> int:
        """Return the first key from `key` on whose cell has the bit `what` for any of `queries`.

        `what` is `SHOWS` or `HIDES`. If there is no such key before `end`, the result is at least
        `end`.
        """
        first_row, _ = divide(task.head_and_token(config, queries.start)[1], CELL_TOKENS)
        last_row, _ = divide(task.head_and_token(config, queries.stop - 1)[1], CELL_TOKENS)
        found, bits = int32(key), int32(0)
        while found < end and not bits:
            word, place = divide(found, WORD_KEYS)
            for member in range(task.group.value if config.packs_heads and self.head_stride else 1):
                for i in unroll(range(config.summary_rows)):
                    row = min(int32(first_row + i), last_row)
                    bits = int32(
                        bits | int(self.at(task.batch, task.head + member, row, word)[what])
                    )
            bits = int32(bits & -1 << place // CELL_KEYS)
            cell = lowest_bit(bits) if bits else 32
            found = max(found, int32(word * WORD_KEYS + cell * CELL_KEYS))
        return found


@dataclass(frozen=True)
class SummaryConfig(Features):
    gated: bool = False
    threads: int = 128
    shared_bytes: int = 2 * 4 * 4  # each warp writes a pair of words

    @property
    def real(self) -> type:
        """The type of the floats that `mask_mod` captures."""
        return self.mask_mod.real


class Summarise(NamedTuple):
    summary: Summary
    pattern: Pattern
    sequences: Sequences
    heads: Int32
    rows: Int32
    words: Int32
    gate: Annotated[Gate, When(Gate, "gated")]


def summarise(config: SummaryConfig, work: Summarise) -> None:
    """Write one pair of words per block. A warp takes a cell at a time, and a lane one key."""
    if config.gated and work.gate.is_shut():
        return
    number, word = divide(block_index(), work.words)
    number, row = divide(number, work.rows)
    batch, head = divide(number, work.heads)
    sequence = work.sequences.find(config, batch)
    tokens = range(int32(row * CELL_TOKENS), min(int32((row + 1) * CELL_TOKENS), sequence.tokens))
    warp, warps = thread_index() // 32, config.threads // 32

    shows = hides = 0
    for cell in range(warp, 32, warps):
        key = int32(word * WORD_KEYS + cell * CELL_KEYS + thread_index() % 32)
        any_shown = any_hidden = False
        if key < sequence.end_key:
            for token in tokens:
                place = (key, int32(token)) if config.transposed else (int32(token), key)
                shown, failed = work.pattern.shows(config, batch, head, *place)
                any_shown |= shown | failed  # attention must visit a failure to report it
                any_hidden |= failed | (not shown)
        shows |= int(any_lane(any_shown)) << cell
        hides |= int(any_lane(any_hidden)) << cell

    pairs = shared_memory(np.int32)
    if thread_index() % 32 == 0:
        pairs[2 * warp + SHOWS], pairs[2 * warp + HIDES] = int32(shows), int32(hides)
    sync_block()  # every warp has written its cells
    if thread_index() < 2:
        bits = 0
        for warp in range(warps):
            bits |= int(pairs[2 * warp + thread_index()])
        work.summary.at(batch, head, row, word)[thread_index()] = bits
