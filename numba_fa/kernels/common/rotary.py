"""Rotary position embedding turns pairs of a row's columns by angles that its position gives."""

from typing import Any, NamedTuple

from ...language.arithmetic import fma, int32, multiply, unroll
from ...language.declarations import struct
from ...language.memory import registers
from ...language.threads import thread_index
from ...language.types import Int32, Real
from ...spec.specialisation import Specialisation
from .fragments import repeats_scores
from .tables import Table
from .task import Task

_ROWS_AT_ONCE = 8  # their angles are all fetched before the first is used


@struct
class Rotary(NamedTuple):
    cos: Table  # the last two axes are the position and the pair
    sin: Table
    pairs: Int32  # any later columns stay as they are
    interleaved: Int32  # a pair is two neighbours, and not one column from each half

    def columns(self, pair: int) -> tuple[int, int]:
        first = int32(pair << self.interleaved)
        return first, int32(first + (1 if self.interleaved else self.pairs))

    def angle(self, config: Any, position: int, pair: int) -> tuple[Real, Real]:
        """Return a cosine and a sine."""
        cos = self.cos.number(config.rotary, 0, 0, position, pair)
        return config.real(cos), config.real(self.sin.number(config.rotary, 0, 0, position, pair))

    def turn(self, x: Real, y: Real, cos: Real, sin: Real) -> tuple[Real, Real]:
        return fma(x, cos, -multiply(y, sin)), fma(y, cos, multiply(x, sin))

    def rotate_queries(
        self, config: Specialisation, tile: Any, tile_row: int, task: Task, first_query: int
    ) -> None:
        """Rotate the warp's rows of Q in shared memory, each at its diagonal key's position."""
        if repeats_scores(config):
            return
        angles = registers((_ROWS_AT_ONCE, 2), config.real(0))
        for first in range(0, min(config.warp_rows, task.queries() - first_query), _ROWS_AT_ONCE):
            for pair in range(thread_index() % 32, self.pairs, 32):
                for i in unroll(range(_ROWS_AT_ONCE)):
                    _, token = task.head_and_token(config, first_query + first + i)
                    position = max(int32(token + task.sequence.diagonal), int32(0))
                    angles[i, 0], angles[i, 1] = self.angle(config, position, pair)
                left, right = self.columns(pair)
                for i in unroll(range(_ROWS_AT_ONCE)):
                    row = int32(tile_row + first + i)
                    x, y = tile.read(row, left), tile.read(row, right)
                    x, y = self.turn(x, y, angles[i, 0], angles[i, 1])
                    tile.write(row, left, x)
                    tile.write(row, right, y)
