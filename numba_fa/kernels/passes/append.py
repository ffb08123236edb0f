"""Writes new keys and values into a cache, with any rotary embedding and rounding to fp8."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from ...language.arithmetic import ONE, divide, int32, lowest_bit, unroll
from ...language.declarations import device, struct
from ...language.float8 import to_float8
from ...language.memory import ptr, reinterpret
from ...language.threads import any_lane, block_count, block_index, from_lane, thread_index
from ...language.types import Int32, Int64, Real, When
from ...spec.features import Features
from ..common.descale import Descale
from ..common.faults import BLOCK_TABLE, CACHE_SEQLENS, NO_FAULT, SHARED_SLOT, Faults
from ..common.overlap import follow_previous_kernel
from ..common.packing import Packing
from ..common.rotary import Rotary
from ..common.sequences import Cache
from ..common.tables import clamp
from ..common.task_list import TaskList
from .copy import CopyConfig, Place, Strided, copy_row

SPARE_CLAIMS = 2
"""A packed sequence's new tokens touch at most so many more pages than they would fill."""


@dataclass(frozen=True)
class AppendConfig(CopyConfig, Features):
    quantises: bool = False  # the cache is fp8, and the new tokens are not
    new: Any = None  # if it rotates or quantises, this is the `Element` of the new tokens

    @cached_property
    def real(self) -> Any:
        return self.new.real


class Append(NamedTuple):
    k: Strided
    v: Strided
    k_cache: Strided
    v_cache: Strided
    cache: Cache
    packing: Annotated[Packing, When(Packing, "varlen")]
    rotary: Annotated[Rotary, When(Rotary, "rotary")]
    descale: Annotated[Descale, When(Descale, "scaled")]
    listed: Annotated[TaskList, When(TaskList, "paged")]  # there is none if `reports` is set
    faults: Faults
    reports: Int32  # this is 0 if an attention kernel follows, which reports the faults instead
    tokens: Int64  # all sequences together bring so many
    heads: Int64
    claims: Int32  # unless they are packed, a sequence's new tokens touch at most so many pages
    all_claims: Int64  # this is 0 without pages


class SlotRange(NamedTuple):
    """These are the slots of one page to which a sequence appends."""

    batch: int
    page: int
    first: int
    end: int
    before: int  # if this length is 0 the sequence may be a filler, and fillers may share a page


def append_rows(config: AppendConfig, work: Append) -> None:
    """Copy the new rows of K and V into the cache, one row of each per warp at a time.

    In a paged cache, the last warps check that no two new tokens share a slot.
    """
    follow_previous_kernel()
    warps = block_count() * (config.threads // 32)
    warp = block_index() * (config.threads // 32) + thread_index() // 32
    row = warp  # attention waits for this kernel, and a `range` would start with a long division
    while row < work.tokens * work.heads:
        _append_row(config, work, *divide(row, work.heads))
        row += warps
    groups, pair = (work.all_claims + 31) >> 5, warps - 1 - warp
    while config.paged and pair < groups * groups:
        _find_overlaps(config, work, *divmod(pair, groups))
        pair += warps


@device
def _append_row(config: AppendConfig, work: Append, number: int, head: int) -> None:
    """Copy one row of K and V, unless its sequence is a filler or has a bad length or page."""
    if config.varlen:
        batch, token = work.packing.find(config, number, 1, 0)
        source = 0, number, head
    else:
        batch, token = divide(number, work.cache.appended)
        source = batch, token, head
    keys, new = _keys_and_new(config, work, batch)
    if keys == 0 or (config.paged and not work.reports and work.listed.failed_check(batch)):
        return
    entry, slot = batch, keys - new + token
    position, fault = slot, CACHE_SEQLENS if keys < 0 else NO_FAULT
    if config.paged and not fault:
        entry, slot = work.cache.pages.find(batch, position)
        fault = NO_FAULT if work.cache.pages.exists(entry) else BLOCK_TABLE
    if fault:
        if work.reports:
            work.faults.report(fault, batch)
        return
    target, k_scale, v_scale = (entry, slot, head), ONE, ONE
    if config.scaled:
        k_scale = work.descale.of_keys(config, batch, head)
        v_scale = work.descale.of_values(config, batch, head)
    if config.new:
        keys_move = _Move(config, work.k, source, work.k_cache, target, k_scale)
        keys_move.copy_from(keys_move.rotate(work.rotary, position) if config.rotary else 0)
        _Move(config, work.v, source, work.v_cache, target, v_scale).copy_from(0)
    else:
        copy_row(config, work.k, source, work.k_cache, target)
        copy_row(config, work.v, source, work.v_cache, target)


@device
def _keys_and_new(config: AppendConfig, work: Append, batch: int) -> tuple[int, int]:
    """Return `Cache.keys` and how many of them are new. A sequence that is not real has none."""
    queries = int32(0)
    if config.varlen:
        _, queries = work.packing.columns(config, batch)
        if not queries:
            return queries, queries
    return work.cache.keys(config, batch, queries), work.cache.new_tokens(config, queries)


@struct
class _Move(NamedTuple):
    """A warp moves a row of K or V into the cache, one value at a time."""

    config: AppendConfig
    source: Strided
    old: Place
    target: Strided
    new: Place
    scale: Real

    def rotate(self, rotary: Rotary, position: int) -> int:
        """Move the columns that are rotated, and return how many those are."""
        element = self.config.new
        for pair in range(thread_index() % 32, rotary.pairs, 32):
            left, right = rotary.columns(pair)
            x, y = element.widen(self._read(left)), element.widen(self._read(right))
            x, y = rotary.turn(x, y, *rotary.angle(self.config, position, pair))
            self._write(left, element.narrow(x))
            self._write(right, element.narrow(y))
        return 2 * rotary.pairs

    def copy_from(self, first_column: int) -> None:
        for column in range(first_column + thread_index() % 32, self.source.columns, 32):
            self._write(column, self._read(column))

    def _read(self, column: int) -> Any:
        place = ptr(self.source.row(*self.old), column * self.source.column_stride)
        return reinterpret(place, self.config.new.storage)[0]

    def _write(self, column: int, value: Any) -> None:
        place = ptr(self.target.row(*self.new), column * self.target.column_stride)
        if self.config.quantises:
            place[0] = to_float8(self.config.new.widen(value) / self.scale)
        else:
            reinterpret(place, self.config.new.storage)[0] = value


@device
def _find_overlaps(config: AppendConfig, work: Append, own_group: int, other_group: int) -> None:
    """Compare two groups of 32 slot ranges. If two overlap, both their sequences are faulty."""
    if other_group > own_group:
        return
    lane, last = thread_index() % 32, work.all_claims - 1
    number = int32(min(32 * own_group + lane, last))
    own = _slot_range(config, work, number)
    other = _slot_range(config, work, int32(min(32 * other_group + lane, last)))
    same_page = 0  # bit i says that the other group's range i is in this lane's page
    for i in unroll(range(32)):
        same_page |= (from_lane(other.page, i) == own.page) << i
    earlier = clamp(number - 32 * other_group, 0, 32) * work.cache.pages.exists(own.page)
    same_page &= (1 << earlier) - 1  # so each pair is compared once
    while any_lane(same_page != 0):
        i = lowest_bit(same_page | 1 << 31)
        first, end = from_lane(other.first, i), from_lane(other.end, i)
        rival, rival_before = from_lane(other.batch, i), from_lane(other.before, i)
        are_fillers = own.before == 0 and rival_before == 0
        if same_page and max(own.first, first) < min(own.end, end) and not are_fillers:
            if work.reports:
                work.faults.report(SHARED_SLOT, own.batch)
            else:
                work.listed.flag_shared_slot(own.batch)
                work.listed.flag_shared_slot(rival)
        same_page &= same_page - 1


@device
def _slot_range(config: AppendConfig, work: Append, number: int) -> SlotRange:
    size = work.cache.pages.page_size.value
    if config.varlen:
        batch, nth = work.packing.find(config, number, size, SPARE_CLAIMS)
    else:
        batch, nth = divide(number, work.claims)
    keys, new = _keys_and_new(config, work, batch)
    before = int32(max(keys - new, 0))
    start = (divide(before, size)[0] + nth) * size
    if start >= keys:
        return SlotRange(batch, int32(-1), int32(0), int32(0), before)
    page, _ = work.cache.pages.find(batch, start)
    return SlotRange(
        batch, page, int32(max(before - start, 0)), int32(min(keys - start, size)), before
    )
