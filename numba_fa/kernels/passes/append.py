"""Writes new keys and values into a cache, with any rotary embedding and rounding to fp8."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from ...language.arithmetic import ONE, divide, int32
from ...language.declarations import device, struct
from ...language.float8 import to_float8
from ...language.memory import ptr, reinterpret
from ...language.threads import block_count, block_index, thread_index
from ...language.types import Int32, Int64, Real, When
from ...spec.features import Features
from ..common.descale import Descale
from ..common.faults import BLOCK_TABLE, CACHE_SEQLENS, NO_FAULT, NOT_APPENDED, Faults
from ..common.overlap import follow_previous_kernel
from ..common.packing import Packing
from ..common.rotary import Rotary
from ..common.sequences import Cache
from ..common.task_list import TaskList
from .copy import CopyConfig, Place, Strided, copy_row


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
    listed: Annotated[TaskList, When(TaskList, "paged")]
    faults: Faults
    is_attended: Int32  # an attention kernel follows, and reports for the sequences with queries
    tokens: Int64  # all sequences together bring so many
    heads: Int64


def append_rows(config: AppendConfig, work: Append) -> None:
    """Copy the new rows of K and V into the cache, one row of each per warp at a time."""
    follow_previous_kernel()
    warps = block_count() * (config.threads // 32)
    # Attention waits for this kernel, and a `range` would start with a long division.
    row = block_index() * (config.threads // 32) + thread_index() // 32
    while row < work.tokens * work.heads:
        _append_row(config, work, *divide(row, work.heads))
        row += warps


@device
def _append_row(config: AppendConfig, work: Append, number: int, head: int) -> None:
    """Copy one row of K and V, unless its sequence is a filler or has a bad length or page."""
    rows, is_attended = int32(0), work.is_attended != 0
    if config.varlen:
        batch, token = work.packing.find_key(number)
        source, (_, rows) = (0, number, head), work.packing.columns(config, batch)
        if not rows:  # it is the padding, or its starts are bad
            return
        is_attended &= work.packing.rows(config, batch)[1] > 0
    else:
        batch, token = divide(number, work.cache.appended)
        source = batch, token, head
    keys = work.cache.keys(config, batch, rows)
    if keys == 0:
        return
    entry, slot = batch, keys - work.cache.new_tokens(config, rows) + token
    position, fault = slot, CACHE_SEQLENS if keys < 0 else NO_FAULT
    if config.paged and not fault:
        entry, slot = work.cache.pages.find(batch, position)
        if work.listed.is_refused(batch) | (not work.cache.pages.exists(entry)):
            fault = BLOCK_TABLE
    if fault:
        if not is_attended:
            work.faults.report(fault + NOT_APPENDED, batch)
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
