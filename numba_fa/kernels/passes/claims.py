"""A hash table in shared memory of the pages that a call appends to.

A *claim* is one page that takes some of one sequence's new tokens. The claims of a bucket form a
linked list. If a call has more claims than fit, `page_checks` fills the table several times.
"""

from typing import NamedTuple

from ...language.arithmetic import int32, no_unroll
from ...language.declarations import Config, struct
from ...language.memory import Pointer, ptr
from ...language.threads import thread_index
from ...ptx.atomics import add_shared, exchange_shared, raise_shared
from ..common.tables import PageTable

NO_CLAIM = -1
_BUCKET_BITS = 10
CLAIMS_AT_ONCE = _BUCKETS = 1 << _BUCKET_BITS

# Two counts are followed by the first claim of each bucket, and then by an array for each field.
_TOTAL, _REFUSALS, _FIRSTS = range(3)
_WRITERS, _PLACES, _PAGES, _NEXTS, CLAIM_WORDS = (
    _FIRSTS + _BUCKETS + CLAIMS_AT_ONCE * i for i in range(5)
)


class Claim(NamedTuple):
    writer: int  # this sequence appends
    place: int  # its row of the block table lists the page here
    page: int


@struct
class Claims(NamedTuple):
    words: Pointer

    def start(self) -> None:
        if thread_index() < _FIRSTS:
            self.words[thread_index()] = 0

    def reserve(self, count: int) -> int:
        """Return the number of the first of so many claims."""
        return int32(add_shared(ptr(self.words, _TOTAL), count) if count else 0)

    def total(self) -> int:
        return self._word(_TOTAL)

    def write(self, config: Config, writer: int, place: int, count: int, at: int) -> None:
        """Empty the buckets, and write those of a sequence's claims that fall inside the table."""
        for bucket in range(thread_index(), int32(_BUCKETS), int32(config.threads)):
            self.words[_FIRSTS + bucket] = NO_CLAIM
        first, end = int32(max(at, 0)), int32(min(at + count, CLAIMS_AT_ONCE))
        for number in range(first, end):
            self.words[_WRITERS + number] = writer
            self.words[_PLACES + number] = place + number - at

    def link(self, config: Config, pages: PageTable, count: int) -> None:
        """Read the pages of the first `count` claims, and put each claim in its page's bucket."""
        end = int32(min(count, CLAIMS_AT_ONCE))
        for number in no_unroll(range(thread_index(), end, int32(config.threads))):
            page = pages.numbers.read(self._word(_WRITERS + number), self._word(_PLACES + number))
            if pages.exists(page):
                self.words[_PAGES + number] = page
                self.words[_NEXTS + number] = exchange_shared(self._bucket(page), number)

    def first(self, page: int) -> int:
        """Return the first claim in a page's bucket, which other pages may share."""
        return int32(int(self._bucket(page)[0]))

    def read(self, number: int) -> tuple[Claim, int]:
        """Return a claim, and the number of the next in its bucket."""
        writer, place = self._word(_WRITERS + number), self._word(_PLACES + number)
        return Claim(writer, place, self._word(_PAGES + number)), self._word(_NEXTS + number)

    def note_refusal(self) -> None:
        raise_shared(ptr(self.words, _REFUSALS), 1)

    def is_any_refused(self) -> bool:
        return self._word(_REFUSALS) != 0

    def _bucket(self, page: int) -> Pointer:
        """Hash by the golden ratio, since an allocator's pages often differ by a power of two."""
        return ptr(self.words, _FIRSTS + (page * 0x61C88647 >> 32 - _BUCKET_BITS & _BUCKETS - 1))

    def _word(self, index: int) -> int:
        return int32(int(self.words[index]))
