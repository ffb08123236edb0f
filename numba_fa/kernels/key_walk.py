"""The "mma" kernel's walk over the keys: in which order, and when each block is fetched."""

from typing import NamedTuple

from ..config import Specialisation
from ..language.arithmetic import int32
from ..language.declarations import struct
from .problem import Matrix
from .shared_tiles import SharedTile


@struct
class KeyWalk(NamedTuple):
    """K and V have one tile each, and a step has two barriers, between which only one is in use.

    With `eager_load_blocks` the other is filled meanwhile. Without, each is fetched when needed.
    """

    config: Specialisation
    k: Matrix
    v: Matrix
    k_tile: SharedTile
    v_tile: SharedTile
    start: int
    end: int

    def blocks(self) -> range:
        """The first key of each block."""
        if self.config.descending_keys:
            return range(self._first(), int32(self.start - 1), int32(-self.config.block_k))
        return range(self._first(), self.end, int32(self.config.block_k))

    def begin(self) -> None:
        if self.config.eager_load_blocks:
            self.k_tile.start_load(self.k, self._first())

    def wait_for_k(self, key: int) -> None:
        if not self.config.eager_load_blocks:
            self.k_tile.start_load(self.k, key)
        self.k_tile.wait()  # K has arrived, and every warp has finished with the old V
        if self.config.eager_load_blocks:
            self.v_tile.start_load(self.v, key)

    def wait_for_v(self, key: int) -> None:
        if not self.config.eager_load_blocks:
            self.v_tile.start_load(self.v, key)
        self.v_tile.wait()  # V has arrived, and every warp has finished with Q and K
        if self.config.eager_load_blocks:
            descends, step = self.config.descending_keys, self.config.block_k
            following = int32(key - step if descends else key + step)
            if following >= self.start if descends else following < self.end:
                self.k_tile.start_load(self.k, following)

    def _first(self) -> int:
        to_last = (self.end - 1 - self.start) // self.config.block_k * self.config.block_k
        return int32(self.start + (to_last if self.config.descending_keys else 0))
