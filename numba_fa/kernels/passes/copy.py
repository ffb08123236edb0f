"""Copies an array of any strides and alignment to or from a form that a kernel can use in place."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ...language.arithmetic import no_unroll
from ...language.declarations import device, struct
from ...language.memory import Pointer, ptr
from ...language.threads import block_count, block_index, thread_index
from ...language.types import ElementPointer, Int64

Place = tuple[int, int, int]  # (batch, token, head)


@dataclass(frozen=True)
class CopyConfig:
    element: type[np.generic]  # this is the widest integer that both arrays are aligned to
    parts: int  # this many such integers make one value
    threads: int = 128
    shared_bytes: int = 0

    @classmethod
    def for_bytes(cls, item_bytes: int, alignment: int) -> Self:
        return cls(np.dtype(f"u{alignment}").type, item_bytes // alignment)


@struct
class Strided(NamedTuple):
    """A (batch, tokens, heads, columns) array, whose strides count the config's `element`s."""

    data: ElementPointer
    batch_stride: Int64
    token_stride: Int64
    head_stride: Int64
    column_stride: Int64
    columns: Int64

    def row(self, batch: int, token: int, head: int) -> Pointer:
        offset = batch * self.batch_stride + token * self.token_stride + head * self.head_stride
        return ptr(self.data, offset)


class Copy(NamedTuple):
    source: Strided
    target: Strided
    batch: Int64
    tokens: Int64
    heads: Int64


def copy_rows(config: CopyConfig, copy: Copy) -> None:
    """Copy every row. Each warp takes one row at a time."""
    warps = config.threads // 32
    first_row = block_index() * warps + thread_index() // 32
    for row in range(first_row, copy.batch * copy.tokens * copy.heads, block_count() * warps):
        position, head = divmod(row, copy.heads)
        batch, token = divmod(position, copy.tokens)
        copy_row(config, copy.source, (batch, token, head), copy.target, (batch, token, head))


@device
def copy_row(config: CopyConfig, source: Strided, old: Place, target: Strided, new: Place) -> None:
    """Copy one row with the whole warp. Columns that the source lacks become zeros."""
    source_row, target_row = source.row(*old), target.row(*new)
    for column in no_unroll(range(thread_index() % 32, target.columns, 32)):
        for part in range(config.parts):
            value = config.element(0)
            if column < source.columns:
                value = source_row[column * source.column_stride + part]
            target_row[column * target.column_stride + part] = value
