"""Tensor maps: how Hopper's copy engine, the TMA, is told of an array."""

from typing import Any, NamedTuple

WORDS = 16
"""The driver encodes a map in this many 64-bit words."""


class TensorMap(NamedTuple):
    """A (batch, tokens, heads, columns) array of 16-bit values, read a *box* at a time.

    A box is 64 columns of `box_tokens` tokens of one head. On a GPU a map is opaque: a kernel can
    only take its `address_of`.

    A *clipped* map can end a box at any token. The TMA fills in zeros only past an axis's fixed
    end. So the token axis is cut to one box, and a fifth axis slides that along: its index is the
    token at which the first one ends.
    """

    data: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # of the first three axes, in bytes: positive multiples of 16
    box_tokens: int
    is_clipped: bool = False


def address_of(tensor_map: TensorMap) -> TensorMap:
    """What the TMA instructions take: the address of a map among the kernel's arguments."""
    return tensor_map
