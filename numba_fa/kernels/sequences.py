"""Finds a sequence's rows: in a batch of equal ones, in a packed batch, or in a cache.

Lengths that live on the device may be garbage, so each is clamped to what the arrays hold.
"""

from typing import Annotated, NamedTuple

from ..config import Variant
from ..language.arithmetic import int32
from ..language.declarations import struct
from ..language.types import Int32, When
from .tables import Integers, clamp
from .task import Sequence


@struct
class Packing(NamedTuple):
    """Sequences that follow one another along the token axis."""

    starts: Integers  # one more than `batch_size`
    batch_size: Int32
    total: Int32

    def start(self, batch: int) -> int:
        """The tokens after the last sequence count as one more."""
        if batch > self.batch_size:
            return self.total
        return clamp(self.starts.read(batch, 0), 0, self.total)

    def extent(self, batch: int, longest: int) -> tuple[int, int]:
        start = self.start(batch)
        return start, clamp(self.start(batch + 1) - start, 0, longest)

    def find_tile(self, tile: int, rows: int) -> tuple[int, int]:
        """The sequence and the first token of a tile of `rows` tokens.

        Sequence b gets the tiles from start // rows + b on. That is enough for each, at most one
        too many, and needs no sum over the others' lengths.
        """
        low, high = int32(0), self.batch_size
        while low < high:
            middle = int32(high - (high - low) // 2)
            if self.start(middle) // rows + middle <= tile:
                low = middle
            else:
                high = int32(middle - 1)
        return low, int32(max(tile - low - self.start(low) // rows, 0) * rows)


class CacheLengths(NamedTuple):
    before: Integers
    appended: Int32


@struct
class Sequences(NamedTuple):
    tokens: Int32  # the most that a sequence has in Q
    keys: Int32  # likewise
    diagonal: Int32  # of such a sequence
    top_left: Int32
    key_range: Annotated[Integers, When(Integers, "has_key_range")]
    cache: Annotated[CacheLengths, When(CacheLengths, "cached")]
    q_packing: Annotated[Packing, When(Packing, "varlen")]
    k_packing: Annotated[Packing, When(Packing, "varlen")]

    def whole(self) -> Sequence:
        return Sequence(0, 0, self.tokens, 0, self.keys, self.diagonal)

    def find(self, config: Variant, batch: int) -> Sequence:
        q_start, k_start, tokens, first_key, keys, diagonal = self.whole()
        if config.varlen:
            if batch < self.q_packing.batch_size:
                q_start, tokens = self.q_packing.extent(batch, self.tokens)
                k_start, keys = self.k_packing.extent(batch, self.keys)
            else:  # what is left over sees no key
                q_start, tokens = self.q_packing.extent(batch, self.q_packing.total)
                keys = int32(0)
        if config.cached:
            before = clamp(self.cache.before.read(batch, 0), 0, keys)
            keys = int32(min(before + self.cache.appended, keys))
        if config.varlen or config.cached:
            diagonal = int32(0 if self.top_left else keys - tokens)
        if config.has_key_range and not config.transposed:
            first_key, keys = self.real_keys(batch, keys)
        return Sequence(int32(q_start), int32(k_start), tokens, int32(first_key), keys, diagonal)

    def real_keys(self, batch: int, keys: int) -> tuple[int, int]:
        """The first of a padded sequence's `keys`, and one past the last."""
        first, end = self.key_range.read(batch, 0), self.key_range.read(batch, 1)
        return clamp(first, 0, keys), clamp(end, 0, keys)
