"""Defines the statistics that the backward pass needs of each query, and prepares them."""

from typing import Annotated, NamedTuple

import numpy as np

from ...language.arithmetic import (
    INFINITY,
    MINUS_INFINITY,
    ZERO,
    as_float,
    divide,
    int32,
    no_unroll,
    unroll,
)
from ...language.declarations import device, struct
from ...language.memory import Pointer, ptr, registers, reinterpret
from ...language.threads import any_lane, block_index, thread_index
from ...language.types import Int32, Int32Pointer, Int64, Real, RealPointer, Registers, When
from ...ptx.ampere import load_global_chunk
from ...ptx.chunks import Chunk
from ...spec.backward import BackwardSpecialisation, Helper
from ...spec.element import Element
from ...spec.features import Features
from ..common.fragments import Index, butterfly_sum, column_of
from ..common.gate import Gate
from ..common.matrices import StridedMatrix, Tensor
from ..common.overlap import follow_previous_kernel
from ..common.scale import LOG2_E
from ..common.tables import Table
from ..common.task import Span, Task
from .query_sums import QuerySums
from .tasks import Tasks, held_span

# The lse is split over three statistics: P = exp2((S - BASE) scale + SHIFT + RESIDUE).
SHIFT = 0
"""This is usually -lse in base 2, so that one instruction scales a score and shifts it.

It is -inf for a query that sees no key.
"""
DELTA = 1
"""This is the row's sum of P dP, which equals dO . O, minus the gradient of the row's lse."""
BASE = 2
"""This is usually 0. It holds the lse if the config `refines`, and in a *rare* unit of rows.

A unit is rare if an lse in it is huge, or if a query in it sees no key and no gate can say so.
Then `SHIFT` is 0, so any one row's `SHIFT` tells whether its unit is rare. A query pass that
`finds_row_max` replaces the lse by the row's largest unscaled score.
"""
RESIDUE = 3
"""This brings the sum of a row's weights from its `BASE` to 1, as the query pass finds it.

If the config `refines`, it is stored in the place of `SHIFT`.
"""

_HUGE_LSE = np.float32(512)  # from here on, the fused multiply-add's error would show in 16 bits


@struct
class RowStats(NamedTuple):
    """The statistics have a *padded row* for each query of each head.

    A sequence starts on a multiple of `unit` rows and is padded with zeros. So a block of rows can
    be copied whole, and never holds another sequence's rows.
    """

    data: RealPointer
    rare: RealPointer  # unless the config `refines`, `BASE` and `RESIDUE` are read from here
    head_rows: Int64
    sequence_rows: Int64  # this is unused if the sequences are packed
    unit: Int32

    def row(self, config: Features, task: Task, token: int) -> int:
        if config.varlen:  # this matches how `Packing.find` numbers the tiles
            start = task.sequence.k_start if config.transposed else task.sequence.q_start
            first = (divide(start, self.unit)[0] + task.batch) * self.unit
        else:
            first = task.batch * self.sequence_rows
        return task.head * self.head_rows + first + token

    def at(self, config: BackwardSpecialisation, row: int, stat: int) -> Pointer:
        if stat >= BASE and not config.refines:
            return ptr(self.rare, 2 * row + stat - BASE)
        return stat_at(config, self.data, row, SHIFT if stat == RESIDUE else stat)


@device
def stat_at(config: BackwardSpecialisation, stats: Pointer, row: int, stat: int) -> Pointer:
    """Return a statistic's address. Each two rows are interleaved, as a lane has two columns."""
    return ptr(stats, (row >> 1) * 2 * config.notes + 2 * stat + (row & 1))


class Block(NamedTuple):
    """A block is the part of the scores that one step computes."""

    task: Task
    column: int
    stats: Pointer  # in a transposed pass, these are the statistics of its columns
    is_rare: bool  # some of its queries may have a `BASE`, or see no key


@device
def stat_of(
    config: BackwardSpecialisation, block: Block, rows: Registers, at: Index, stat: int
) -> Real:
    """Return a statistic of one score's query. The query pass finds it in the registers `rows`."""
    m, n, r, c = at
    if config.transposed:  # two steps make the second offset a constant
        lanes = ptr(block.stats, int32(column_of(0, 0) * config.notes))
        return stat_at(config, lanes, 8 * n + c, stat)[0]
    return rows[m, r, stat]


@device
def minus_base(score: Real, base: Real) -> Real:
    """Return score - base, but at most 0, so that the rounding of a huge base overflows nothing."""
    return ZERO if score > base else score - base


class Preparation(NamedTuple):
    q: Tensor
    dout: Tensor
    out: Tensor
    lse: Table
    dlse: Table
    has_dlse: Int32
    sinks: Annotated[Table, When(Table, "sinks")]
    tasks: Tasks
    notes: RowStats
    gate: Gate  # a huge lse opens it, and so does a NaN in a query that sees no key
    query_sums: Annotated[QuerySums, When(QuerySums, "clears_dq")]
    counter: Int32Pointer  # persistent blocks count their tasks here


def prepare(config: Helper, work: Preparation) -> None:
    """Write the row statistics. A block takes `unit` padded rows, and eight lanes share each."""
    follow_previous_kernel()
    if block_index() == 0 and thread_index() == 0:
        work.counter[0] = 0
    task = work.tasks.find(config, block_index())
    if config.checks_in_tasks:
        work.tasks.sequences.report(task, task.sequence.fault)
    if config.clears_dq:
        work.query_sums.clear(config, work.notes.row(config, task, task.first_query))
    span, deltas = held_span(config, task), registers((config.row_rounds,), config.total(0))
    dout, out = work.dout.rows(config.element, span), work.out.rows(config.element, span)
    for i in unroll(range(config.row_rounds)):  # all of these loads are in flight together
        token = _own_token(config, task, i)
        deltas[i] = _dot(config, dout, out, token)
    has_huge, has_keyless = _scan_lses(config, work, task)
    if has_huge:
        work.gate.open()
    uses_bases = config.refines or has_huge or (has_keyless and not work.gate.can_shut)
    for i in unroll(range(config.row_rounds)):
        token = _own_token(config, task, i)
        _write_stats(config, work, task, token, deltas[i], uses_bases, has_keyless)


@device
def _own_token(config: BackwardSpecialisation, task: Task, round: int) -> int:
    return int32(task.first_query + round * (config.threads // 8) + thread_index() // 8)


@device
def _write_stats(
    config: BackwardSpecialisation,
    work: Preparation,
    task: Task,
    token: int,
    delta: Real,
    uses_bases: bool,
    has_keyless: bool,
) -> None:
    """Write the statistics of a row, which eight threads share."""
    span = held_span(config, task)
    if task.sequence.end_key == 0:  # after the last packed sequence, dO may hold anything
        delta = config.total(0)
    has_nan = has_keyless and _is_keyless_with_nan(config, work, span, token, delta)
    if has_nan:
        work.gate.open()
    shift = base = config.real(0)
    if token < span.tokens:
        where = task.batch, task.head, span.start + token, 0
        lse = config.real(work.lse.number(config.lse, *where))
        if abs(lse) == INFINITY or (has_nan and _equals_sink(config, work, task, lse)):
            shift, delta = config.real(MINUS_INFINITY), config.total(0)
        elif uses_bases:
            base = lse
        else:
            shift = -lse * config.real(LOG2_E)
        if work.has_dlse and abs(lse) != INFINITY:
            delta -= work.dlse.number(config.lse, *where)
    stat = thread_index() % 8
    if stat <= (BASE if config.refines else RESIDUE):
        value = shift if stat == SHIFT else config.real(delta) if stat == DELTA else base
        value = config.real(0) if stat == RESIDUE else value
        work.notes.at(config, work.notes.row(config, task, token), stat)[0] = value


@device
def _scan_lses(config: BackwardSpecialisation, work: Preparation, task: Task) -> tuple[bool, bool]:
    """Return whether the task has a huge lse, and whether it may have a query with no key."""
    is_huge = is_keyless = False
    for first in unroll(range(0, config.block_q, 32)):
        token = task.first_query + min(first + thread_index() % 32, config.block_q - 1)
        if token < task.sequence.tokens:
            where = task.batch, task.head, task.sequence.q_start + token, 0
            lse = config.real(work.lse.number(config.lse, *where))
            is_huge |= _HUGE_LSE <= abs(lse) < INFINITY
            is_keyless |= abs(lse) == INFINITY or _equals_sink(config, work, task, lse)
    return any_lane(is_huge), any_lane(is_keyless)


@device
def _is_keyless_with_nan(
    config: BackwardSpecialisation, work: Preparation, span: Span, token: int, delta: Real
) -> bool:
    """Return whether a row's output is all zeros although its q or dO is not finite.

    Only such a row needs clearing. With a sink, a row whose weights are merely tiny must keep them.
    """
    is_blank = not _magnitude(config, work.out.rows(config.element, span), token) > 0
    q = work.q.rows(config.element, span)
    return is_blank & (not _magnitude(config.qk, q, token) + abs(delta) < INFINITY)


@device
def _equals_sink(config: BackwardSpecialisation, work: Preparation, task: Task, lse: Real) -> bool:
    """Return whether an lse equals the head's sink, as it does if the query sees no key."""
    if config.sinks:
        sink = config.real(work.sinks.number(config.sinks, 0, task.head, 0, 0))
        return bool(abs(lse - sink) <= lse_rounding(lse))
    return False


@device
def lse_rounding(lse: Real) -> Real:
    """Return how far an lse may be from its true value."""
    return (abs(lse) + np.float32(16)) * np.float32(2**-22)


@device
def _dot(config: BackwardSpecialisation, a: StridedMatrix, b: StridedMatrix, row: int) -> Real:
    """Return the dot product of a row of `a` and the same row of `b`, or 0 past their end."""
    total, lane = config.total(0), thread_index() % 8
    if config.moves_chunks:
        x, y = registers((4,), np.uint32(0)), registers((4,), np.uint32(0))
        values = config.element.chunk_values
        for first in unroll(range(0, config.head_dim_v, 8 * values)):
            column = first + values * lane
            exists = (row < a.rows) & (column < config.head_dim_v)
            load_global_chunk(ptr(x), reinterpret(a.at(row, column), Chunk), exists)
            load_global_chunk(ptr(y), reinterpret(b.at(row, column), Chunk), exists)
            for i in unroll(range(values)):
                total += config.total(_unpack(a.element, x, i)) * _unpack(b.element, y, i)
    elif row < a.rows:
        for column in range(lane, config.head_dim_v, 8):
            left = config.total(a.element.widen(a.at(row, column)[0]))
            total += left * b.element.widen(b.at(row, column)[0])
    return butterfly_sum(total, 3)


@device
def _magnitude(config: BackwardSpecialisation, matrix: StridedMatrix, row: int) -> Real:
    """Return the sum of a row's absolute values. This seldom runs, so it favours few registers."""
    total = config.total(0)
    columns = config.head_dim_v if row < matrix.rows else 0
    for column in no_unroll(range(thread_index() % 8, columns, 8)):
        total += abs(matrix.element.widen(matrix.at(row, column)[0]))
    return butterfly_sum(total, 3)


@device
def _unpack(element: Element, words: Registers, i: int) -> Real:
    """Return value `i` of the chunk that four registers hold."""
    if not element.is_operand:
        return as_float(words[i])
    bits, per_word = 8 * element.bytes, element.chunk_values // 4
    word = int(words[i // per_word]) >> i % per_word * bits
    return element.widen(element.storage(word & (1 << bits) - 1))
