"""Tensor maps: how Hopper's copy engine, the TMA, is told of an array."""

from typing import Any, NamedTuple

WORDS = 16
"""The driver encodes a map in this many 64-bit words."""


class TensorMap(NamedTuple):
    """A (batch, tokens, heads, columns) array of 16-bit values, read a *box* at a time.

    A box is 64 columns of `box_tokens` tokens of one head. On a GPU a map is opaque: a kernel can
    only take its `address_of`.
    """

    data: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # of the first three axes, in bytes: positive multiples of 16
    box_tokens: int


def address_of(tensor_map: TensorMap) -> TensorMap:
    """What the TMA instructions take: the address of a map among the kernel's arguments."""
    return tensor_map
