"""Says which keys of a paged cache each sequence reads and appends, and who shares new tokens."""

from typing import Any, NamedTuple

from ...language.arithmetic import int32, no_unroll
from ...language.declarations import struct
from ..common.faults import NO_FAULT
from ..common.mask import Mask
from ..common.packing import PackingCheck
from ..common.sequences import Sequences
from ..common.tables import PageTable
from ..common.task import Sequence


@struct
class KeyUse(NamedTuple):
    """These are the ranges of its keys that a sequence reads, and that it appends."""

    first_read: int
    end_read: int
    first_new: int
    end_new: int
    has_queries: bool  # if not, it reads nothing, and its range is that of a single query
    is_faulty: bool  # it appends nothing, but was meant to fill some of that range

    def reads_any_old(self, first: int, end: int) -> bool:
        return max(first, self.first_read) < min(end, min(self.end_read, self.first_new))

    def appends_any(self, first: int, end: int) -> bool:
        return max(first, self.first_new) < min(end, self.end_new)

    def needs_any(self, first: int, end: int) -> bool:
        return (self.has_queries & self.reads_any_old(first, end)) | self.appends_any(first, end)


@struct
class KeyUses(NamedTuple):
    config: Any
    sequences: Sequences
    mask: Mask
    packed: PackingCheck
    are_in_order: bool  # as `PackingCheck.are_in_order` found
    batch_size: int

    def pages(self) -> PageTable:
        return self.sequences.cache.pages

    def of(self, batch: int) -> KeyUse:
        """Return the keys that a sequence reads and appends.

        If the packed starts are out of order, this block must have called `write_extents`.
        """
        config, sequences, cache = self.config, self.sequences, self.sequences.cache
        tokens, rows, fault, zero = sequences.tokens, int32(1), int32(NO_FAULT), int32(0)
        if config.varlen:
            _, tokens, _, rows, fault = self.packed.given_extent(config, batch)
            if not self.are_in_order:
                fault = self.packed.packing.fault(batch)
            if not (tokens or rows or fault):
                return KeyUse(zero, zero, zero, zero, False, False)
        has_queries, tokens = tokens > 0, max(tokens, int32(1))
        sequence = sequences.find_keys(config, batch, Sequence(0, 0, tokens, 0, rows, 0, NO_FAULT))
        keys, before = cache.keys(config, batch, rows), cache.before.read(batch, 0)
        if fault or keys < 0:
            end_new = cache.capacity if before >= 0 else before
            return KeyUse(zero, zero, before, end_new, has_queries, True)
        first_read = self.mask.start(config, sequence, 0)
        end_read = int32(self.mask.end(config, sequence, tokens - 1))
        return KeyUse(first_read, end_read, before, keys, has_queries, False)

    def shares_prefix(self, batch: int, use: KeyUse, writer: int, theirs: KeyUse) -> bool:
        """Return whether both list one page for the first of `writer`'s new keys that is read."""
        last = int32(use.first_new - 1)
        return self._share_page(batch, writer, min(max(theirs.first_new, use.first_read), last))

    def is_last_key_new(self, batch: int, use: KeyUse, writers: range, or_faulty: bool) -> bool:
        """Return whether one of `writers` shares a sequence's prefix and appends its last old key.

        Only then can the sequence be sharing new tokens. Otherwise it had all its old keys before.
        """
        last, is_found = int32(use.first_new - 1), False
        for writer in no_unroll(writers):
            if self._share_page(batch, writer, last):
                theirs = self.of(int32(writer))
                if theirs.appends_any(last, use.first_new) and (or_faulty or not theirs.is_faulty):
                    is_found |= self.shares_prefix(batch, use, writer, theirs)
        return is_found

    def _share_page(self, one: int, other: int, key: int) -> bool:
        return self.pages().find(one, key)[0] == self.pages().find(other, key)[0]
