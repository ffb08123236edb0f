"""Writes new keys and values into a cache."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from ..language.threads import block_count, block_index, thread_index
from ..language.types import Int32, Int64, When
from .copy import CopyConfig, Strided, copy_row
from .tables import Integers, PageTable


@dataclass(frozen=True)
class AppendConfig(CopyConfig):
    paged: bool = False


class Append(NamedTuple):
    k: Strided
    v: Strided
    k_cache: Strided
    v_cache: Strided
    lengths: Integers
    pages: Annotated[PageTable, When(PageTable, "paged")]
    capacity: Int32
    batch: Int64
    tokens: Int64
    heads: Int64


def append_rows(config: AppendConfig, work: Append) -> None:
    """A warp copies a row of each at a time. One that has no place in the cache is dropped."""
    warps = config.threads // 32
    first_row = block_index() * warps + thread_index() // 32
    for row in range(first_row, work.batch * work.tokens * work.heads, block_count() * warps):
        position, head = divmod(row, work.heads)
        batch, token = divmod(position, work.tokens)
        length = work.lengths.read(batch, 0)
        entry, slot = batch, length + token
        if length < 0 or slot >= work.capacity:
            continue
        if config.paged:
            entry, slot = work.pages.find(batch, slot)
            if not 0 <= entry < work.pages.pages:
                continue
        copy_row(config, work.k, (batch, token, head), work.k_cache, (entry, slot, head))
        copy_row(config, work.v, (batch, token, head), work.v_cache, (entry, slot, head))
