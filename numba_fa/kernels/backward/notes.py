"""The few numbers that the backward pass needs of each query, and the kernel that prepares them."""

from typing import Annotated, NamedTuple

import numpy as np

from ...config import BackwardSpecialisation, Variant
from ...language.arithmetic import MINUS_INFINITY, divide, int32, unroll
from ...language.declarations import device, struct
from ...language.memory import Pointer, ptr, registers
from ...language.threads import block_index, from_lane_xor, thread_index
from ...language.types import Int32, Int64, Real, RealPointer, When
from ...ptx.ampere import load_global_chunk
from ..matrices import StridedMatrix, Tensor
from ..scale import LOG2_E
from ..tables import Table
from ..task import Task
from .query_sums import QuerySums
from .tasks import Tasks, held_span

SHIFT = 0
"""-lse, in base 2 unless the config `scales_first`. Adding it to a score gives its log weight."""
DELTA = 1
"""The sum over the row of P dP, which equals dO . O; less the gradient of the row's lse."""
RESIDUE = 2
"""If the config `refines`: what float32 lost of the lse, in base 2."""


@struct
class Notes(NamedTuple):
    """They have a *padded row* for each query of each head.

    A sequence starts on a multiple of `unit` rows and is filled up with zeros. So a block of them
    can be copied whole, and never holds another sequence's.
    """

    data: RealPointer
    head_rows: Int64
    sequence_rows: Int64  # unless the sequences are packed
    unit: Int32

    def row(self, config: Variant, task: Task, token: int) -> int:
        if config.varlen:  # as `Packing.find_tile` numbers the tiles
            start = task.sequence.k_start if config.transposed else task.sequence.q_start
            first = (divide(start, self.unit)[0] + task.batch) * self.unit
        else:
            first = task.batch * self.sequence_rows
        return task.head * self.head_rows + first + token

    def at(self, config: BackwardSpecialisation, row: int, note: int) -> Pointer:
        return note_at(config, self.data, row, note)


@device
def note_at(config: BackwardSpecialisation, notes: Pointer, row: int, note: int) -> Pointer:
    """Two rows' notes are interleaved, since a lane has two neighbouring columns."""
    return ptr(notes, (row >> 1) * 2 * config.notes + 2 * note + (row & 1))


@device
def log_weight_of(config: BackwardSpecialisation, logit: Real, shift: Real) -> Real:
    """In base 2, of a score at its true size."""
    if config.scales_first:
        return (logit + shift) * config.real(LOG2_E)
    return logit * config.real(LOG2_E) + shift


class Preparation(NamedTuple):
    dout: Tensor
    out: Tensor
    lse: Table
    dlse: Table
    has_dlse: Int32
    tasks: Tasks
    notes: Notes
    query_sums: Annotated[QuerySums, When(QuerySums, "clears_dq")]


def prepare(config: BackwardSpecialisation, work: Preparation) -> None:
    """A block takes `unit` padded rows, and eight lanes share each."""
    task = work.tasks.find(config, block_index())
    span = held_span(config, task)
    dout, out = work.dout.rows(span), work.out.rows(span)
    first_row = work.notes.row(config, task, task.first_query)
    for i in unroll(range(0, config.block_q, config.threads // 8)):
        place = int32(i + thread_index() // 8)
        token = int32(task.first_query + place)
        delta = _dot(config, dout, out, token)
        if task.sequence.end_key == 0:  # after the last packed sequence, dO may hold anything
            delta = config.total(0)
        shift = config.real(0)
        if token < span.tokens:
            where = task.batch, task.head, span.start + token, 0
            lse = config.real(work.lse.number(config.lse, *where))
            if work.has_dlse:
                delta -= work.dlse.number(config.lse, *where)
            if lse == MINUS_INFINITY:  # no key is seen, and all weights are 0
                delta = config.total(0)
            else:
                shift = -lse if config.scales_first else -lse * config.real(LOG2_E)
        note = thread_index() % 8
        if note < config.notes:
            value = shift if note == SHIFT else config.real(delta if note == DELTA else 0)
            work.notes.at(config, first_row + place, note)[0] = value
    if config.clears_dq:
        work.query_sums.clear(config, first_row)


@device
def _dot(config: BackwardSpecialisation, a: StridedMatrix, b: StridedMatrix, row: int) -> Real:
    """Of a row of each, or 0 past their end."""
    total, lane = config.total(0), thread_index() % 8
    if config.moves_chunks:
        x, y = registers((4,), np.uint32(0)), registers((4,), np.uint32(0))
        for first in unroll(range(0, config.head_dim_v, 64)):
            exists = (row < a.rows) & (first + 8 * lane < config.head_dim_v)
            load_global_chunk(ptr(x), a.at(row, first + 8 * lane), exists)
            load_global_chunk(ptr(y), b.at(row, first + 8 * lane), exists)
            for i in unroll(range(8)):
                left, right = (int(x[i // 2]) >> i % 2 * 16, int(y[i // 2]) >> i % 2 * 16)
                total += _widen(config, left) * _widen(config, right)
    elif row < a.rows:
        for column in range(lane, config.head_dim_v, 8):
            left = config.total(config.from_element(a.at(row, column)[0]))
            total += left * config.from_element(b.at(row, column)[0])
    for bit in unroll(range(3)):
        total += from_lane_xor(total, 1 << bit)
    return total


@device
def _widen(config: BackwardSpecialisation, bits: int) -> Real:
    return config.from_element(np.uint16(bits & 0xFFFF))
