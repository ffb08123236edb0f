"""Which keys a query may see. Shared by all kernels."""

from typing import NamedTuple

from ..config import Specialisation
from ..language.arithmetic import MINUS_INFINITY, int32
from ..language.declarations import struct
from ..language.types import Int32, Registers
from .fragments import column_of, row_of


@struct
class Mask(NamedTuple):
    """The end of the keys, and a band between two diagonals.

    Causality is an upper diagonal. So is the right side of a window, and its left side a lower one.
    """

    keys: Int32
    upper: Int32  # if causal, query i sees the keys up to i + upper
    lower: Int32  # if windowed, it sees those from i + lower

    def start(self, config: Specialisation, query: int) -> int:
        """The first key that `query` sees. Like `end`, it never shrinks as `query` grows."""
        return int32(max(int32(query + self.lower), 0) if config.windowed else 0)

    def end(self, config: Specialisation, query: int) -> int:
        """One past the last key that `query` sees."""
        if config.causal:
            return min(int32(query + self.upper + 1), self.keys)
        return self.keys

    def apply(
        self, config: Specialisation, scores: Registers, first_query: int, first_key: int
    ) -> None:
        """Set hidden scores to -inf. The last two arguments locate the corner of the scores."""
        # In most blocks nothing is hidden.
        hides_late = int32(first_key + config.block_k) > self.end(config, first_query)
        last_query = first_query + 16 * scores.shape[0] - 1
        if not (hides_late or (config.windowed and first_key < self.start(config, last_query))):
            return
        for m in range(scores.shape[0]):
            for r in range(2):
                # Measuring from the lane's first column leaves comparisons with constants.
                query = first_query + row_of(m, r)
                start = int32(self.start(config, query) - first_key - column_of(0, 0))
                end = int32(self.end(config, query) - first_key - column_of(0, 0))
                for n in range(scores.shape[1]):
                    for c in range(2):
                        if (8 * n + c >= end) | (config.windowed & (8 * n + c < start)):
                            scores[m, n, r, c] = MINUS_INFINITY


def band_mask(queries: int, keys: int, diagonal: int, left: int | None, right: int | None) -> Mask:
    """On the host: query i sees from `left` keys before key i + diagonal to `right` after it."""
    upper = keys if right is None else min(diagonal + right, keys)
    return Mask(keys, upper, -queries if left is None else max(diagonal - left, -queries))
