"""Adds a bias to a warp's scores, straight from global memory."""

from typing import Any, NamedTuple

from ...language.arithmetic import fma, int32, pinned, unroll
from ...language.declarations import struct
from ...language.memory import load_vector, ptr, reinterpret
from ...language.types import Int32, Real, Registers
from .fragments import column_of, index_of, row_of
from .tables import Table
from .task import Corner, Task


@struct
class Bias(NamedTuple):
    table: Table
    has_pairs: Int32  # each even key's value and the next are one aligned vector

    def add(self, config: Any, scores: Registers, factor: Real, task: Task, corner: Corner) -> None:
        """Replace each score by score * factor + bias. All paths must round that alike."""
        first_query, first_key = corner
        if not config.transposed and (self.has_pairs != 0) & (first_key % 2 == 0):
            if task.has_all_keys(config, corner):
                self._add_pairs(config, scores, factor, task, corner, True)
                return
            if task.sequence.end_key % 2 == 0:
                self._add_pairs(config, scores, factor, task, corner, False)
                return
        if config.transposed and (self.has_pairs != 0) & task.has_all_scores(config, corner):
            self._add_transposed(config, scores, factor, task, corner)
            return
        for i in unroll(range(scores.size)):
            m, n, r, c = at = index_of(scores, i)
            place = task.locate(config, first_query + row_of(m, r), first_key + column_of(n, c))
            bias = self.table.number(config.bias, int32(task.batch), *place)
            scores[at] = fma(scores[at], factor, config.real(bias))

    def _add_transposed(
        self, config: Any, scores: Registers, factor: Real, task: Task, corner: Corner
    ) -> None:
        """Add the bias to a whole block of transposed scores, with one address for each query."""
        key, token = corner[0] + row_of(0, 0), corner[1] + column_of(0, 0)
        first = self.table.at(task.batch, task.head, token, key)
        for i in unroll(range(scores.size)):
            m, n, r, c = at = index_of(scores, i)
            row = reinterpret(
                ptr(first, (8 * n + c) * self.table.token_stride), config.bias.storage
            )
            bias = config.real(config.bias.widen(row[16 * m + 8 * r]))
            scores[at] = pinned(fma(scores[at], factor, bias))

    def _add_pairs(
        self,
        config: Any,
        scores: Registers,
        factor: Real,
        task: Task,
        corner: Corner,
        is_whole: bool,
    ) -> None:
        """This takes half the loads. Keys past the end get the last pair's values."""
        key = int32(corner[1] + column_of(0, 0))
        last = int32(task.sequence.end_key - 2 - key)
        for m in unroll(range(scores.shape[0])):
            for r in unroll(range(2)):
                head, token = task.head_and_token(config, corner[0] + row_of(m, r))
                row = reinterpret(self.table.at(task.batch, head, token, 0), config.bias.storage)
                first = ptr(row, key)
                for n in unroll(range(scores.shape[1])):
                    offset = 8 * n if is_whole else min(int32(8 * n), last)
                    pair = load_vector(ptr(first, offset), 2)
                    for c in range(2):
                        bias = config.real(config.bias.widen(pair[c]))
                        scores[m, n, r, c] = fma(scores[m, n, r, c], factor, bias)
        for i in unroll(range(scores.size)):
            scores[index_of(scores, i)] = pinned(scores[index_of(scores, i)])
