"""The base of the configs, which hold all that an attention kernel knows at compile time."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from .element import Element, Elements
from .features import Features
from .frozen import frozen
from .kernel_config import TILE_SIZES, KernelConfig

CELL_TOKENS, CELL_KEYS = 64, 32
"""A cell of a block summary covers this many tokens and keys."""

SPARE_REGISTERS = 32
"""A thread needs this many registers besides those of its matrices.

With fewer, ptxas spills, and runs `wgmma` products one at a time.
"""

WIDEST_SUM = 256
"""A warp has the registers for so many columns of O or of a gradient. A wider head is *wide*."""


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def tile_width(element: Element, columns: int) -> int:
    """Return the values in a row of a `SharedTile`, whose narrowest panel has four chunks."""
    return round_up(columns, 4 * element.chunk_values)


@frozen()
class Specialisation(Features, Elements):
    """A `KernelConfig` with every field filled in, and the facts of a call that change the code.

    Kernels receive it as `config`, and each attribute is a constant there. Each kernel family has
    its own subclass.
    """

    kernel: str
    block_q: int
    block_k: int
    warps: int
    head_dim: int  # this is the width of Q and K
    head_dim_v: int
    # With 2, `warps` more warps repeat the scores, and sum the other half of a wide head's columns.
    column_groups: int = 1
    # Code that the families share reads these switches. Only "mma" lets the user set them.
    async_copy: bool = True
    swizzled: bool = True
    optimized_softmax: bool = True

    def as_kernel_config(self) -> KernelConfig:
        """Return the `KernelConfig` that selects this kernel again."""
        return KernelConfig(self.kernel, **{name: getattr(self, name) for name in TILE_SIZES})

    @cached_property
    def shared_bytes(self) -> int:
        """The shared memory that a thread block needs."""
        raise NotImplementedError

    @cached_property
    def register_demands(self) -> list[tuple[int, int]]:
        """Pairs of the registers that a thread needs and those that it has. Each pair must fit."""
        raise NotImplementedError

    # ---- Geometry ----

    @cached_property
    def all_warps(self) -> int:
        return self.warps * self.column_groups

    @cached_property
    def threads(self) -> int:
        return 32 * self.all_warps

    @cached_property
    def warp_rows(self) -> int:
        return self.block_q // self.warps

    @cached_property
    def m_tiles(self) -> int:
        """The number of 16-row tiles that each warp has."""
        return self.warp_rows // 16

    @cached_property
    def key_tiles(self) -> int:
        """The number of 8-column tiles across the scores."""
        return self.block_k // 8

    @cached_property
    def lane_scores(self) -> int:
        """The number of a block's scores that each lane holds."""
        return 4 * self.m_tiles * self.key_tiles

    @cached_property
    def pattern_words(self) -> int:
        """The number of registers that hold one bit for each of a lane's scores."""
        return -(-self.lane_scores // 32)

    @cached_property
    def out_tiles(self) -> int:
        """The number of 8-column tiles across a warp's output. `ldmatrix` loads V in pairs."""
        if self.splits_columns:
            half = round_up(self.v_width // 2, self.kv_tile_element.panel_values)
            return min(half, self.v_width) // 8
        return round_up(self.head_dim_v, 16 if self.moves_chunks else 8) // 8

    @cached_property
    def splits_columns(self) -> bool:
        return self.column_groups > 1

    @cached_property
    def second_column(self) -> int:
        """The second column group starts here. Both take whole panels, so they may overlap."""
        return self.v_width - 8 * self.out_tiles

    @cached_property
    def kv_tile_element(self) -> Element:
        """The type of K and V in shared memory."""
        return self.operand

    @cached_property
    def v_width(self) -> int:
        """The width of V's tile."""
        return tile_width(self.kv_tile_element, self.head_dim_v)

    @cached_property
    def stores_chunks(self) -> bool:
        """Whether results are gathered into chunks. Pairs of float32 fill sectors as they are."""
        return self.out_element.is_operand and not self.splits_columns

    @cached_property
    def qk_steps(self) -> int:
        """The number of tensor-core instructions along the sum in Q K^T."""
        return round_up(self.head_dim, self.operand.mma_k) // self.operand.mma_k

    @cached_property
    def pv_steps(self) -> int:
        """The number of tensor-core instructions along the sum in P V."""
        return self.block_k // self.operand.mma_k

    @cached_property
    def weight_blocks(self) -> int:
        """The number of 16x16 left operands that hold 16 rows of P."""
        return self.terms * self.pv_steps

    @cached_property
    def moves_chunks(self) -> bool:
        """Whether the kernel loads and stores 16 bytes at a time, and not single values."""
        return True

    @cached_property
    def block_alignment(self) -> int:
        """Blocks of keys start on multiples of this."""
        if self.dropout and not self.has_key_range:  # so a lane's weights share random bits
            return math.gcd(self.block_k, 16)
        return self.block_k if self.batch_invariant else 1

    @cached_property
    def known_alignment(self) -> int:
        """A power of two that divides the first key of each block, if there is a pattern."""
        if self.block_alignment > 1 or self.windowed or self.has_key_range:
            return math.gcd(self.block_alignment, 128)
        return math.gcd(self.block_k, CELL_KEYS)

    @cached_property
    def aligns_rows(self) -> bool:
        """Whether a task's first row is a token whose position is a multiple of `block_q`."""
        return not (self.packs_heads or (self.transposed and self.has_key_range))

    @cached_property
    def gathers_keys(self) -> bool:
        """Whether each row of K and V is looked up by itself, since any may be on another page."""
        return self.paged or self.starts_before_keys

    @cached_property
    def loads_at_once(self) -> int:
        """A thread that converts has so many loads of eight values in flight, in 32 registers."""
        return 16 // self.kv_element.bytes

    @cached_property
    def summary_rows(self) -> int:
        """The largest number of a block summary's rows that a task's queries can touch."""
        is_aligned = self.block_q % CELL_TOKENS == 0 and self.aligns_rows
        return round_up(self.block_q, CELL_TOKENS) // CELL_TOKENS + (not is_aligned)

    @cached_property
    def registers_at_start(self) -> int:
        """The number of registers that each thread can have at launch."""
        return min(255, 65536 // self.threads // 8 * 8)

    # ---- Numbers ----

    @cached_property
    def multiplies_float8(self) -> bool:
        """Whether the tensor cores take Q, K, P and V in fp8."""
        return False

    @cached_property
    def folds_descales(self) -> bool:
        """Whether the arrays of Q's and K's factors join each task's scale, and not each score."""
        return self.multiplies_float8 and any((self.q_scale, self.k_scale))

    @cached_property
    def max_trails(self) -> bool:
        """Whether the softmax's m may be below a block's maximum. fp8 has no range to spare."""
        return self.optimized_softmax and not self.multiplies_float8

    @cached_property
    def headroom(self) -> Any:
        """The softmax's m may trail the true maximum until a weight would pass 2 to this power.

        So m hardly ever moves. The weights must still fit the type that they are rounded to, and
        float16 ends at 2^16.
        """
        bits = min(self.operand.max_exponent - 1, 30)
        return np.float32(bits if self.optimized_softmax else 0)

    @cached_property
    def weight_shift(self) -> Any:
        """All weights are divided by 2 to this power, which cancels in O / l.

        In bfloat16 that keeps the weights below 1. Otherwise their product with a huge V would
        overflow.
        """
        may_overflow = self.operand.max_exponent + self.headroom > np.finfo(self.total).maxexp
        return self.headroom if may_overflow else np.float32(0)

    @cached_property
    def sink_lift(self) -> int:
        """An attention sink gets a weight of 2 to this power, which takes part of the headroom.

        float16 ends at 2^-24, and many weights below that can still add up to a visible share.
        """
        return 8 if self.optimized_softmax and not self.weight_shift else 0

    @cached_property
    def unit_weight(self) -> Any:
        """The weight of a score that equals m."""
        return np.float32(2.0**-self.weight_shift)

    @cached_property
    def speculative_softmax(self) -> bool:
        """Whether the softmax first tries its previous maximum, in `try_weights`."""
        return False

    @cached_property
    def guesses_max(self) -> bool:
        """Whether the first block gives a first m. With sinks, they do.

        For batch invariance, a row must start alike whether or not hidden blocks come first.
        """
        return not (self.sinks or (self.batch_invariant and self.hides_early_keys))

    @cached_property
    def guesses_from_block(self) -> bool:
        """Whether the first m takes a whole block, since a few scores may be hidden or too low.

        Peaked scores would often pass float16's small headroom.
        """
        return self.hides_early_keys or not self.weight_shift

    @cached_property
    def safe_sum(self) -> Any:
        """If a sum of weights is below this, none of them has exceeded the headroom."""
        return np.float32(0.99 * 2.0**self.headroom * self.unit_weight)

    @cached_property
    def flat_sum(self) -> Any:
        """A lane's weights in one block stay below this sum if its scores are about equal to m.

        That holds for most rows of ordinary scores, and for the zeros that pad a tile.
        """
        return np.float32(2 * (self.block_k // 4) * self.unit_weight)
