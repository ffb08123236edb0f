"""Lets several thread blocks share the heads of a GQA group, if the key tiles are too few.

Each block stores its part of dK and dV unrounded, and a small kernel adds them in a fixed order.
"""

from typing import NamedTuple

from ...language.arithmetic import divide, int32, unroll
from ...language.declarations import struct
from ...language.memory import Pointer, ptr
from ...language.threads import block_index, thread_index
from ...language.types import Int32, Registers, TotalPointer
from ...spec.backward import BackwardSpecialisation
from ..common.fragments import column_of, first_column_of_warp, index_of, row_of
from ..common.matrices import Tensor
from ..common.task import Task
from .finish import SumConfig


@struct
class KeySums(NamedTuple):
    """The parts of dK or of dV, as a contiguous (batch, keys, heads_kv x splits, columns) array."""

    data: TotalPointer
    keys: Int32
    parts: Int32  # this is heads_kv x splits

    def at(self, row: int, part: int, columns: int) -> Pointer:
        return ptr(self.data, (row * self.parts + part) * columns)

    def store(
        self, config: BackwardSpecialisation, x: Registers, task: Task, part: int, first_row: int
    ) -> None:
        """Write the warp's matrix `x`, which has `head_dim_v` columns."""
        start = task.sequence.q_start if config.varlen else task.batch * self.keys
        for i in unroll(range(x.size)):
            m, n, r, c = index_of(x, i)
            row = int32(first_row + row_of(m, r))
            column = first_column_of_warp(config) + column_of(n, c)
            if row < task.sequence.tokens and column < config.head_dim_v:
                self.at(start + row, part, config.head_dim_v)[column] = x[m, n, r, c]


class KeyGradient(NamedTuple):
    sums: KeySums
    gradient: Tensor
    rows: Int32  # this is batch x keys x heads_kv
    splits: Int32
    columns: Int32


def finish_key_gradient(config: SumConfig, work: KeyGradient) -> None:
    """Add up and round the parts of dK or of dV. Each warp takes one row."""
    number = block_index() * (config.threads // 32) + thread_index() // 32
    if number >= work.rows:
        return
    row, part = divide(number * work.splits, work.sums.parts)
    batch, key = divide(row, work.sums.keys)
    target = work.gradient.at(config.result, batch, key, divide(part, work.splits)[0])
    parts = work.sums.at(row, part, work.columns)
    for column in range(thread_index() % 32, work.columns, 32):
        total = config.total(0)
        for split in range(work.splits):
            total += parts[split * work.columns + column]
        target[column] = config.result.narrow(total)
