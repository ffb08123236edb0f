"""Merges the partial results that an attention kernel leaves for each split of the keys."""

from typing import Annotated, NamedTuple

from ...language.arithmetic import (
    MINUS_INFINITY,
    divide,
    int32,
    unroll,
)
from ...language.declarations import device
from ...language.memory import load_vector, ptr, registers
from ...language.threads import block_count, block_index, thread_index
from ...language.types import Int32, Real, When
from ..common.overlap import follow_previous_kernel
from ..common.results import FIRST_COLUMN, Partials
from ..common.task_list import SPLIT_ENTRIES, TaskList
from .merge import STATE, WIDTH, MergeConfig, MergeState, Place, Result, empty_state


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
    """Each thread takes a few columns of a row, and a few of its splits."""
    if config.lists_tasks:
        _merge_listed(config, work)
    else:
        rows = SplitRows(0, work.result.batch, 0, work.result.tokens, work.partials.splits, 0)
        _merge_rows(config, work, rows, block_index(), block_count())
    follow_previous_kernel()  # a block with no rows must not end before attention either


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
        sequence, _, splits, first_partial = work.listed.record(batch)
        blocks = work.listed.places(batch).split_entries * each
        batch = 0 if work.is_packed else batch
        listed = SplitRows(batch, 1, sequence.q_start, sequence.tokens, splits, first_partial)
        _merge_rows(config, work, listed, piece * each + nth, blocks)
        number = int32(number + block_count())


@device
def lane_bits(config: MergeConfig, splits: int) -> int:
    """Return the log2 of how many lanes divide the splits of the same columns."""
    bits = 0
    for bit in unroll(range(5)):
        bits += config.splits_at_once << bit < splits
    return int32(bits)


@device
def _merge_rows(
    config: MergeConfig, work: Splits, rows: SplitRows, block: int, blocks: int
) -> None:
    """Do one block's part of some rows."""
    bits, per_split = lane_bits(config, rows.splits), int32(work.result.heads * rows.tokens)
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

        sums = registers((STATE,), config.total(0))
        merged = empty_state(config, work.scale, work.unit_weight, sums)
        follow_previous_kernel()
        while own < end:
            _add_splits(merged, work.partials, range(own, end), per_split << bits, first_column)
            own += config.splits_at_once * per_split << bits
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
    config = merged.config
    parts = registers((config.splits_at_once, STATE), config.total(0))
    for j in unroll(range(config.splits_at_once)):
        parts[j, WIDTH] = MINUS_INFINITY
        if rows.start + j * step < rows.stop:
            state = partials.at(rows.start + j * step)
            values = load_vector(ptr(state, FIRST_COLUMN + column), WIDTH) + load_vector(state, 2)
            for i in unroll(range(STATE)):
                parts[j, i] = values[i]
    for j in unroll(range(config.splits_at_once)):
        merged.add(ptr(parts, j))
