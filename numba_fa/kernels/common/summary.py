"""A mask may have any pattern, and a block summary tells a kernel in which blocks it matters.

The scores are cut into *cells* of 64 tokens by 32 keys. A cell has a bit that says whether the
pattern shows any of its scores, and one that says whether it hides any. A word holds 32 cells.
Each word also links to a later one, so that a search can skip a run of words that show nothing.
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
from ...spec.specialisation import CELL_KEYS, CELL_TOKENS, Specialisation
from .gate import Gate
from .pattern import Pattern
from .sequences import Sequences
from .task import Task

WORD_KEYS = 32 * CELL_KEYS
SHOWS, HIDES, LINK, WORD_FIELDS = 0, 1, 2, 3


@struct
class Summary(NamedTuple):
    """The axes are [batch, head, row of cells, word, `SHOWS`, `HIDES` or `LINK`].

    The batch and head axes may be broadcast.
    """

    words: Int32Pointer
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int64

    def at(self, batch: int, head: int, row: int, word: int) -> Pointer:
        offset = batch * self.batch_stride + head * self.head_stride + row * self.row_stride
        return ptr(self.words, offset + WORD_FIELDS * word)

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
            link = int32(2**31 - 1 if what == SHOWS else word + 1)
            for member in range(task.group.value if config.packs_heads and self.head_stride else 1):
                for i in unroll(range(config.summary_rows)):
                    row = min(int32(first_row + i), last_row)
                    fields = self.at(task.batch, task.head + member, row, word)
                    bits = int32(bits | int(fields[what]))
                    link = min(link, int32(int(fields[LINK]))) if what == SHOWS else link
            bits = int32(bits & -1 << place // CELL_KEYS)
            cell = 32 * word + lowest_bit(bits) if bits else 32 * link
            found = max(found, int32(cell * CELL_KEYS))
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
    batch: Int32
    heads: Int32
    rows: Int32
    words: Int32
    gate: Annotated[Gate, When(Gate, "gated")]


def summarise(config: SummaryConfig, work: Summarise) -> None:
    """Write one word per block. A warp takes a cell at a time, and a lane one key."""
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
    if thread_index() == LINK:
        work.summary.at(batch, head, row, word)[LINK] = word + 1


def link_words(config: SummaryConfig, work: Summarise) -> None:
    """Link each word to the next one that shows anything. A thread takes a row."""
    number, row = divide(block_index() * config.threads + thread_index(), work.rows)
    batch, head = divide(number, work.heads)
    if batch >= work.batch or (config.gated and work.gate.is_shut()):
        return
    link = work.words
    for word in range(work.words - 1, -1, -1):
        fields = work.summary.at(batch, head, row, word)
        fields[LINK] = link
        link = int32(word if fields[SHOWS] else link)
