"""Says which keys of a paged cache each sequence reads and appends, and who shares new tokens."""

from typing import Any, NamedTuple

from ...language.arithmetic import int32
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
    has_queries: bool  # without any, it reads nothing, but the keys of a single query are kept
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
        config, sequences, cache = self.config, self.sequences, self.sequences.cache
        tokens, rows, fault, zero = sequences.tokens, int32(1), int32(NO_FAULT), int32(0)
        if config.varlen:  # the first block is still writing the extents
            _, tokens, _, rows, fault = self.packed.extent(config, batch, self.are_in_order)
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

    def follows(self, batch: int, use: KeyUse, writer: int, theirs: KeyUse) -> bool:
        """Return whether a sequence counts some of `writer`'s new tokens among its old keys.

        They must share a prefix, and this call must append the sequence's last old key. Otherwise
        the sequence had those keys before the call, and `writer` would replace them.
        """
        return (
            use.reads_any_old(theirs.first_new, theirs.end_new)
            and self._share_page(batch, writer, max(theirs.first_new, use.first_read))
            and self._is_last_key_appended(batch, use, writer)
        )

    def _is_last_key_appended(self, batch: int, use: KeyUse, nearby: int) -> bool:
        last, size = int32(use.first_new - 1), self.batch_size
        tried, is_found = int32(0), False
        while (tried < size) & (not is_found):  # a request's drafts are close together
            writer = int32(nearby + ((tried + 1) // 2 if tried & 1 else -(tried // 2)))
            writer = int32(writer + size * ((writer < 0) - (writer >= size)))
            if self._share_page(batch, writer, last):
                theirs = self.of(writer)
                first = min(max(theirs.first_new, use.first_read), last)
                is_new = theirs.appends_any(last, use.first_new)
                is_found = is_new and self._share_page(batch, writer, first)
            tried = int32(tried + 1)
        return is_found

    def _share_page(self, one: int, other: int, key: int) -> bool:
        return self.pages().find(one, key)[0] == self.pages().find(other, key)[0]
