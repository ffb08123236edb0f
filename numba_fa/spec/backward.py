"""The base of the backward kernels' configs, and the config of the small kernels around them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..ptx import atomics
from .element import Element
from .frozen import frozen
from .specialisation import SPARE_REGISTERS, Specialisation, tile_width


@frozen(kw_only=True)
class BackwardSpecialisation(Specialisation):
    """A block holds `block_q` rows, and streams `block_k` in each step. Either may be the keys."""

    makes_d_qk: bool = False  # the pass computes dQ, or dK if it is transposed
    makes_d_ov: bool = False  # the pass computes dV
    adds_dq: bool = False  # a transposed pass adds up dQ as well
    adds_dbias: bool = False
    splits_queries: bool = False  # several transposed tasks share the queries of one tile of keys
    follows_gate: bool = False  # the gate, and not each block's statistics, signals rare cases
    clears_dq: bool = False  # `prepare` sets dQ's sums to 0
    adds_chunks: bool = False  # the GPU can add four floats in one instruction
    lse: Element = Element("float32")

    @cached_property
    def element(self) -> Element:
        """The type of all inputs and gradients. They trade places, so they must have one type."""
        return self.q_element

    @cached_property
    def qk(self) -> Self:
        """This config with both head dims set to Q's, so that forward code can work on Q and K."""
        return replace(self, head_dim_v=self.head_dim)

    @cached_property
    def ov(self) -> Self:
        """This config with both head dims set to V's, so that forward code can work on dO and V."""
        return replace(self, head_dim=self.head_dim_v)

    @cached_property
    def block_alignment(self) -> int:
        """Streamed queries start on whole blocks, as their statistics and dQ sums are stored."""
        return self.block_k if self.transposed else super().block_alignment

    @cached_property
    def refines(self) -> bool:
        """Whether the query pass finds what float32 lost of every lse, and not only of huge ones.

        In float32 the lse's rounding would always show.
        """
        return self.splits_operands

    @cached_property
    def gated(self) -> bool:
        """Whether this is a query pass that may exit at once, if no lse needs correcting."""
        return not (self.transposed or self.refines)

    @cached_property
    def reads_gate(self) -> bool:
        return self.gated or self.follows_gate

    @cached_property
    def finds_row_max(self) -> bool:
        """Whether the query pass tracks the maximum of each row that has a base.

        Scores that are already scaled can use the lse as their base, unless it has fewer bits.
        """
        is_base_enough = self.scales_first and self.element.bytes <= self.lse.bytes
        return not (self.transposed or is_base_enough)

    @cached_property
    def applies_cap_slopes(self) -> bool:
        """Whether dS must still be multiplied by the soft cap's derivative."""
        return self.softcapped

    @cached_property
    def has_varying_slope(self) -> bool:
        """Whether `score_mod`'s derivative depends on the score or its position."""
        derivative = self.score_mod_derivative
        return derivative is not None and any(map(derivative.uses, range(5)))

    @cached_property
    def keeps_mod_slopes(self) -> bool:
        """Whether `score_mod` needs a register for each score until dS is known."""
        gradients = self.capture_gradients
        return self.has_varying_slope or (gradients is not None and gradients.uses(0))

    @cached_property
    def ranks_sequences(self) -> bool:
        """Whether the longest of any packed sequences go first."""
        return self.varlen

    @cached_property
    def lowest(self) -> Any:
        """The lowest finite score."""
        return np.finfo(self.real).min

    @cached_property
    def hides_whole_rows(self) -> bool:
        """Whether some queries of a sequence may see no key, while others see some."""
        return self.causal or self.hides_early_keys

    @cached_property
    def notes(self) -> int:
        """The number of each query's statistics that go to shared memory."""
        return 3 if self.refines else 2

    @cached_property
    def add(self) -> Callable[..., None]:
        """The instruction that adds a `total` atomically."""
        return atomics.add_float64 if self.total is np.float64 else atomics.add_float32

    # ---- Shared memory, counted in values of `operand` ----

    @cached_property
    def _widths(self) -> tuple[int, int]:
        return tile_width(self.operand, self.head_dim), tile_width(self.operand, self.head_dim_v)

    @cached_property
    def streamed_values(self) -> int:
        return self.terms * self.block_k * sum(self._widths)

    @cached_property
    def ds_values(self) -> int:
        return self.block_q * tile_width(self.operand, self.block_k) if self.adds_dq else 0

    @cached_property
    def stat_bytes(self) -> int:
        return self.notes * self.block_k * np.dtype(self.real).itemsize if self.transposed else 0

    @cached_property
    def stat_values(self) -> int:
        return self.stat_bytes // self.operand.bytes

    # ---- Registers ----

    @cached_property
    def registers_needed(self) -> int:
        """The gradients, S, dP and any derivatives of the scores are all in registers at once."""
        blocks = 1 + self.makes_d_qk * (1 + self.applies_cap_slopes + self.keeps_mod_slopes)
        sums = self.makes_d_qk * self.qk.out_tiles + self.makes_d_ov * self.ov.out_tiles
        if self.splits_operands:  # the terms of P and dS take the place of the values
            sums += (self.makes_d_qk + self.makes_d_ov) * max(
                self.weight_blocks - self.key_tiles, 0
            )
        return 4 * self.m_tiles * (blocks * self.key_tiles + sums) + SPARE_REGISTERS

    # ---- Adding up dQ ----

    @cached_property
    def can_share_dq(self) -> bool:
        """Whether the warps of a block can divide a step's dQ evenly among themselves."""
        return False

    @cached_property
    def dq_fills_tiles(self) -> bool:
        """Whether dQ is exactly as wide as K's tile, so that no column needs a bounds check."""
        return self.head_dim == self._widths[0]


@frozen(kw_only=True)
class Helper(BackwardSpecialisation):
    """The config of the small kernels that run before and after the passes of any family."""

    passes_refine: bool
    passes_move_chunks: bool

    @cached_property
    def moves_chunks(self) -> bool:
        return self.passes_move_chunks

    @cached_property
    def refines(self) -> bool:
        return self.passes_refine

    @cached_property
    def ranks_sequences(self) -> bool:
        """These kernels take their tiles in the order of the padded rows, and so cover them all."""
        return False

    @cached_property
    def resident_blocks(self) -> int:
        """The compiler must leave registers for so many blocks, which keep the memory busy."""
        return 1024 // self.threads if self.clears_dq else 1

    @cached_property
    def row_rounds(self) -> int:
        """The number of rows that each eight threads of `prepare` take."""
        return 8 * self.block_q // self.threads

    @cached_property
    def shared_bytes(self) -> int:
        return 8 * self.warps
