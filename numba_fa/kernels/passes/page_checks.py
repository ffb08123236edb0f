"""Checks a block table on the device, before anything is appended. It runs beside `list_tasks`.

Each warp takes a part of a sequence's pages. It checks that they exist, and looks them up in a hash
table of the pages that new tokens go to. Every block builds that table for itself.
"""

from typing import Any, NamedTuple

from ...language.arithmetic import divide, int32, lowest_bit, no_unroll, unroll
from ...language.declarations import struct
from ...language.threads import any_lane, block_count, block_index, sync_block, thread_index
from ..common.packing import own_sequences
from ..common.task_list import TaskList
from .claims import CLAIMS_AT_ONCE, NO_CLAIM, Claim, Claims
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
            self.tasks.clear_flag(batch, self._number())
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
                if self.tasks.is_refused_by(writer, self._number()):
                    self._spoil_sharers(writer)

    def _check_writers(self, writer: int, done: int) -> int:
        """Check pages against the claims of one `writer` per thread. Return the claims so far."""
        place = count = int32(0)
        if writer < self.uses.batch_size:
            use = self.uses.of(writer)
            if not use.is_faulty:
                place, count = self.uses.pages().places_of(use.first_new, use.end_new)
            elif self._number() == 0:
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
        number = int32(warps * self._number() + thread_index() // 32)
        while number < self.uses.batch_size * self.parts:
            batch, part = divide(number, self.parts)
            self._check_sequence(batch, part)
            number = int32(number + warps * (block_count() - 1))

    def _check_sequence(self, batch: int, part: int) -> None:
        """Check a part of a sequence, and again if it shares new tokens without the right to."""
        use, may_share = self.uses.of(batch), True
        while not use.is_faulty:
            shares = self._check_part(batch, use, part, may_share)
            if not (self.config.appends and any_lane(shares)):
                return
            writers = range(int32(thread_index() % 32), self.uses.batch_size, int32(32))
            if any_lane(self.uses.is_last_key_new(batch, use, writers, False)):
                return
            may_share = False

    def _check_part(self, batch: int, use: KeyUse, part: int, may_share: bool) -> bool:
        """Read several pages at once in each lane, and `_examine` those that may be bad."""
        pages = self.uses.pages()
        first, count = pages.places_of(min(use.first_read, use.first_new), use.end_new)
        place = int32(first + PAGES_AT_ONCE * part + thread_index() % 32)
        last, shares = int32(first + count - 1), False
        while place <= last:
            suspects = 0
            for i in unroll(range(PAGES_AT_ONCE // 32)):
                page = pages.numbers.read(batch, min(int32(place + 32 * i), last))
                is_suspect = not pages.exists(page)
                if self.config.appends:
                    is_suspect |= self.claims.first(page) != NO_CLAIM
                suspects |= (is_suspect & (place + 32 * i <= last)) << i
            while suspects:
                suspect = int32(place + 32 * lowest_bit(suspects))
                shares |= self._examine(batch, use, suspect, may_share)
                suspects &= suspects - 1
            place = int32(place + PAGES_AT_ONCE * self.parts)
        return shares

    def _examine(self, batch: int, use: KeyUse, place: int, may_share: bool) -> bool:
        """Refuse those at fault in a page. Return whether the sequence shares new tokens there."""
        pages, shares = self.uses.pages(), False
        page, size = pages.numbers.read(batch, place), pages.page_size.value
        if not pages.exists(page):
            if use.needs_any(place * size, (place + 1) * size):
                self._refuse(batch)
        elif self.config.appends:
            number = self.claims.first(page)
            while number != NO_CLAIM:
                claim, number = self.claims.read(number)
                if claim.page == page and self._may_conflict(batch, use, place, claim):
                    shares |= self._compare(batch, use, place, claim, may_share)
        return shares

    def _may_conflict(self, batch: int, use: KeyUse, place: int, claim: Claim) -> bool:
        """Return False for the place's own claim, and for those that a filler may overlap."""
        if use.first_new > 0:
            return (claim.writer != batch) | (claim.place != place)
        # Fillers are empty. They share their page, and may list it twice in a row.
        returns_to_page = (claim.writer == batch) & (claim.place > place)
        return returns_to_page and self.uses.pages().numbers.read(batch, place + 1) != claim.page

    def _compare(self, batch: int, use: KeyUse, place: int, claim: Claim, may_share: bool) -> bool:
        """Refuse a claim on slots that the sequence needs. Return whether it shares them."""
        size, theirs = self.uses.pages().page_size.value, self.uses.of(claim.writer)
        shift = (place - claim.place) * size  # from the writer's positions to this sequence's
        first = max(theirs.first_new + shift, place * size)
        end = min(theirs.end_new + shift, (place + 1) * size)
        if use.appends_any(first, end):
            self._refuse(batch)
            self._refuse(claim.writer)
        if use.reads_any_old(first, end):
            if (
                may_share
                and shift == 0
                and self.uses.shares_prefix(batch, use, claim.writer, theirs)
            ):
                return True
            self._refuse(claim.writer)
        return False

    def _spoil_sharers(self, writer: int) -> None:
        """Spoil the sequences that share tokens which `writer` will not append."""
        uses, theirs = self.uses, self.uses.of(writer)
        for batch in no_unroll(range(uses.batch_size)):
            use = uses.of(int32(batch))
            if (
                use.reads_any_old(theirs.first_new, theirs.end_new)
                and uses.shares_prefix(batch, use, writer, theirs)
                and uses.is_last_key_new(batch, use, range(uses.batch_size), True)
            ):
                self.tasks.spoil(batch, self._number())

    def _refuse(self, batch: int) -> None:
        self.tasks.refuse(batch, self._number())
        if self.config.appends:
            self.claims.note_refusal()

    def _number(self) -> int:
        return int32(block_index() - 1)  # the first block writes the list
