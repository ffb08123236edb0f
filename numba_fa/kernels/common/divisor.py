"""Divides by a number that the host knows, since a GPU has no instruction for integer division."""

from functools import lru_cache
from typing import NamedTuple

from ...language.arithmetic import int32
from ...language.declarations import struct
from ...language.types import Int32, Uint32


@struct
class Divisor(NamedTuple):
    """A division takes some 20 instructions. A product with a fixed-point reciprocal takes two."""

    value: Int32
    reciprocal: Uint32  # this is 2^shift / value, rounded up
    shift: Int32

    def divide(self, numerator: int) -> tuple[int, int]:
        """Return `divmod(numerator, value)`, for a numerator from 0 to 2^31 - 1."""
        quotient = int32((numerator & 0x7FFFFFFF) * self.reciprocal >> self.shift)
        return quotient, int32(numerator - quotient * self.value)


@lru_cache(maxsize=1024)
def divisor(value: int) -> Divisor:
    """Return the `Divisor` of a positive number. This runs on the host."""
    shift = 31 + (value - 1).bit_length()
    return Divisor(value, -(-(1 << shift) // value), shift)


BY_ONE = divisor(1)
