"""The list of a call's tasks, which `passes.list_tasks` writes if the lengths are on the device."""

from typing import NamedTuple

import numpy as np

from ...language.arithmetic import int32, unroll
from ...language.declarations import device, struct
from ...language.memory import Pointer, ptr, reinterpret, store_vector
from ...language.threads import any_lane, thread_index
from ...language.types import Int32, Int32Pointer
from .task import Sequence

# The list starts with a zero that can count tasks, and the numbers of entries of both kinds.
COUNTER, ENTRIES, SPLIT_ENTRIES = range(3)
MOST_CHECKS = 128
_SPOILED, _REFUSED = range(2)  # each has a byte of a flag, so that threads can set both at once
_HEADER_WORDS, _RECORD_WORDS, _ENTRY_WORDS = 4, 14, 2


class Record(NamedTuple):
    """This describes a sequence, and how it is cut into tasks."""

    sequence: Sequence
    tiles: int
    splits: int
    first_partial: int  # with several splits, their results start at this row of `Partials`


class Places(NamedTuple):
    """A sequence's entries start at these offsets in the task list and in the merge's list."""

    bin: int  # the task list is sorted by bin
    in_bin: int  # the offset within that bin
    in_split_list: int  # the offset in the merge's list
    split_entries: int  # how many it has there, in proportion to its partial results


@struct
class TaskList(NamedTuple):
    """An *entry* is a sequence and a *piece*, which is a split of one of its tiles.

    Each head of K makes an entry a task. Split sequences are also in a second list, whose entries
    share out the merge's work.
    """

    words: Int32Pointer  # the header, the records, both lists of entries, and the flags for pages
    sequences: Int32
    most_entries: Int32
    last_check: Int32  # the blocks that check pages are numbered from 0 to this

    def total(self, what: int) -> int:
        return int32(int(self.words[what]))

    def record(self, batch: int) -> Record:
        at = self._record(batch)
        starts, keys = (_word(at, 0), _word(at, 1)), (_word(at, 3), _word(at, 4), _word(at, 5))
        sequence = Sequence(*starts, _word(at, 2), *keys, _word(at, 6))
        return Record(sequence, _word(at, 7), _word(at, 8), _word(at, 9))

    def tiles_and_splits(self, batch: int) -> tuple[int, int]:
        at = self._record(batch)
        return _word(at, 7), _word(at, 8)

    def places(self, batch: int) -> Places:
        at = self._record(batch)
        return Places(_word(at, 10), _word(at, 11), _word(at, 12), _word(at, 13))

    def write_sequence(self, batch: int, sequence: Sequence, tiles: int) -> None:
        at = self._record(batch)
        at[0], at[1], at[2], at[3], at[4], at[5], at[6] = sequence
        at[7] = tiles

    def write_splits(self, batch: int, splits: int, first_partial: int, places: Places) -> None:
        at = self._record(batch)
        at[8], at[9] = splits, first_partial
        at[10], at[11], at[12], at[13] = places

    def entry(self, number: int) -> tuple[int, int]:
        at = self._entry(number)
        return _word(at, 0), _word(at, 1)

    def split_entry(self, number: int) -> tuple[int, int]:
        return self.entry(self.most_entries + number)

    def write_entry(self, number: int, batch: int, piece: int) -> None:
        store_vector(self._entry(int32(number)), (batch, piece))

    def write_split_entry(self, number: int, batch: int, piece: int) -> None:
        self.write_entry(self.most_entries + number, batch, piece)

    # ---- Each block that checks pages has its own flag for every sequence, and clears it. ----

    def clear_flag(self, batch: int, check: int) -> None:
        self._flags(batch)[check] = 0

    def spoil(self, batch: int, check: int) -> None:
        """Make a sequence's results NaN."""
        self._flag_bytes(batch, check)[_SPOILED] = 1

    def refuse(self, batch: int, check: int) -> None:
        """Make a sequence's results NaN, and keep it from appending."""
        self._flag_bytes(batch, check)[_REFUSED] = 1

    def is_refused_by(self, batch: int, check: int) -> bool:
        return int(self._flag_bytes(batch, check)[_REFUSED]) != 0

    def is_refused(self, batch: int) -> bool:
        """Return whether a sequence must not append. The whole warp calls this."""
        return self._any_flag(batch, 1 << 8 * _REFUSED)

    def has_bad_page(self, batch: int) -> bool:
        """Return whether a sequence is spoiled or refused. The whole warp calls this."""
        return self._any_flag(batch, -1)

    def _any_flag(self, batch: int, bits: int) -> bool:
        is_set = False
        for first in unroll(range(0, MOST_CHECKS, 32)):
            check = min(int32(first + thread_index() % 32), self.last_check)
            is_set |= (self._flags(batch)[check] & bits) != 0
        return any_lane(is_set)

    def _flag_bytes(self, batch: int, check: int) -> Pointer:
        return reinterpret(ptr(self._flags(batch), check), np.uint8)

    def _flags(self, batch: int) -> Pointer:
        return ptr(self._entry(2 * self.most_entries), batch * (self.last_check + 1))

    def _record(self, batch: int) -> Pointer:
        return ptr(self.words, _HEADER_WORDS + _RECORD_WORDS * batch)

    def _entry(self, number: int) -> Pointer:
        return ptr(self._record(self.sequences), _ENTRY_WORDS * number)


@device
def _word(words: Pointer, index: int) -> int:
    return int32(int(words[index]))


def list_words(sequences: int, checks: int, entries: int) -> int:
    """Return the size of a list. This runs on the host."""
    return _HEADER_WORDS + (_RECORD_WORDS + checks) * sequences + 2 * _ENTRY_WORDS * entries
