"""Checks a block table on the device, before anything is appended. It runs beside `list_tasks`."""

from typing import NamedTuple

from ...language.arithmetic import int32, no_unroll
from ...language.declarations import struct
from ...language.threads import any_lane, thread_index
from ...spec.features import Features
from ..common.faults import NO_FAULT
from ..common.mask import Mask
from ..common.packing import PackingCheck
from ..common.sequences import Sequences
from ..common.task import Sequence


class KeyUse(NamedTuple):
    """These are the ranges of its keys that a sequence reads, and that it appends."""

    first_read: int
    end_read: int
    first_new: int
    end_new: int


@struct
class PageChecks(NamedTuple):
    config: Features
    sequences: Sequences
    mask: Mask
    packed: PackingCheck
    batch_size: int

    def fail(self, batch: int, part: int, parts: int) -> bool:
        """Return whether a sequence has a bad page. `parts` whole warps share the search."""
        pages, use = self.sequences.cache.pages, self._use(batch)
        is_bad = pages.lacks_any(batch, use.first_read, use.end_read, part, parts)
        if use.first_new < use.end_new:
            is_bad |= pages.lacks_any(batch, use.first_new, use.end_new, part, parts)
            first = int32(32 * part + thread_index() % 32)
            for other in no_unroll(range(first, self.batch_size, int32(32 * parts))):
                is_bad |= self._overwrites(batch, use, other)
        return any_lane(is_bad)

    def _overwrites(self, batch: int, own: KeyUse, other: int) -> bool:
        """Return whether a sequence appends over an old key of another that shares its prefix."""
        theirs = self._use(other)
        key = max(own.first_new, theirs.first_read)  # if they share any page, they share this one
        return (
            key < min(own.end_new, min(theirs.end_read, theirs.first_new))
            and self._share_page(batch, other, key)
            and not self._is_appended(other, int32(theirs.first_new - 1), batch)
        )

    def _is_appended(self, batch: int, key: int, likeliest: int) -> bool:
        """Return whether any sequence appends this key of `batch`.

        If that holds for its last old key, the sequence continues a prefix that this call writes.
        """
        writer, left, is_found = likeliest, self.batch_size, False
        while (left > 0) & (not is_found):
            if self._share_page(batch, writer, key):
                use = self._use(writer)
                is_found = (use.first_new <= key) & (key < use.end_new)
            writer, left = int32(writer + 1 if writer + 1 < self.batch_size else 0), int32(left - 1)
        return is_found

    def _share_page(self, one: int, other: int, key: int) -> bool:
        pages = self.sequences.cache.pages
        return pages.unchecked(one, key) == pages.unchecked(other, key)

    def _use(self, batch: int) -> KeyUse:
        config, sequences, tokens = self.config, self.sequences, self.sequences.tokens
        if config.varlen:  # the first block is still writing the extents
            tokens = self.packed.q.length(batch, self.batch_size)
        if not tokens:
            return KeyUse(int32(0), int32(0), int32(0), int32(0))
        sequence = sequences.find_keys(config, batch, Sequence(0, 0, tokens, 0, 1, 0, NO_FAULT))
        keys = sequences.cache.keys(config, batch, tokens)
        return KeyUse(
            self.mask.start(config, sequence, 0),
            int32(self.mask.end(config, sequence, tokens - 1)),
            int32(max(keys - sequences.cache.new_tokens(config, tokens), 0)),
            keys,
        )
