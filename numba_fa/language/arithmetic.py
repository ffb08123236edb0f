"""Arithmetic and loops that compile to what a CUDA C programmer would write."""

from typing import Any, TypeVar

import numpy as np
from ml_dtypes import bfloat16

Float = TypeVar("Float", np.float32, np.float64)

# Use these in kernels: Numba types a bare 1.0 as float64, which widens every expression it is in.
ZERO, ONE = np.float32(0), np.float32(1)
INFINITY, MINUS_INFINITY, NAN = np.float32(np.inf), np.float32(-np.inf), np.float32(np.nan)


def unroll(steps: range) -> range:
    """Mark a loop for `#pragma unroll`. Use it only as `for i in unroll(range(n))`.

    The compiler unrolls short loops over `registers` by itself. Long ones need this hint.
    """
    return steps


def no_unroll(steps: range) -> range:
    """Mark a loop for `#pragma unroll 1`. Use it where a loop seldom has more than one round."""
    return steps


def int32(value: int) -> int:
    """Keep the low 32 bits. Numba widens integers to 64 bits; this lets it narrow them again."""
    return (value + 2**31) % 2**32 - 2**31


def divide(numerator: int, denominator: int) -> tuple[int, int]:
    """Return `divmod` of numbers from 0 to 2^31, without Python's code for negative numbers."""
    return divmod(numerator, denominator)


def lowest_bit(bits: int) -> int:
    """Return the index of the lowest set bit of a nonzero 32-bit value."""
    return (bits & -bits).bit_length() - 1


def fma(a: Float, b: Float, c: Float) -> Float:
    """Return a * b + c. In float32 the product is not rounded."""
    total: Any = float(a) * float(b) + float(c)
    return type(a)(total) if isinstance(a, np.floating) else total


def multiply(a: Float, b: Float) -> Float:
    """Return a * b, rounded. The compiler may fuse a plain `*` with the addition that follows."""
    return a * b


def pinned(x: Float) -> Float:
    """Return x, which the compiler must compute before this point, and not after a later join."""
    return x


def exp2(x: Float) -> Float:
    """Return 2^x. In float32 this is one instruction, accurate to 2 units in the last place."""
    return np.exp2(x)


def log2(x: Float) -> Float:
    return np.log2(x)


def tanh(x: Float) -> Float:
    """Return tanh(x) to 2 units in the last place."""
    return np.tanh(x)


def reciprocal(x: Float) -> Float:
    """Return 1 / x. In float32 this is one instruction, accurate to 1 unit in the last place."""
    return type(x)(1) / x


def as_bits(x: np.float32) -> int:
    """Return the 32 bits of a float32."""
    return int(np.float32(x).view(np.uint32))


def as_float(bits: int) -> np.float32:
    """Return the float32 that has these low 32 bits."""
    return np.uint32(int(bits) & 0xFFFFFFFF).view(np.float32)


def from_float16(bits: np.uint16) -> np.float32:
    return np.float32(bits.view(np.float16))


def to_float16(x: Any) -> np.uint16:
    return np.float16(x).view(np.uint16)


def from_bfloat16(bits: np.uint16) -> np.float32:
    return np.uint32(int(bits) << 16).view(np.float32)


def to_bfloat16(x: Any) -> np.uint16:
    return np.uint16(bfloat16(x).view(np.uint16))
