"""The instructions of ampere.cu (sm_80 and later), and what each one does.

A *chunk* is 16 aligned bytes: eight 16-bit values.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from ..language.arithmetic import to_bfloat16, to_float16
from ..language.declarations import instruction
from ..language.memory import Pointer
from ..language.threads import running
from ..language.types import (
    Float32,
    Float32Registers,
    HalfPointer,
    Int32,
    Registers,
    Uint32,
    Uint32Registers,
)
from .layouts import gather, scatter, unpack

Lanes = Sequence[Registers]


@instruction
def mma_float16(c: Float32Registers, a: Uint32Registers, b: Uint32Registers) -> None:
    """c (16x8, float32) += a (16x16) @ b (16x8) on the tensor cores. The whole warp takes part."""
    c += running.thread.with_warp(_mma, a, b, np.float16)


@instruction
def mma_bfloat16(c: Float32Registers, a: Uint32Registers, b: Uint32Registers) -> None:
    """`mma_float16` for bfloat16 operands."""
    c += running.thread.with_warp(_mma, a, b, bfloat16)


def _mma(a: Lanes, b: Lanes, dtypes: Sequence[Any]) -> Any:
    left = gather(unpack(a, dtypes[0]), down=2, across=2)
    right = gather(unpack(b, dtypes[0]), down=1, across=2).T
    return scatter((left @ right).astype(np.float32)).reshape(32, 2, 2)


@instruction
def pack_float16(low: Float32, high: Float32) -> Uint32:
    """Round two numbers to 16 bits each and put them in one register."""
    return int(to_float16(low)) | int(to_float16(high)) << 16


@instruction
def pack_bfloat16(low: Float32, high: Float32) -> Uint32:
    """`pack_float16` for bfloat16."""
    return int(to_bfloat16(low)) | int(to_bfloat16(high)) << 16


@instruction
def ldmatrix(fragments: Uint32Registers, row: HalfPointer) -> None:
    """The warp loads four 8x8 matrices from shared memory, each into one register per lane.

    Lane i points at the chunk that is row i % 8 of matrix i // 8.
    """
    fragments.flat[:] = running.thread.with_warp(_ldmatrix, row)


@instruction
def ldmatrix_transposed(fragments: Uint32Registers, row: HalfPointer) -> None:
    """`ldmatrix`, transposing each 8x8 matrix."""
    fragments.flat[:] = running.thread.with_warp(_ldmatrix_transposed, row)


def _ldmatrix(rows: Sequence[Pointer]) -> Any:
    return scatter(_read_rows(rows)).view(np.uint32)


def _ldmatrix_transposed(rows: Sequence[Pointer]) -> Any:
    return scatter(_read_rows(rows).T).view(np.uint32)


def _read_rows(rows: Sequence[Pointer]) -> Registers:
    chunks = b"".join([row.memory.read(row.address, 16) for row in rows])
    return np.frombuffer(chunks, np.uint16).reshape(32, 8)


@instruction
def cp_async(target: HalfPointer, source: HalfPointer, valid: Int32) -> None:
    """Start copying a chunk to shared memory. Unless `valid`, read nothing and write zeros."""
    chunk = source.memory.read(source.address, 16) if valid else bytes(16)
    running.thread.state.setdefault("cp.async", []).append((target, chunk))


@instruction
def cp_async_wait() -> None:
    """Wait for the copies that this thread has started. Other threads' need a barrier as well."""
    # They land as late as the hardware allows, so that a missing wait shows.
    for target, chunk in running.thread.state.pop("cp.async", ()):
        target.memory.write(target.address, chunk)


@instruction
def load_shared_chunk(words: Uint32Registers, source: HalfPointer) -> None:
    """Read a chunk of shared memory into four registers."""
    words[:] = np.frombuffer(source.memory.read(source.address, 16), np.uint32)


@instruction
def store_global_chunk(target: HalfPointer, words: Uint32Registers, valid: Int32) -> None:
    """Write four registers to a chunk of global memory, if `valid`."""
    if valid:
        target.memory.write(target.address, words.tobytes())


@instruction
def load_global_chunk(words: Uint32Registers, source: HalfPointer, valid: Int32) -> None:
    """Read a chunk of global memory into four registers. Unless `valid`, they get zeros."""
    words[:] = np.frombuffer(source.memory.read(source.address, 16), np.uint32) if valid else 0


@instruction
def store_shared_chunk(target: HalfPointer, words: Uint32Registers) -> None:
    """Write four registers to a chunk of shared memory."""
    target.memory.write(target.address, words.tobytes())
