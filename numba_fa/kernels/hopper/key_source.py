"""Loads keys or values with the TMA, even if their sequence ends in the middle of an array.

What follows a sequence may be NaN, and a weight of 0 would not hide that. The TMA can fill in
zeros, but only past the fixed end of an axis. So a *clipped* map has a token axis just one box
long, and a box that starts `skipped` rows along it ends in as many rows of zeros. Its other two
axes are the digits of a byte offset, which moves that short axis to any place in the array.
"""

from typing import NamedTuple

from ...language.arithmetic import int32, unroll
from ...language.declarations import struct
from ...language.memory import Pointer, ptr, reinterpret
from ...language.tensor_maps import TensorMap
from ...ptx.chunks import CHUNK_BYTES, Chunk
from ...ptx.hopper import tma_load
from ...spec.hopper import HopperSpecialisation
from ..common.matrices import Tensor
from ..common.tables import clamp
from ..common.task import Span

# The digits count 16 bytes and 2^34 bytes, and together wrap at 2^64. So an offset can be negative,
# while the map's own address stays inside the array.
_DIGIT = 2**30


@struct
class KeySource(NamedTuple):
    """This loads K or V, and in the backward pass also Q or dO."""

    config: HopperSpecialisation
    map: TensorMap
    tensor: Tensor

    def load(
        self, tile: Pointer, rows: int, width: int, span: Span, token: int, barrier: Pointer
    ) -> None:
        """Start copying `rows` rows from `token` on, in panels of 128 bytes across."""
        corner = int32(token), int32(span.head), int32(span.batch)
        if self.config.per_task_key_range:
            corner = self.clipped_corner(span, token, rows, span.batch, span.start + token)
        self.load_box(tile, rows, width, corner, barrier)

    def load_box(
        self, tile: Pointer, rows: int, width: int, corner: tuple[int, int, int], barrier: Pointer
    ) -> None:
        """Start copying a box to each panel of a tile of `rows`, which `tile` points into."""
        for column in unroll(range(0, width, self.config.kv_element.panel_values)):
            box = reinterpret(ptr(tile, column * rows), Chunk)
            tma_load(box, self.map, column, corner[0], corner[1], corner[2], barrier)

    def clipped_corner(
        self, span: Span, token: int, box_rows: int, entry: int, place: int
    ) -> tuple[int, int, int]:
        """Return the coordinates of the box from `token` on, which is at [entry, place]."""
        skipped = clamp(int32(token) + box_rows - span.tokens, 0, box_rows)
        offset = self.tensor.offset(int32(entry), int32(place) - skipped, span.head)
        offset >>= self.config.kv_element.log2_chunk_values
        return skipped, int32(offset & _DIGIT - 1), int32(offset >> 30 & _DIGIT - 1)


def clipped_map(plain: TensorMap) -> TensorMap:
    """Return the clipped map of the array that `plain` describes. This runs on the host."""
    data, (_, _, _, columns), (_, token_stride, _), box_tokens, data_type = plain
    shape, strides = (
        (_DIGIT, box_tokens, _DIGIT, columns),
        (CHUNK_BYTES * _DIGIT, token_stride, CHUNK_BYTES),
    )
    return TensorMap(data, shape, strides, box_tokens, data_type)
