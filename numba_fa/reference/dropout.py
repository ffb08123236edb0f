"""The reference for which weights dropout keeps."""

from typing import Any

import numpy as np

from .inputs import Array

_WORD = np.uint64(0xFFFFFFFF)


def dropout_factors(rate: float, seed: int, indices: tuple[range, ...]) -> Array:
    """Return 0 or 1 / (1 - rate) for each batch, head, query and key of `indices`."""
    batch, head, query, key = np.ix_(*(np.array(axis, np.uint64) for axis in indices))
    high, low = map(np.uint64, divmod(int(seed), 2**32))
    left, right = philox(*philox(low, high, batch), head)
    eight = np.uint64(8)  # four weights share the 64 bits of a call
    words = philox(query & ~eight ^ left, key & ~eight ^ right, np.uint64(0), rounds=6)
    bits = np.where(query & eight, words[1], words[0]) >> 2 * (key & eight) & np.uint64(0xFFFF)
    return np.where(bits >= round(rate * 2**16), 1 / (1 - rate) if rate < 1 else 0, 0)


def philox(left: Any, right: Any, key: Any, rounds: int = 10) -> tuple[Any, Any]:
    """Apply the Philox 2x32 generator to 32-bit words that are held as uint64."""
    for _ in range(rounds):
        product = left * np.uint64(0xD256D193)
        left, right = product >> np.uint64(32) ^ right ^ key, product & _WORD
        key = key + np.uint64(0x9E3779B9) & _WORD
    return left, right
