"""These small kernels turn sums and row statistics into the last gradients."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ...language.arithmetic import MINUS_INFINITY, ZERO, exp2, fma, int32, multiply, unroll
from ...language.declarations import device
from ...language.memory import ptr, registers, reinterpret
from ...language.threads import block_index, shared_memory, sync_block, thread_index
from ...language.types import BytePointer, Int32, Int64, Real
from ...spec.backward import BackwardSpecialisation
from ...spec.element import Element, Elements
from ..common.fragments import butterfly_sum
from ..common.gate import Gate
from ..common.matrices import Tensor
from ..common.overlap import follow_previous_kernel
from ..common.scale import Scale
from ..common.shuffled_store import store_rows
from ..common.tables import Table
from .notes import BASE, DELTA, RESIDUE, SHIFT, RowStats, minus_base
from .query_sums import QuerySums
from .tasks import Tasks, held_span, initial_gradient


class QueryGradient(NamedTuple):
    sums: QuerySums
    dq: Tensor
    scale: Real
    tasks: Tasks
    notes: RowStats
    gate: Gate


def finish_dq(config: BackwardSpecialisation, work: QueryGradient) -> None:
    """Scale and round dQ's sums. Each warp takes 16 rows."""
    follow_previous_kernel()
    if block_index() == 0 and thread_index() == 0:
        work.gate.shut()
    task = work.tasks.find(config, block_index())
    token = int32(task.first_query + thread_index() // 32 * 16)
    if token >= task.sequence.tokens:
        return
    row, scale = work.notes.row(config, task, token), work.scale + initial_gradient(task)
    dq = registers((1, config.out_tiles, 2, 2), ZERO)
    for n in unroll(range(config.head_dim // 8)):
        for i in unroll(range(4)):
            dq[0, n, i // 2, i % 2] = work.sums.at(config, row, n, i)[0] * scale
    store_rows(config, work.dq.rows(config.element, held_span(config, task)), token, dq)


@dataclass(frozen=True)
class SumConfig(Elements):
    result: Element
    threads: int = 128
    shared_bytes: int = 0


class Sizes(NamedTuple):
    batch: Int64
    heads: Int64
    tokens: Int64
    keys: Int64


class BiasGradient(NamedTuple):
    sums: Table
    dbias: BytePointer  # the array is contiguous
    shape: Sizes  # this is dbias's shape
    terms: Sizes  # along each axis, this many sums make one value of dbias
    lanes: Int32  # 1 or 32 lanes share a value


def finish_dbias(config: SumConfig, work: BiasGradient) -> None:
    """Add up the sums of dS that belong to each value of the bias, and round them."""
    number, lane = block_index() * config.threads + thread_index(), 0
    if work.lanes > 1:
        number, lane = divmod(number, 32)
    exists = number < _count(work.shape)
    total = config.total(0)
    if _count(work.terms) == 1:  # the sums lie as dbias does, which saves the divisions
        total += reinterpret(work.sums.data, config.total)[number] if exists else total
    else:
        sums = Table(work.sums.at(*_place(number, work.shape)), *work.sums[1:])
        for term in range(lane, _count(work.terms) if exists else 0, work.lanes):
            total += reinterpret(sums.at(*_place(term, work.terms)), config.total)[0]
    if work.lanes > 1:
        total = butterfly_sum(total, 5)
    if exists and lane == 0:
        reinterpret(work.dbias, config.result.storage)[number] = config.result.narrow(total)


class SinkGradient(NamedTuple):
    sinks: Table
    dsinks: BytePointer
    scale: Scale
    notes: RowStats
    rows: Int64  # each head has this many padded rows


def finish_dsinks(config: BackwardSpecialisation, work: SinkGradient) -> None:
    """Write a head's dsinks per block. A sink is a key whose value is 0, so dS = P (0 - delta).

    All rows' terms go into one sum, and mostly cancel. So P is computed in the type of that sum.
    """
    head, total = block_index(), config.total(0)
    element: Any = config.sinks
    sink = multiply(config.real(work.sinks.number(element, 0, head, 0, 0)), work.scale.per_logit)
    first = head * work.notes.head_rows
    for row in range(first + thread_index(), first + work.rows, config.threads):
        delta = work.notes.at(config, row, DELTA)[0]
        if delta != ZERO:  # this skips the rows that only pad a sequence
            base, shift = work.notes.at(config, row, BASE)[0], work.notes.at(config, row, SHIFT)[0]
            is_keyless = shift == MINUS_INFINITY  # then the sink has all the weight
            shift += ZERO if config.refines else work.notes.at(config, row, RESIDUE)[0]
            excess = config.total(minus_base(sink, base) if base else sink)
            weight = exp2(fma(excess, config.total(work.scale.magnitude), config.total(shift)))
            total -= delta if is_keyless else weight * delta
    by_warp = shared_memory(config.total)
    total = butterfly_sum(total, 5)
    if thread_index() % 32 == 0:
        by_warp[thread_index() // 32] = total
    sync_block()  # every warp has written its sum
    if thread_index() == 0:
        for warp in range(1, config.warps):
            total += by_warp[warp]
        result = reinterpret(work.dsinks, element.storage)
        ptr(result, head)[0] = element.narrow(total)


@device
def _count(sizes: Sizes) -> int:
    return sizes.batch * sizes.heads * sizes.tokens * sizes.keys


@device
def _place(number: int, sizes: Sizes) -> tuple[int, int, int, int]:
    number, key = divmod(number, sizes.keys)
    number, token = divmod(number, sizes.tokens)
    batch, head = divmod(number, sizes.heads)
    return batch, head, token, key
