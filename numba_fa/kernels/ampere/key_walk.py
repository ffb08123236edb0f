"""Decides the order of the "mma" kernel's blocks of keys, and when each is fetched."""

from typing import NamedTuple

from ...language.arithmetic import int32
from ...language.declarations import struct
from ...language.threads import sync_block
from ...spec.ampere import AmpereSpecialisation
from ..common.mask import Mask
from ..common.matrices import Matrix
from ..common.page_lookups import PageLookups
from ..common.shared_tiles import SharedTile
from ..common.task import Task


@struct
class KeyWalk(NamedTuple):
    """K and V have one tile each. Between a step's two barriers, only one tile is in use.

    With `eager_load_blocks`, the other tile is filled meanwhile. Otherwise each tile is fetched
    when it is needed. So is the one tile of a config that `shares_kv`.
    """

    config: AmpereSpecialisation
    k: Matrix
    v: Matrix
    k_tile: SharedTile
    v_tile: SharedTile
    pages: PageLookups
    mask: Mask
    task: Task
    start: int
    end: int

    def first(self) -> int:
        """Return the first key of the first block."""
        if self.config.descending_keys:
            to_last = (self.end - 1 - self.start) // self.config.block_k * self.config.block_k
            return self.after(self.start + to_last + self.config.block_k)
        return self.start

    def after(self, key: int) -> int:
        """Return the first key of the next block that is not fully masked."""
        step = self.config.block_k
        if not (self.config.descending_keys or self.config.patterned):
            return key + step  # narrowing this to int32 makes the compiler spill
        if not self.config.descending_keys:
            return self.mask.next_unmasked(self.config, self.task, key + step, self.end)
        key = int32(key - step)
        while self.config.patterned and self.has(key):
            end = min(int32(key + step), self.end)
            if self.mask.next_unmasked(self.config, self.task, key, end) < end:
                break
            key = int32(key - step)
        return key

    def has(self, key: int) -> bool:
        """Return whether the block at `key` is part of the walk."""
        if self.config.descending_keys:
            return self.start <= key < self.end
        return key < self.end

    def begin(self, key: int) -> None:
        self.pages.look_ahead(key)
        self._look_past(key)
        if self.config.eager_load_blocks:
            self.k_tile.start_load(self.k, key)

    def wait_for_k(self, key: int) -> None:
        if self.config.shares_kv:
            sync_block()  # every warp has finished with the old V
        if not self.config.eager_load_blocks:
            self.k_tile.start_load(self.k, key)
        self.k_tile.wait()  # K has arrived, and every warp has finished with the old V
        if self.config.eager_load_blocks:
            self.v_tile.start_load(self.v, key)

    def wait_for_v(self, key: int, following: int) -> None:
        if not self.config.shares_kv:
            if not self.config.eager_load_blocks:
                self.v_tile.start_load(self.v, key)
            self.v_tile.wait()  # V has arrived, and every warp has finished with Q and K
        self._look_past(following)
        if self.config.eager_load_blocks and self.has(following):
            self.k_tile.start_load(self.k, following)

    def _look_past(self, key: int) -> None:
        """Make the block at `key` the current one of the lookups, and look up the next."""
        if self.config.paged:
            self.pages.look_ahead(self.after(key))
