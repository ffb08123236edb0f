"""Merges attention over separate sets of keys, by an online softmax over the parts."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from ...language.arithmetic import (
    INFINITY,
    MINUS_INFINITY,
    divide,
    exp2,
    int32,
    no_unroll,
    reciprocal,
    unroll,
)
from ...language.declarations import device, struct
from ...language.memory import Pointer, load_vector, ptr, registers
from ...language.threads import block_count, block_index, from_lane_xor, thread_index
from ...language.types import Int32, Real, Registers, Repeated, When
from ...ptx.overlap import let_next_kernel_start, wait_for_previous_kernel
from ...spec.element import Element, Elements
from ..common.matrices import Tensor
from ..common.results import FIRST_COLUMN, LogSumExp, Partials
from ..common.scale import LOG2_E
from ..common.softmax import log_sum_exp
from ..common.tables import Table
from ..common.task_list import SPLIT_ENTRIES, TaskList

WIDTH = 4
"""Each thread takes this many columns of the output."""
_STATE = WIDTH + 2
_SPLITS_AT_ONCE = 4


@dataclass(frozen=True)
class MergeConfig(Elements):
    parts: int = 0
    lists_tasks: bool = False
    lse: Element = Element("float32")  # noqa: RUF009 - it is frozen
    threads: int = 128
    shared_bytes: int = 0


class Place(NamedTuple):
    batch: int
    head: int
    token: int


@struct
class MergeState(NamedTuple):
    """This is one row's state: some columns of O before its division by l, and then m and l."""

    config: MergeConfig
    scale: Real
    unit_weight: Real  # a score that equals m has added this much to l
    state: Registers

    def add(self, part: Pointer) -> None:
        old, new, one = self.state[WIDTH], part[WIDTH], self.config.total(1)
        peak = max(old, new)
        kept = one if old == peak else exp2((old - peak) * self.scale)
        weight = one if new == peak else exp2((new - peak) * self.scale)
        for i in unroll(range(_STATE)):
            self.state[i] = peak if i == WIDTH else self.state[i] * kept + part[i] * weight

    def add_across_lanes(self, bits: int) -> None:
        """Add the states of each 2^bits neighbouring lanes."""
        part = registers((_STATE,), self.config.total(0))
        for bit in no_unroll(range(int32(0), bits)):
            for i in unroll(range(_STATE)):
                part[i] = from_lane_xor(self.state[i], int32(1 << bit))
            self.add(ptr(part))

    def store(self, result: "Result", place: Place, first_column: int) -> None:
        peak, total = self.state[WIDTH], self.state[WIDTH + 1]
        batch, head, token = place
        factor = reciprocal(total)
        target = ptr(result.out.at(self.config.out_element, batch, token, head), first_column)
        for i in unroll(range(WIDTH)):
            if first_column + i < result.columns:
                value = self.state[i] * factor if total else total
                target[i] = self.config.out_element.narrow(value)
        if result.lse.tokens and first_column == 0:
            row = (batch * result.heads + head) * result.tokens + token
            result.lse.data[row] = log_sum_exp(
                self.config, peak, total / self.unit_weight, self.scale
            )


@struct
class Result(NamedTuple):
    out: Tensor
    lse: LogSumExp
    batch: Int32
    heads: Int32
    tokens: Int32
    columns: Int32
    share_bits: Int32  # a row's columns take 2^share_bits threads

    def rows(self) -> int:
        return self.batch * self.heads * self.tokens

    def place(self, row: int) -> Place:
        position, token = divmod(row, self.tokens)
        batch, head = divmod(position, self.heads)
        return Place(batch, head, token)

    def thread_share(self, number: int) -> tuple[int, int]:
        """Return the row and the first column of a thread's share."""
        return number >> self.share_bits, int32(WIDTH * (number & (1 << self.share_bits) - 1))


@device
def _empty_state(
    config: MergeConfig, scale: Real, unit_weight: Real, state: Registers
) -> MergeState:
    state[WIDTH] = MINUS_INFINITY
    return MergeState(config, config.total(scale), config.total(unit_weight), state)


class Splits(NamedTuple):
    partials: Partials
    listed: Annotated[TaskList, When(TaskList, "lists_tasks")]
    is_packed: Int32
    result: Result
    scale: Real
    unit_weight: Real


class SplitRows(NamedTuple):
    """These rows of the output belong to sequences of one length, which have as many splits."""

    first_batch: int
    sequences: int
    q_start: int
    tokens: int
    splits: int
    first_partial: int


def merge_splits(config: MergeConfig, work: Splits) -> None:
    """Merge the partial results that an attention kernel left for each split of the keys."""
    if config.lists_tasks:
        _merge_listed(config, work)
    else:
        rows = SplitRows(0, work.result.batch, 0, work.result.tokens, work.partials.splits, 0)
        _merge_rows(config, work, rows, block_index(), block_count())
    wait_for_previous_kernel()  # a block with no rows must not end before attention either
    let_next_kernel_start()


@device
def _merge_listed(config: MergeConfig, work: Splits) -> None:
    """Give a sequence the same number of blocks for each of its entries in the list.

    The list was finished before attention let this kernel start, so it can be read at once.
    """
    entries = work.listed.total(SPLIT_ENTRIES)
    each = max(divide(block_count(), max(entries, 1))[0], int32(1))
    number = block_index()
    while number < entries * each:
        entry, nth = divide(number, each)
        batch, piece = work.listed.split_entry(entry)
        sequence, tiles, splits, first_partial, _ = work.listed.record(batch)
        batch = 0 if work.is_packed else batch
        listed = SplitRows(batch, 1, sequence.q_start, sequence.tokens, splits, first_partial)
        _merge_rows(config, work, listed, piece * each + nth, tiles * splits * each)
        number = int32(number + block_count())


@device
def lane_bits(splits: int) -> int:
    """Return the log2 of how many lanes divide the splits of the same columns."""
    bits = 0
    for bit in unroll(range(5)):
        bits += _SPLITS_AT_ONCE << bit < splits
    return int32(bits)


@device
def _merge_rows(
    config: MergeConfig, work: Splits, rows: SplitRows, block: int, blocks: int
) -> None:
    """Do one block's part of some rows."""
    bits, per_split = lane_bits(rows.splits), int32(work.result.heads * rows.tokens)
    count = int32(rows.sequences * per_split)
    threads = count << work.result.share_bits << bits
    while block * config.threads < threads:
        number = block * config.threads + thread_index()
        row, first_column = work.result.thread_share(number >> bits)
        lane = int32(number & (1 << bits) - 1)
        exists = (row < count) & (first_column < work.result.columns)
        batch, row = divide(row, per_split) if not config.lists_tasks else (int32(0), int32(row))
        first_row = rows.first_partial + batch * rows.splits * per_split + row
        own = first_row + lane * per_split
        end = first_row + rows.splits * per_split if exists else 0

        sums = registers((_STATE,), config.total(0))
        merged = _empty_state(config, work.scale, work.unit_weight, sums)
        wait_for_previous_kernel()
        let_next_kernel_start()
        while own < end:
            _add_splits(merged, work.partials, range(own, end), per_split << bits, first_column)
            own += _SPLITS_AT_ONCE * per_split << bits
        merged.add_across_lanes(bits)
        if exists and lane == 0:
            head, token = divide(row, rows.tokens)
            place = Place(rows.first_batch + batch, head, rows.q_start + token)
            merged.store(work.result, place, first_column)
        block += blocks


@device
def _add_splits(
    merged: MergeState, partials: Partials, rows: range, step: int, column: int
) -> None:
    """Add a few of the partial results in `rows`. All their loads are in flight at once."""
    parts = registers((_SPLITS_AT_ONCE, _STATE), merged.config.total(0))
    for j in unroll(range(_SPLITS_AT_ONCE)):
        parts[j, WIDTH] = MINUS_INFINITY
        if rows.start + j * step < rows.stop:
            state = partials.at(rows.start + j * step)
            values = load_vector(ptr(state, FIRST_COLUMN + column), WIDTH) + load_vector(state, 2)
            for i in unroll(range(_STATE)):
                parts[j, i] = values[i]
    for j in unroll(range(_SPLITS_AT_ONCE)):
        merged.add(ptr(parts, j))


class Part(NamedTuple):
    """A part is one of the user's outputs and its lse. The output's last index is its column."""

    out: Table
    lse: Table


class Parts(NamedTuple):
    parts: Annotated[tuple[Part, ...], Repeated(Part, "parts")]
    result: Result


def merge_parts(config: MergeConfig, work: Parts) -> None:
    """Merge the user's outputs, weighting each by its lse."""
    result = work.result
    row, first_column = result.thread_share(block_index() * config.threads + thread_index())
    if row >= result.rows() or first_column >= result.columns:
        return
    batch, head, token = place = result.place(row)
    merged = _empty_state(config, LOG2_E, 1, registers((_STATE,), config.total(0)))
    state = registers((_STATE,), config.total(1))  # a part is normalised, so its l is 1
    for number in unroll(range(config.parts)):
        part = work.parts[number]
        state[WIDTH] = part.lse.number(config.lse, batch, head, token, 0)
        if abs(state[WIDTH]) != INFINITY:  # flash-attn marks a row that saw no key with +inf
            for i in unroll(range(WIDTH)):
                column = min(first_column + i, result.columns - 1)
                state[i] = part.out.number(config.out_element, batch, head, token, column)
            merged.add(ptr(state))
    merged.store(result, place, first_column)
