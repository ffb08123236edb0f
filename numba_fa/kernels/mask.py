"""Which keys a query may see. Shared by all kernels."""

from typing import NamedTuple

from ..config import Specialisation
from ..language.arithmetic import MINUS_INFINITY, int32
from ..language.declarations import struct
from ..language.types import Int32, Registers
from .fragments import column_of, row_of


@struct
class Mask(NamedTuple):
    """The end of the keys, and causality."""

    keys: Int32
    diagonal: Int32  # if causal, query i sees the keys up to i + diagonal

    def end(self, config: Specialisation, query: int) -> int:
        """One past the last key that `query` sees. It never shrinks as `query` grows."""
        if config.causal:
            return min(int32(query + self.diagonal + 1), self.keys)
        return self.keys

    def apply(
        self, config: Specialisation, scores: Registers, first_query: int, first_key: int
    ) -> None:
        """Set hidden scores to -inf. The last two arguments locate the corner of the scores."""
        if int32(first_key + config.block_k) <= self.end(config, first_query):
            return  # nothing is hidden, as in most blocks
        for m in range(scores.shape[0]):
            for r in range(2):
                # Measuring from the lane's first column leaves comparisons with constants.
                end = self.end(config, first_query + row_of(m, r))
                visible = int32(end - first_key - column_of(0, 0))
                for n in range(scores.shape[1]):
                    for c in range(2):
                        if 8 * n + c >= visible:
                            scores[m, n, r, c] = MINUS_INFINITY
