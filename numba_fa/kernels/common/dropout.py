"""Dropout keeps no state: the seed and a weight's position decide whether it is kept.

So the forward and the backward pass agree, whatever their kernels and tiles. The random bits come
from Philox 2x32 (Salmon et al., 2011), a counter-based generator.

One call gives 16 bits to each of four weights: those whose tokens and keys differ only in bit 3.
A lane holds all four, in a transposed pass too, so the compiler makes the call once.
"""

from typing import Any, NamedTuple

from ...language.arithmetic import int32, unroll
from ...language.declarations import device, struct
from ...language.types import Int32Pointer, Real, Registers, Uint32
from ...spec.scalars import Scalars
from ...spec.specialisation import Specialisation
from .fragments import column_of, index_of, row_of
from .task import Corner, Task

_WORD = 0xFFFFFFFF
_MULTIPLIER, _KEY_STEP = 0xD256D193, 0x9E3779B9
# Standard Philox has 10 rounds. A head's bits are still correlated after 4, but not after 5.
_ROUNDS_PER_HEAD, _ROUNDS_PER_SCORE = 10, 6


@struct
class Dropout(NamedTuple):
    seed: Int32Pointer  # the seed has two words
    threshold: Uint32  # a weight is dropped if its 16 bits are below this
    gain: Real  # kept weights are multiplied by 1 / (1 - the dropout rate)

    def scale_dropped(
        self, config: Specialisation, x: Registers, factor: Real, task: Task, corner: Corner
    ) -> None:
        """Multiply each of a warp's weights by `factor` if it is dropped."""
        first_row, first_column = corner[0] + row_of(0, 0), corner[1] + column_of(0, 0)
        low, high = int(self.seed[0]) & _WORD, int(self.seed[1]) & _WORD
        low, high = _philox(low, high, task.batch, _ROUNDS_PER_HEAD)
        low, high = _philox(low, high, task.head, _ROUNDS_PER_HEAD)
        for i in unroll(range(x.size)):
            m, n, r, c = index_of(x, i)
            row = _without_bit_3(first_row, 16 * m + 8 * r, config.aligns_rows)
            column = _without_bit_3(first_column, 8 * n + c, config.block_alignment % 16 == 0)
            (token, word), (key, half) = (column, row) if config.transposed else (row, column)
            left, right = _philox((token ^ low) & _WORD, (key ^ high) & _WORD, 0, _ROUNDS_PER_SCORE)
            bits = (right if word else left) >> 16 * half & 0xFFFF
            x[m, n, r, c] *= factor if bits < self.threshold else config.real(1)


def dropout_params(seed: Any, scalars: Scalars) -> Dropout:
    """On the host, return the struct for a rate of dropout."""
    rate = scalars.dropout
    return Dropout(seed, round(rate * 2**16), 1 / (1 - rate) if rate < 1 else 0)


@device
def _without_bit_3(first: int, offset: int, is_aligned: bool) -> tuple[int, int]:
    """Return `first + offset` with bit 3 cleared, and that bit. If aligned, it is a constant."""
    if is_aligned:
        return int32(first + (offset & ~8)), offset >> 3 & 1
    return int32(first + offset & ~8), first + offset >> 3 & 1


@device
def _philox(left: int, right: int, key: int, rounds: int) -> tuple[int, int]:
    for round in unroll(range(rounds)):
        product = left * _MULTIPLIER
        left, right = (product >> 32 ^ right ^ key + round * _KEY_STEP) & _WORD, product & _WORD
    return left, right
