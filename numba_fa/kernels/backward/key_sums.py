"""Lets several thread blocks share the queries of a tile of keys.

Each block stores its part of dK and dV unrounded, and a small kernel adds them in a fixed order.
"""

from typing import NamedTuple

from ...language.arithmetic import divide, int32, unroll
from ...language.declarations import device, struct
from ...language.memory import Pointer, load_vector, ptr, registers, store_vector
from ...language.threads import block_index, thread_index
from ...language.types import Int32, Registers, TotalPointer
from ...spec.backward import BackwardSpecialisation
from ..common.fragments import column_of, first_column_of_warp, row_of
from ..common.matrices import Tensor
from ..common.overlap import follow_previous_kernel
from ..common.task import Task
from .finish import SumConfig

VECTOR = 4  # a thread adds up so many columns


@struct
class KeySums(NamedTuple):
    """The parts of dK or of dV, as a contiguous (batch, keys, heads_kv x splits, width) array."""

    data: TotalPointer
    keys: Int32
    parts: Int32  # this is heads_kv x splits
    width: Int32  # this is the gradient's, rounded up to whole vectors

    def at(self, row: int, part: int) -> Pointer:
        return ptr(self.data, (row * self.parts + part) * self.width)

    def store(
        self, config: BackwardSpecialisation, x: Registers, task: Task, part: int, first_row: int
    ) -> None:
        """Write the warp's matrix `x`."""
        start = task.sequence.q_start if config.varlen else task.batch * self.keys
        first_column = int32(first_column_of_warp(config) + column_of(0, 0))
        for m in unroll(range(x.shape[0])):
            for r in unroll(range(2)):
                row = int32(first_row + row_of(m, r))
                target = ptr(self.at(start + row, part), first_column)
                columns = int32(self.width - first_column if row < task.sequence.tokens else 0)
                for n in unroll(range(x.shape[1])):
                    if 8 * n < columns:
                        store_vector(ptr(target, 8 * n), (x[m, n, r, 0], x[m, n, r, 1]))


class KeyGradient(NamedTuple):
    sums: KeySums
    gradient: Tensor
    columns: Int32
    vectors: Int32  # the whole gradient has so many


class KeyGradients(NamedTuple):
    dk: KeyGradient
    dv: KeyGradient
    splits: Int32


def finish_key_gradients(config: SumConfig, work: KeyGradients) -> None:
    """Add up and round the parts of dK and of dV."""
    follow_previous_kernel()
    number = block_index() * config.threads + thread_index()
    if number < work.dk.vectors:
        _finish_vector(config, work.dk, work.splits, number)
    elif number - work.dk.vectors < work.dv.vectors:
        _finish_vector(config, work.dv, work.splits, number - work.dk.vectors)


@device
def _finish_vector(config: SumConfig, work: KeyGradient, splits: int, number: int) -> None:
    sums = work.sums
    number, vector = divide(number, sums.width // VECTOR)
    row, head = divide(number, divide(sums.parts, splits)[0])
    totals, column = registers((VECTOR,), config.total(0)), int32(VECTOR * vector)
    for part in range(int32(head * splits), int32((head + 1) * splits)):
        values = load_vector(ptr(sums.at(row, part), column), VECTOR)
        for i in unroll(range(VECTOR)):
            totals[i] += values[i]
    target = ptr(work.gradient.at(config.result, *divide(row, sums.keys), head), column)
    for i in unroll(range(VECTOR)):
        if column + i < work.columns:
            target[i] = config.result.narrow(totals[i])
