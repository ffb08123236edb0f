"""Everything that a compiled attention kernel knows at compile time."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from ..language import arithmetic
from ..ptx import ampere
from ._kernel_config import KernelConfig

ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@dataclass(frozen=True)
class Specialisation:
    """A `KernelConfig` with every field filled in, and the facts of the problem that shape code.

    Kernels receive it as `config`. Each attribute is a constant there.
    """

    kernel: str
    block_q: int
    block_k: int
    warps: int
    dtype: str
    head_dim: int  # of Q and K
    head_dim_v: int
    causal: bool

    def as_kernel_config(self) -> KernelConfig:
        return KernelConfig(**{f.name: getattr(self, f.name) for f in fields(KernelConfig)})

    # ---- Geometry ----

    @cached_property
    def threads(self) -> int:
        return 32 * self.warps

    @cached_property
    def warp_rows(self) -> int:
        return self.block_q // self.warps

    @cached_property
    def m_tiles(self) -> int:
        """16-row tiles per warp."""
        return self.warp_rows // 16

    @cached_property
    def key_tiles(self) -> int:
        """8-column tiles across the scores."""
        return self.block_k // 8

    @cached_property
    def out_tiles(self) -> int:
        """8-column tiles across the output. `ldmatrix` feeds them in pairs."""
        return round_up(self.head_dim_v, 8 if self.kernel == "simple" else 16) // 8

    @cached_property
    def row_pitch(self) -> int:
        """Values in a row of a plain tile. 16 spare bytes start each row in another bank."""
        return round_up(max(self.head_dim, self.head_dim_v), 8) + 16 // self.real(0).itemsize

    @cached_property
    def shared_bytes(self) -> int:
        if self.kernel == "simple":
            return int((self.block_q + self.block_k) * self.row_pitch * self.real(0).itemsize)
        qk_row, v_row = 2 * round_up(self.head_dim, 32), 2 * round_up(self.head_dim_v, 32)
        q_and_k, out = (self.block_q + self.block_k) * qk_row, self.block_q * v_row
        return self.block_k * v_row + max(q_and_k, out)

    @cached_property
    def registers_at_start(self) -> int:
        return min(255, 65536 // self.threads // 8 * 8)

    @cached_property
    def register_demands(self) -> list[tuple[int, int]]:
        """Pairs of what a thread needs and what it has. Here, for the scores and output alone."""
        return [(4 * self.m_tiles * (self.key_tiles + self.out_tiles), self.registers_at_start)]

    # ---- Numbers ----

    @cached_property
    def element(self) -> Any:
        """The type in global memory. Numba sees a 16-bit float as its bits."""
        return np.uint16 if ITEM_BYTES[self.dtype] == 2 else self.real

    @cached_property
    def real(self) -> Any:
        """The type of scores and weights."""
        return np.float64 if self.dtype == "float64" else np.float32

    @cached_property
    def total(self) -> Any:
        """The type of sums over all keys: wider than the inputs, or a long sum would lose bits."""
        return np.float32 if ITEM_BYTES[self.dtype] == 2 else np.float64

    @cached_property
    def optimized_softmax(self) -> bool:
        """Whether the softmax takes the short cuts that only 16-bit results leave room for."""
        return self.kernel != "simple"

    @cached_property
    def from_element(self) -> Any:
        widen = {"float16": arithmetic.from_float16, "bfloat16": arithmetic.from_bfloat16}
        return widen.get(self.dtype, self.real)

    @cached_property
    def to_element(self) -> Any:
        narrow = {"float16": arithmetic.to_float16, "bfloat16": arithmetic.to_bfloat16}
        return narrow.get(self.dtype, self.real)

    @cached_property
    def mma(self) -> Callable[..., None]:
        return {"float16": ampere.mma_float16, "bfloat16": ampere.mma_bfloat16}[self.dtype]

    @cached_property
    def pack(self) -> Callable[..., int]:
        return {"float16": ampere.pack_float16, "bfloat16": ampere.pack_bfloat16}[self.dtype]
