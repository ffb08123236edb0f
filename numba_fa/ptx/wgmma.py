"""The instructions of wgmma.cu, and what each one does.

`wgmma` is a 64-row matrix product that a *warpgroup*, four warps in a row, starts and later waits
for. Each warp gets 16 rows of the result, laid out as by `mma`. An operand in shared memory is
given by a 64-bit *descriptor*.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from ..language.declarations import instruction
from ..language.memory import Memory
from ..language.threads import running
from ..language.types import (
    Float32Registers,
    HalfPointer,
    Int32,
    Registers,
    Uint32,
    Uint32Registers,
    Uint64,
)
from .layouts import gather, scatter, swizzle_128, unpack

WIDTHS = range(16, 257, 16)
_DTYPES = {"float16": np.float16, "bfloat16": bfloat16}


class _Product(NamedTuple):
    d: Registers
    a: Registers | int
    b: int
    accumulate: int
    dtype: Any
    width: int
    transposed: bool


def _from_shared(dtype: str, width: int) -> Callable[..., None]:
    def wgmma_ss(d: Float32Registers, a: Uint64, b: Uint64, accumulate: Int32) -> None:
        """Start d (64 x width) = a (64x16) @ b (width x 16).T, plus d if `accumulate`."""
        _start(_Product(d, a, b, accumulate, _DTYPES[dtype], width, False))

    wgmma_ss.__name__ += f"_{dtype}_{width}"
    return instruction(wgmma_ss)


def _from_registers(dtype: str, width: int, transposed: bool) -> Callable[..., None]:
    def wgmma_rs(d: Float32Registers, a: Uint32Registers, b: Uint64, accumulate: Int32) -> None:
        """`wgmma_ss` with a in registers. If `transposed`, b is stored as 16 x width."""
        _start(_Product(d, a, b, accumulate, _DTYPES[dtype], width, transposed))

    wgmma_rs.__name__ += f"{'_transposed' if transposed else ''}_{dtype}_{width}"
    return instruction(wgmma_rs)


# By dtype and width.
WGMMA_SS = {(t, n): _from_shared(t, n) for t in _DTYPES for n in WIDTHS}
WGMMA_RS = {(t, n): _from_registers(t, n, False) for t in _DTYPES for n in WIDTHS}
WGMMA_RS_TRANSPOSED = {(t, n): _from_registers(t, n, True) for t in _DTYPES for n in WIDTHS}


@instruction
def wgmma_fence() -> None:
    """Let the products that follow see what this warp has put in their registers."""


@instruction
def wgmma_commit() -> None:
    """Make the products started so far ones that can be waited for."""
    state = running.thread.state
    state.setdefault("wgmma committed", []).extend(state.pop("wgmma started", ()))


@instruction
def wgmma_wait() -> None:
    """Wait for every committed product. Until then its registers and tiles belong to it."""
    # They run as late as the hardware allows, so that an operand given up too soon shows.
    running.thread.with_warp(_wgmma, running.thread.state.pop("wgmma committed", ()))


@instruction
def shared_address(pointer: HalfPointer) -> Uint32:
    """The 32-bit address within shared memory."""
    return pointer.address


@instruction
def join_words(low: Uint32, high: Uint32) -> Uint64:
    """The compiler cannot see through it, so arithmetic on descriptors stays 32 bits wide."""
    return low | high << 32


@instruction
def pin_floats(four: Float32Registers) -> None:
    """No instruction. It stops the compiler moving a use of the registers across a wait."""


@instruction
def pin_words(four: Uint32Registers) -> None:
    """`pin_floats` for packed pairs."""


def _start(product: _Product) -> None:
    running.thread.state.setdefault("wgmma started", []).append(product)


def _wgmma(lanes: Sequence[list[_Product]]) -> None:
    shared, first_row = running.thread.block.shared, running.thread.index // 32 % 4 * 16
    sums: dict[int, tuple[Sequence[_Product], Any]] = {}  # by accumulator
    for products in zip(*lanes, strict=True):
        d, a, b, accumulate, dtype, width, transposed = products[0]
        if isinstance(a, int):
            left = _read_operand(shared, a, 64, False, dtype)[first_row : first_row + 16]
        else:
            left = gather(unpack([np.asarray(p.a) for p in products], dtype), down=2, across=2)
        total = scatter(left @ _read_operand(shared, b, width, transposed, dtype).T)
        if accumulate and d.ctypes.data in sums:
            total += sums[d.ctypes.data][1]
        elif accumulate:
            total += np.stack([p.d for p in products]).reshape(32, -1)
        sums[d.ctypes.data] = products, total.astype(np.float32)
    for products, total in sums.values():
        for product, values in zip(products, total, strict=True):
            product.d.flat[:] = values


def _read_operand(shared: Memory, descriptor: int, rows: int, transposed: bool, dtype: Any) -> Any:
    """A `rows` x 16 matrix. Descriptors count in chunks of 16 bytes."""
    start, panel_stride, group_stride = (16 * (descriptor >> bit & 0x3FFF) for bit in (0, 16, 32))
    if descriptor >> 46 != 1 << 16:
        raise NotImplementedError("only descriptors with the 128-byte swizzle are simulated")
    addresses = start + _chunk_offsets(rows, transposed, panel_stride, group_stride)
    values = shared.read_chunks(swizzle_128(addresses)).view(dtype).astype(np.float64)
    return values.reshape(16, rows).T if transposed else values.reshape(rows, 16)


@cache
def _chunk_offsets(rows: int, transposed: bool, panel_stride: int, group_stride: int) -> Any:
    """Stored rows are 128 bytes long and come in groups of 8. A longer one spans panels."""
    row, chunk = np.indices((16, rows // 8) if transposed else (rows, 2)).reshape(2, -1)
    return row // 8 * group_stride + row % 8 * 128 + chunk // 8 * panel_stride + chunk % 8 * 16
