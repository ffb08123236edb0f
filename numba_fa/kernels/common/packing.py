"""Finds sequences that are packed along the token axis, and checks their starts.

If `cu_seqlens` decrease or leave their array, two sequences could share one row, and another row
could belong to none. So a small kernel first turns them into *extents* that cover each row once.
All other kernels read the extents. It also *ranks* the sequences by length, so that the long tasks
can start first.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...language.arithmetic import divide, int32, no_unroll
from ...language.declarations import device, struct
from ...language.memory import Pointer, ptr
from ...language.threads import any_lane, shared_memory, sync_block, thread_index
from ...language.types import Int32, Int32Pointer
from ...ptx.overlap import let_next_kernel_start
from ...spec.features import Features
from .faults import CU_SEQLENS_K, CU_SEQLENS_Q, MAX_SEQLEN_K, MAX_SEQLEN_Q, NO_FAULT, Faults
from .tables import Integers

# An extent holds a sequence's start and length in Q, its start and length in K, and its fault.
# The nth extent also names the sequence of rank n, and the starts that it would have if the batch
# were sorted by rank. Ranks rise with the length, within each run of `_RANKED_TOGETHER` sequences.
_Q, _K, _FAULT, _RANKED, _RANKED_Q, _RANKED_K, EXTENT_WORDS = 0, 2, 4, 5, 6, 7, 8

_RANKED_TOGETHER = 128  # a sort of more sequences would take longer than it could save


@struct
class Packing(NamedTuple):
    """The tokens after the last sequence count as one more, which is padding."""

    words: Int32Pointer  # the extents follow a zero, which can serve as a counter of tasks
    batch_size: Int32

    def extent(self, batch: int) -> Pointer:
        return ptr(self.words, 1 + EXTENT_WORDS * batch)

    def rows(self, config: Features, batch: int) -> tuple[int, int]:
        """Return a sequence's start and length in Q, or in K in a transposed pass."""
        words = ptr(self.extent(batch), _K if config.transposed else _Q)
        return int32(int(words[0])), int32(int(words[1]))

    def columns(self, config: Features, batch: int) -> tuple[int, int]:
        """Return a sequence's start and length in K, or in Q in a transposed pass.

        The length is 0 for the padding and for a faulty sequence.
        """
        words = ptr(self.extent(batch), _Q if config.transposed else _K)
        return int32(int(words[0])), int32(int(words[1]) * self.is_real(batch))

    def is_real(self, batch: int) -> bool:
        return (batch < self.batch_size) & (self.fault(batch) == NO_FAULT)

    def fault(self, batch: int) -> int:
        return int32(int(self.extent(batch)[_FAULT]))

    def find(self, config: Features, number: int, rows: int, spare: int) -> tuple[int, int]:
        """Return the sequence that owns a numbered group of `rows` tokens, and its place in it.

        Sequence b gets the numbers from start // rows + spare * b on. That is at least `spare` more
        than it has whole groups, and needs no sum over the other sequences' lengths.
        """
        return self._search(_K if config.transposed else _Q, number, rows, spare)

    def find_key(self, row: int) -> tuple[int, int]:
        """Return the sequence that owns a row of K, and the row's place in it."""
        return self._search(_K, row, 1, 0)

    def find_ranked(self, config: Features, number: int, rows: int) -> tuple[int, int]:
        """Do what `find` does with one spare, but give the longer tasks the higher numbers."""
        rank, tile = self._search(_RANKED_K if config.transposed else _RANKED_Q, number, rows, 1)
        batch = int32(int(self.extent(rank)[_RANKED]))
        if config.transposed:  # the first keys have the most queries
            last, _ = divide(max(self.rows(config, batch)[1] - 1, 0), rows)
            tile = int32(last - tile if tile <= last else tile)
        return batch, tile

    def _search(self, word: int, number: int, rows: int, spare: int) -> tuple[int, int]:
        low, high = int32(0), self.batch_size
        while low < high:
            middle = int32(high - (high - low) // 2)
            if int(self.extent(middle)[word]) // rows + spare * middle <= number:
                low = middle
            else:
                high = int32(middle - 1)
        return low, int32(number - spare * low - int(self.extent(low)[word]) // rows)


@struct
class Starts(NamedTuple):
    """This holds the user's `cu_seqlens` of Q or of K, and their limits."""

    given: Integers
    total: Int32  # the array has this many tokens
    longest: Int32  # no sequence may be longer than this
    is_written: Int32  # if results are written to these rows, sequences must not share any

    def usable(self, batch: int) -> int:
        """Return a sequence's start, or 0 if it is wrong whatever the other starts are."""
        start = self.given.read(batch, 0)
        return int32(start if batch > 0 and 0 <= start <= self.total else 0)

    def limits(self, batch: int, batch_size: int) -> tuple[int, int]:
        """Return a sequence's start and end as they are given."""
        end = self.given.read(min(int32(batch + 1), batch_size), 0)
        return self.given.read(batch, 0), end if batch < batch_size else self.total

    def is_in_order(self, batch: int, batch_size: int) -> bool:
        start, end = self.limits(batch, batch_size)
        return (start <= end) & ((batch > 0) | (start == 0))

    def falls_after(self, batch: int, batch_size: int) -> bool:
        """Return whether the next sequence ends before it starts, which may be this one's fault."""
        following = self.given.read(min(batch + 2, batch_size), 0)
        return 0 <= following < self.given.read(min(batch + 1, batch_size), 0)

    def taken_before(self, batch: int, known: int, taken: int) -> int:
        """Return the rows that earlier sequences hold, given those of the first `known`."""
        for earlier in no_unroll(range(int32(max(known, 0)), int32(batch * self.is_written))):
            taken = max(taken, self.usable(earlier))
        return int32(taken)

    def place(self, batch: int, batch_size: int, taken: int) -> tuple[int, int, bool]:
        """Return the start and length of an extent after `taken` rows, and if they are as given."""
        given_start, given_end = self.limits(batch, batch_size)
        start = max(self.usable(batch), int32(taken))
        end = max(start, self.usable(batch + 1)) if batch < batch_size else self.total
        return start, int32(end - start), (start == given_start) & (end == given_end)

    def as_given(self, batch: int, batch_size: int) -> tuple[int, int, bool]:
        """Return what `place` does if all starts are in order."""
        start, end = self.limits(batch, batch_size)
        return start, int32(end - start), True


@dataclass(frozen=True)
class PackingConfig:
    threads: int = 512
    shared_bytes: int = 4 * threads // 32
    has_keys: bool = True  # a call on a cache has no packed K unless it appends


Extent = tuple[int, int, int, int, int]


@struct
class PackingCheck(NamedTuple):
    packing: Packing
    q: Starts
    k: Starts
    faults: Faults
    appends: Int32  # a sequence whose end is in doubt could write others' tokens to the cache

    def are_in_order(self, config: PackingConfig) -> bool:
        """Return whether all starts rise from 0 and stay in their array. The block calls this."""
        size, in_order = self.packing.batch_size, True
        for batch in no_unroll(own_sequences(config, size + 1)):
            in_order &= self.q.is_in_order(batch, size)
            if config.has_keys:
                in_order &= self.k.is_in_order(batch, size)
        by_warp, in_order = shared_memory(np.int32), not any_lane(not in_order)
        if thread_index() % 32 == 0:
            by_warp[thread_index() // 32] = in_order
        sync_block()  # every warp has written its finding
        return not any_lane(by_warp[thread_index() % (config.threads // 32)] == 0)

    def write_extents(self, config: PackingConfig, are_in_order: bool) -> None:
        """Write every sequence's extent, and report any fault. The whole block calls this."""
        size, q_taken, k_taken = self.packing.batch_size, int32(0), int32(0)
        for batch in no_unroll(own_sequences(config, size + 1)):
            if not are_in_order:
                q_taken = self.q.taken_before(batch, batch - config.threads, q_taken)
                k_taken = self.k.taken_before(batch, batch - config.threads, k_taken)
            extent = self._extent(config, batch, are_in_order, q_taken, k_taken)
            words, fault = self.packing.extent(batch), extent[_FAULT]
            words[_Q], words[_Q + 1], words[_K], words[_K + 1], words[_FAULT] = extent
            if fault and (batch == 0 or batch < size):  # the padding starts at the last one's end
                self.faults.report(fault, batch)
        if thread_index() == 0:
            self.packing.words[0] = 0

    def given_extent(self, config: PackingConfig, batch: int) -> Extent:
        """Return the words that `write_extents` writes for a sequence whose starts are right."""
        return self._extent(config, batch, True, int32(0), int32(0))

    def _extent(
        self, config: PackingConfig, batch: int, are_in_order: bool, q_taken: int, k_taken: int
    ) -> Extent:
        size = self.packing.batch_size
        q = k = self.q.as_given(batch, size)
        if config.has_keys:
            k = self.k.as_given(batch, size)
        if not are_in_order:
            q, k = self.q.place(batch, size, q_taken), self.k.place(batch, size, k_taken)
        (q_start, tokens, q_is_right), (k_start, keys, k_is_right) = q, k
        if not are_in_order and self.appends:
            q_is_right &= not self.q.falls_after(batch, size)
            k_is_right &= not self.k.falls_after(batch, size)
        fault, is_padding = NO_FAULT, batch == size
        if not (q_is_right and k_is_right):
            fault = CU_SEQLENS_K if q_is_right else CU_SEQLENS_Q
        elif not is_padding and tokens > self.q.longest:
            fault = MAX_SEQLEN_Q
        elif not is_padding and keys > self.k.longest:
            fault = MAX_SEQLEN_K
        return int32(q_start), int32(tokens), int32(k_start), int32(keys), int32(fault)


@device
def own_sequences(config: PackingConfig, sequences: int) -> range:
    """Return the thread's sequences, if its block goes through them all."""
    return range(thread_index(), int32(sequences), int32(config.threads))


def check_and_rank(config: PackingConfig, work: PackingCheck) -> None:
    """Write every sequence's extent and rank. One block runs."""
    let_next_kernel_start()
    work.write_extents(config, work.are_in_order(config))
    sync_block()  # all extents have been written
    for batch in no_unroll(own_sequences(config, work.packing.batch_size + 1)):
        _rank(work.packing, batch)


@device
def _rank(packing: Packing, batch: int) -> None:
    """Rank a sequence above the shorter ones of its run, and above earlier ones of its length.

    All other kernels wait for this loop, so it stays in 32 bits. An overflow only changes ranks.
    """
    first = int32(batch // _RANKED_TOGETHER * _RANKED_TOGETHER)
    own = int32(int(packing.extent(batch)[_Q + 1]) + int(packing.extent(batch)[_K + 1]))
    words, rank = packing.extent(first), first
    q_start, k_start = int32(int(words[_Q])), int32(int(words[_K]))
    for other in range(int32(min(_RANKED_TOGETHER, packing.batch_size + 1 - first))):
        tokens, keys = int32(int(words[_Q + 1])), int32(int(words[_K + 1]))
        length, words = int32(tokens + keys), ptr(words, EXTENT_WORDS)
        if (length < own) | ((length == own) & (other < int32(batch - first))):
            rank, q_start, k_start = int32(rank + 1), int32(q_start + tokens), int32(k_start + keys)
    words = packing.extent(rank)
    words[_RANKED], words[_RANKED_Q], words[_RANKED_K] = batch, q_start, k_start
