"""Converts single values to and from float8_e4m3fn, with no instruction that any GPU lacks.

The type has a sign, four bits of exponent and three of mantissa. It has no infinity, and its NaN
has all seven low bits set. Moved up by seven places, those bits are a float16 of 1/256 the value.
"""

import numpy as np

from .arithmetic import NAN, as_bits, as_float, from_float16, to_float16
from .declarations import device

_LARGEST, _SMALLEST_NORMAL = np.float32(448), np.float32(2**-6)


@device
def from_float8(byte: np.uint8) -> np.float32:
    sign, magnitude = int(byte) & 0x80, int(byte) & 0x7F
    value = from_float16(np.uint16(sign << 8 | magnitude << 7)) * np.float32(256)
    return NAN if magnitude == 0x7F else value


@device
def to_float8(x: np.float32) -> np.uint8:
    """Round to the nearest value, with ties to even. Anything beyond 448 becomes 448."""
    size = min(abs(x), _LARGEST)
    # Adding a number whose last place equals the result's makes float32 do the rounding.
    large = max(as_float(as_bits(size) & 0x7F800000), _SMALLEST_NORMAL) * np.float32(2**20)
    magnitude = int(to_float16((size + large - large) * np.float32(1 / 256))) >> 7
    return np.uint8(0x7F if x != x else as_bits(x) >> 24 & 0x80 | magnitude)
