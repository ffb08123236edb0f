"""How the TMA fetches keys or values, even where their sequence ends in the middle of an array.

What follows a sequence may be NaN, and a weight of 0 would not hide that. The TMA can fill in
zeros, but only past the fixed end of an axis. So a *clipped* map has a token axis just one box
long, and a box that starts `skipped` rows along it ends in as many rows of zeros. Its other two
axes are the digits of a byte offset, which moves that short axis to any place in the array.
"""

from typing import Any, NamedTuple

from ..config import HopperSpecialisation
from ..language.arithmetic import int32, unroll
from ..language.declarations import struct
from ..language.memory import Pointer, ptr
from ..language.tensor_maps import TensorMap
from ..ptx.hopper import tma_load
from .matrices import Tensor
from .tables import PageTable, clamp
from .task import Task

# The digits count 16 bytes and 2^34 bytes, and together wrap at 2^64. So an offset can be negative,
# while the map's own address stays inside the array.
_DIGIT = 2**30


@struct
class KeySource(NamedTuple):
    """K or V."""

    config: HopperSpecialisation
    map: TensorMap
    tensor: Tensor
    pages: PageTable

    def load(self, tile: Pointer, width: int, task: Task, key: int, barrier: Pointer) -> None:
        """Start copying the block at `key`, in panels of 64 columns."""
        config = self.config
        for row in range(0, config.block_k, config.box_keys):
            corner = self._corner(task, int32(key + row))
            for column in unroll(range(0, width, 64)):
                box = ptr(tile, column * config.block_k + 64 * row)
                tma_load(box, self.map, column, corner[0], corner[1], corner[2], barrier)

    def _corner(self, task: Task, key: int) -> tuple[int, int, int]:
        """Of the box that starts at `key`, along the map's token, head and batch axes."""
        if not self.config.ragged:
            return key, int32(task.kv_head), int32(task.batch)
        entry, token = int32(task.batch), int32(task.sequence.k_start + key)
        if self.config.paged:
            entry, token = self.pages.find_readable(task.batch, key)
        skipped = clamp(key + self.config.box_keys - task.sequence.end_key, 0, self.config.box_keys)
        offset = self.tensor.offset(entry, token - skipped, task.kv_head) >> 3
        return skipped, int32(offset & _DIGIT - 1), int32(offset >> 30 & _DIGIT - 1)


def clipped_map(data: Any, columns: int, token_stride: int, box_tokens: int) -> TensorMap:
    """On the host. The stride counts bytes."""
    shape = _DIGIT, box_tokens, _DIGIT, columns
    return TensorMap(data, shape, (16 * _DIGIT, token_stride, 16), box_tokens)
