"""Checks a block table on the device, before anything is appended. It runs beside `list_tasks`.

Each warp takes a part of a sequence's pages. It checks that they exist, and looks them up among the
pages that new tokens go to. So the work grows with the number of pages, and not with its square.
"""

from typing import Any, NamedTuple

from ...language.arithmetic import divide, int32, lowest_bit, no_unroll, unroll
from ...language.declarations import struct
from ...language.threads import block_count, block_index, sync_block, thread_index
from ..common.packing import own_sequences
from ..common.task_list import TaskList
from .claims import CLAIMS_AT_ONCE, NO_CLAIM, Claims
from .key_uses import KeyUse, KeyUses

PAGES_AT_ONCE = 256  # a warp has so many reads of a block table in flight


@struct
class PageChecks(NamedTuple):
    config: Any
    uses: KeyUses
    tasks: TaskList
    claims: Claims
    parts: int  # so many warps share the pages of a sequence

    def run(self) -> None:
        """Write this block's flag for each sequence."""
        for batch in no_unroll(own_sequences(self.config, self.tasks.sequences)):
            self.tasks.clear_flag(batch, self._check())
        if self.config.appends:
            self.claims.start()
        sync_block()  # the flags and the counts are cleared
        if self.config.appends:
            self._check_appends()
        else:
            self._check_pages()

    def _check_appends(self) -> None:
        """Refuse each append that needs another token's slot, or whose own length is bad."""
        done = int32(0)
        for first in no_unroll(range(int32(0), self.uses.batch_size, int32(self.config.threads))):
            done = self._check_writers(int32(first + thread_index()), done)
        if self.claims.is_any_refused():
            for writer in no_unroll(own_sequences(self.config, self.uses.batch_size)):
                if self.tasks.is_refused_by(writer, self._check()):
                    self._spoil_followers(writer)

    def _check_writers(self, writer: int, done: int) -> int:
        """Check the claims of a sequence per thread. Return the number of all claims so far."""
        place = count = int32(0)
        if writer < self.uses.batch_size:
            use = self.uses.of(writer)
            if not use.is_faulty:
                place, count = self.uses.pages().places_of(use.first_new, use.end_new)
            elif self._check() == 0:
                self._refuse(writer)
        number = self.claims.reserve(count)
        sync_block()  # all claims are counted
        start, total = done, self.claims.total()
        while start == done or start < total:  # pages can be missing even if there is no claim
            self.claims.write(self.config, writer, place, count, int32(number - start))
            sync_block()  # each claim has its sequence and place
            self.claims.link(self.config, self.uses.pages(), int32(total - start))
            sync_block()  # the table is complete
            self._check_pages()
            sync_block()  # the table is free for more claims
            start = int32(start + CLAIMS_AT_ONCE)
        return total

    def _check_pages(self) -> None:
        warps = self.config.threads // 32
        number = int32(warps * self._check() + thread_index() // 32)
        while number < self.uses.batch_size * self.parts:
            batch, part = divide(number, self.parts)
            use = self.uses.of(batch)
            if not use.is_faulty:
                self._check_part(batch, use, part)
            number = int32(number + warps * (block_count() - 1))

    def _check_part(self, batch: int, use: KeyUse, part: int) -> None:
        """Each lane reads several pages at once, and then examines those that may be bad."""
        pages = self.uses.pages()
        first, count = pages.places_of(min(use.first_read, use.first_new), use.end_new)
        place = int32(first + PAGES_AT_ONCE * part + thread_index() % 32)
        last = int32(first + count - 1)
        while place <= last:
            suspects = 0
            for i in unroll(range(PAGES_AT_ONCE // 32)):
                page = pages.numbers.read(batch, min(int32(place + 32 * i), last))
                is_suspect = not pages.exists(page)
                if self.config.appends:
                    is_suspect |= self.claims.first(page) != NO_CLAIM
                suspects |= (is_suspect & (place + 32 * i <= last)) << i
            while suspects:
                self._examine(batch, use, int32(place + 32 * lowest_bit(suspects)))
                suspects &= suspects - 1
            place = int32(place + PAGES_AT_ONCE * self.parts)

    def _examine(self, batch: int, use: KeyUse, place: int) -> None:
        pages = self.uses.pages()
        page, size = pages.numbers.read(batch, place), pages.page_size.value
        if not pages.exists(page):
            if use.needs_any(place * size, (place + 1) * size):
                self._refuse(batch)
        elif self.config.appends and use.first_new > 0:  # fillers may share a slot
            number = self.claims.first(page)
            while number != NO_CLAIM:
                writer, writers_place, claimed, number = self.claims.read(number)
                if claimed == page and (writer != batch or writers_place != place):
                    self._compare(batch, use, place, writer, writers_place)

    def _compare(
        self, batch: int, use: KeyUse, place: int, writer: int, writers_place: int
    ) -> None:
        """Check the slots that `writer` claims in a page which `batch` lists at `place`."""
        size, theirs = self.uses.pages().page_size.value, self.uses.of(writer)
        shift = (place - writers_place) * size  # from the writer's positions to this sequence's
        first = max(theirs.first_new + shift, place * size)
        end = min(theirs.end_new + shift, (place + 1) * size)
        if use.appends_any(first, end):
            self._refuse(batch)
            self._refuse(writer)
        if use.reads_any_old(first, end) and not (
            shift == 0 and self.uses.follows(batch, use, writer, theirs)
        ):
            self._refuse(writer)

    def _spoil_followers(self, writer: int) -> None:
        """Spoil the sequences that would read tokens which `writer` will not append."""
        theirs = self.uses.of(writer)
        for batch in no_unroll(range(self.uses.batch_size)):
            if self.uses.follows(int32(batch), self.uses.of(int32(batch)), writer, theirs):
                self.tasks.spoil(batch, self._check())

    def _refuse(self, batch: int) -> None:
        self.tasks.refuse(batch, self._check())
        if self.config.appends:
            self.claims.note_refusal()

    def _check(self) -> int:
        return int32(block_index() - 1)  # the first block writes the list
