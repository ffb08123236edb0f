"""Finds a sequence's rows in a dense batch, in a packed batch, or in a cache.

The host has not checked the lengths. A bad one never leads outside the arrays, and becomes a fault.
"""

from typing import Annotated, NamedTuple

from ...language.arithmetic import int32
from ...language.declarations import struct
from ...language.threads import thread_index
from ...language.types import Int32, When
from ...spec.features import Features
from .faults import CACHE_SEQLENS, KEY_RANGE, NO_FAULT, Faults
from .packing import Packing
from .tables import Integers, PageTable, clamp
from .task import Sequence, Task


@struct
class Cache(NamedTuple):
    before: Integers
    appended: Int32  # each sequence brings so many tokens; if they are packed, so many per row of K
    capacity: Int32
    pages: Annotated[PageTable, When(PageTable, "paged")]

    def new_tokens(self, config: Features, rows: int) -> int:
        """`rows` is a packed sequence's length in the new K."""
        return int32(self.appended * rows) if config.varlen else self.appended

    def keys(self, config: Features, batch: int, rows: int) -> int:
        """Return a sequence's number of keys, new ones included, or -1 if they do not fit.

        A *filler* only pads the batch. It is empty and has no first page, so it gets no keys.
        """
        before, new = self.before.read(batch, 0), self.new_tokens(config, rows)
        if not ((before >= 0) & (before <= self.capacity - new)):
            return int32(-1)
        if config.paged and before == 0 and new > 0 and self.pages.numbers.read(batch, 0) == -1:
            return int32(0)
        return int32(before + new)


@struct
class Sequences(NamedTuple):
    tokens: Int32  # no sequence has more tokens in Q
    keys: Int32  # no sequence has more tokens in K
    diagonal: Int32  # this is the diagonal of a sequence that has both those lengths
    top_left: Int32
    key_range: Annotated[Integers, When(Integers, "has_key_range")]
    cache: Annotated[Cache, When(Cache, "cached")]
    packing: Annotated[Packing, When(Packing, "varlen")]
    faults: Annotated[Faults, When(Faults, "checks_in_tasks")]

    def whole(self) -> Sequence:
        """Return a sequence that has the greatest length in both Q and K."""
        return Sequence(0, 0, self.tokens, 0, self.keys, self.diagonal, NO_FAULT)

    def find(self, config: Features, batch: int) -> Sequence:
        q_start, k_start, tokens, _, keys, diagonal, fault = self.whole()
        if config.varlen:
            q_start, tokens = self.packing.rows(config, batch)
            k_start, keys = self.packing.columns(config, batch)
            fault = self.packing.fault(batch)
        starts = int32(q_start), int32(0 if config.cached else k_start)
        return self.find_keys(config, batch, Sequence(*starts, tokens, 0, keys, diagonal, fault))

    def find_keys(self, config: Features, batch: int, sequence: Sequence) -> Sequence:
        """Complete a sequence from the cache's lengths and from `key_range`."""
        q_start, k_start, tokens, first_key, keys, diagonal, fault = sequence
        # A packed sequence has keys here only if it is real, and so has entries in those arrays.
        has_entries = not config.varlen or keys > 0
        if config.varlen and config.cached:  # with queries, it needs no new keys
            has_entries |= (tokens > 0) & (fault == NO_FAULT) & (batch < self.packing.batch_size)
        if config.cached and has_entries:
            keys = self.cache.keys(config, batch, keys)
            keys, fault = int32(max(keys, 0)), CACHE_SEQLENS if keys < 0 else NO_FAULT
        if config.varlen or config.cached:
            diagonal = int32(0 if self.top_left else keys - tokens)
        if config.has_key_range and has_entries:
            fault = fault if self._has_good_range(config, batch) else KEY_RANGE
        if config.has_key_range and not config.transposed and has_entries:
            first_key, keys = self.real_keys(batch, keys)
        return Sequence(q_start, k_start, tokens, int32(first_key), keys, diagonal, int32(fault))

    def real_keys(self, batch: int, keys: int) -> tuple[int, int]:
        """Return the start and the end of a sequence's `key_range`, clamped to its `keys`."""
        first, end = self.key_range.read(batch, 0), self.key_range.read(batch, 1)
        return clamp(first, 0, keys), clamp(end, 0, keys)

    def report(self, task: Task, fault: int) -> None:
        """Report any fault to the host. All of a sequence's tasks find it; the first reports."""
        is_new = NO_FAULT < fault <= KEY_RANGE  # `check_packing` has reported the others
        if is_new and task.head == 0 and task.first_query == 0 and thread_index() == 0:
            self.faults.report(fault, task.batch)

    def _has_good_range(self, config: Features, batch: int) -> bool:
        first, end = self.key_range.read(batch, 0), self.key_range.read(batch, 1)
        keys = self.tokens if config.transposed else self.keys
        return (first >= 0) & (first <= end) & (end <= keys)
