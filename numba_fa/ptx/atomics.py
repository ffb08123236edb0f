"""The instructions of atomics.cu, and what each one does.

Each addition is indivisible. Their order is not fixed, so a sum's last bits vary from run to run.
"""

import numpy as np

from ..language.declarations import instruction
from ..language.types import (
    Float32,
    Float32Pointer,
    Float32Registers,
    Float64,
    Float64Pointer,
    Int32,
    Int32Pointer,
)


@instruction
def add_float32(target: Float32Pointer, value: Float32) -> None:
    """Add to a number in global memory, without waiting."""
    target[0] += value


@instruction
def add_float64(target: Float64Pointer, value: Float64) -> None:
    """Add to a float64 in global memory, without waiting (sm_60 and later)."""
    target[0] += value


@instruction
def add_chunk(target: Float32Pointer, four: Float32Registers) -> None:
    """Add to four float32 in 16 aligned bytes of global memory (sm_90 and later)."""
    before = np.frombuffer(target.memory.read(target.address, 16), np.float32)
    target.memory.write(target.address, (before + four.reshape(4)).tobytes())


@instruction
def add_shared(target: Int32Pointer, value: Int32) -> Int32:
    """Add to an integer in shared memory, and return what it was."""
    return int(target.memory.update(target.address, target.dtype, lambda x: x + value))


@instruction
def raise_shared(target: Int32Pointer, value: Int32) -> None:
    """Replace an integer in shared memory by `value`, if that is larger."""
    target.memory.update(target.address, target.dtype, lambda x: max(x, value))


@instruction
def exchange_shared(target: Int32Pointer, value: Int32) -> Int32:
    """Replace an integer in shared memory by `value`, and return what it was."""
    return int(target.memory.update(target.address, target.dtype, lambda _: value))
