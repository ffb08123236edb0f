"""The configs of the "wgmma" kernels, for the TMA and the tensor cores of sm_90."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..ptx import hopper, wgmma
from .backward import BackwardSpecialisation
from .element import Element, Float8Operand
from .frozen import frozen
from .kernel_config import KernelConfig
from .specialisation import SPARE_REGISTERS, Specialisation, round_up

_SHARED_BYTES = 227 * 1024  # every sm_90 GPU has so many for a block
_MOST_STAGES = 4
# At most there are two barriers for each stage of five pipelines, two tasks, and two task numbers.
_CONTROL_BYTES = 16 * (2 + 3 * _MOST_STAGES + 1) + 2 * 64 + 16
STEP_WORDS = 3  # the producer announces a step in so many words of shared memory

# This maps the number of consumer warpgroups to the registers of a producer and a consumer thread.
_REGISTERS = {2: (24, 240), 3: (32, 160), 4: (32, 112)}
# The producer needs more registers if it looks up tasks, lengths, pages or a summary.
_REGISTERS_WITH_LOOKUPS = _REGISTERS | {2: (40, 232)}
# It needs more still to follow a list of tasks, or to gather wide rows.
_REGISTERS_TO_GATHER = _REGISTERS | {2: (56, 224)}
# To convert values, it holds them in registers while their loads are in flight.
_REGISTERS_TO_CONVERT = {2: (88, 208)}


@frozen()
class HopperSpecialisation(Specialisation):
    """`warps` counts the consumer warps, which take 16 queries each. The producer has four more."""

    maps_pages: bool = False  # the pages are large enough for the TMA
    has_uneven_tasks: bool = False  # pairs of causal tasks would keep the blocks unevenly busy

    def as_kernel_config(self) -> KernelConfig:
        if self.splits_columns:  # then the other sizes are no choice
            return KernelConfig(self.kernel, block_k=self.block_k)
        return super().as_kernel_config()

    @cached_property
    def groups(self) -> int:
        """The number of consumer warpgroups."""
        return self.all_warps // 4

    @cached_property
    def takes_turns(self) -> bool:
        """Whether the warpgroups start their products in a fixed order.

        Four warpgroups fall out of step by themselves, and a fixed order only holds them up. Those
        of a wide head wait for each other's P.
        """
        return self.groups < 4 and not self.splits_columns

    @cached_property
    def dynamic_schedule(self) -> bool:
        return super().dynamic_schedule or self.has_uneven_tasks

    @cached_property
    def threads(self) -> int:
        return 128 * (self.groups + 1)

    @cached_property
    def speculative_softmax(self) -> bool:
        """The softmax speculates unless the scores may keep rising or dropout changes P."""
        return self.max_trails and not (self.alibi_slopes or self.score_mod or self.dropout)

    @cached_property
    def waits_for_output(self) -> bool:
        """Whether P V ends within its step, which then releases V. Otherwise the next step does."""
        return self.multiplies_float8 or self.splits_columns

    # ---- Loading. The TMA copies boxes, and the producer's 128 threads gather all else. ----

    @cached_property
    def gathers_keys(self) -> bool:
        return (self.paged and not self.maps_pages) or self.starts_before_keys or self.converts

    @cached_property
    def maps_keys(self) -> bool:
        return not self.gathers_keys

    @cached_property
    def maps_queries(self) -> bool:
        return not (self.packs_heads or self.converts)

    @cached_property
    def has_one_producer(self) -> bool:
        """Whether the producer is a single thread, with nothing to gather or transpose."""
        return self.maps_queries and not self.multiplies_float8

    @cached_property
    def announces_steps(self) -> bool:
        """Whether only the producer searches the summary.

        That needs one thread that sends all of K, and consumers that all receive it.
        """
        is_wide = self.splits_columns or self.shares_kv
        return self.patterned and self.maps_keys and not (self.paged or is_wide)

    # ---- Registers ----

    @cached_property
    def _register_shares(self) -> tuple[int, int]:
        looks_up = self.dynamic_schedule or self.per_task_key_range
        shares = _REGISTERS_WITH_LOOKUPS if looks_up else _REGISTERS
        if self.converts or self.lists_tasks or (self.packs_heads and self.qk_width > 128):
            shares = _REGISTERS_TO_CONVERT if self.converts else _REGISTERS_TO_GATHER
        return shares.get(self.groups, (0, 0))

    @cached_property
    def registers_available(self) -> int:
        return self._register_shares[1]

    @cached_property
    def registers_needed(self) -> int:
        """S, P and O are all in registers at once. With terms, so is a step's part of O."""
        sums = self.out_tiles * (1 + self.splits_operands)
        return 4 * (self.key_tiles + self.weight_blocks + sums) + SPARE_REGISTERS

    @cached_property
    def register_demands(self) -> list[tuple[int, int]]:
        # ptxas holds each single instruction to what a thread had before `setmaxnreg`.
        widest_product = 4 * max(self.key_tiles, self.out_tiles) + SPARE_REGISTERS
        return [
            (self.registers_needed, self.registers_available),
            (widest_product, self.registers_at_start),
        ]

    @cached_property
    def query_blocks(self) -> int:
        """The number of 16x16 left operands that hold 16 rows of Q."""
        return self.terms * self.qk_steps

    @cached_property
    def q_in_registers(self) -> bool:
        """Whether Q is loaded into registers once for each task.

        That saves shared memory's bandwidth, and frees Q's stage for the next task. It needs
        `takes_turns`: in a loop without turns, CUDA 13.0's ptxas can give Q's registers to P as
        well.
        """
        fits = self.registers_needed + 4 * self.query_blocks <= self.registers_available
        if self.patterned or (self.lists_tasks and self.scales_first):
            return False  # a look-up for each score needs the few registers that are left
        return fits and self.takes_turns

    # ---- Shared memory ----

    @cached_property
    def qk_width(self) -> int:
        """The width of a tile of Q or K, rounded up to whole panels."""
        return round_up(self.head_dim, self.operand.panel_values)

    @cached_property
    def v_width(self) -> int:
        return round_up(self.head_dim_v, self.operand.panel_values)

    @cached_property
    def q_values(self) -> int:
        """The size of a stage of Q. Those of K and V follow."""
        return self.terms * self.block_q * self.qk_width

    @cached_property
    def k_values(self) -> int:
        return self.terms * self.block_k * self.qk_width

    @cached_property
    def v_values(self) -> int:
        return self.k_values if self.shares_kv else self.terms * self.block_k * self.v_width

    @cached_property
    def transposed_values(self) -> int:
        """The size of a stage of V's transpose, which only fp8 needs."""
        return 0

    @cached_property
    def q_stages(self) -> int:
        return 1 if self.q_in_registers or not self._fits(2, 2) else 2

    @cached_property
    def stages(self) -> int:
        """The number of stages of K, and of V. With two, one loads while the other is in use."""
        more = range(3, _MOST_STAGES + 1)
        return 2 + sum(self._fits(self.q_stages, n) for n in more)

    @cached_property
    def shared_bytes(self) -> int:
        return self.control_offset + self._control_bytes

    @cached_property
    def control_offset(self) -> int:
        """The offset in bytes of the barriers and the task slots, which follow the tiles."""
        return self._tile_bytes(self.q_stages, self.stages)

    @cached_property
    def slot_words(self) -> int:
        """The size of a task in shared memory."""
        return 16 if self.splits_keys else 12

    @cached_property
    def has_splits(self) -> bool:
        """Whether a task says which of several splits it is."""
        return self.splits_keys

    @cached_property
    def _control_bytes(self) -> int:
        return _CONTROL_BYTES + 4 * STEP_WORDS * (2 + _MOST_STAGES) * self.announces_steps

    def _fits(self, q_stages: int, stages: int) -> bool:
        return self._tile_bytes(q_stages, stages) + self._control_bytes <= _SHARED_BYTES

    def _tile_bytes(self, q_stages: int, stages: int) -> int:
        k_and_v = self.k_values + self.v_values * (not self.shares_kv) + self.transposed_values
        handed = 128 * 4 * (4 * self.weight_blocks + 2) * self.splits_columns  # these are P and m
        return self.operand.bytes * (q_stages * self.q_values + stages * k_and_v) + handed

    # ---- Instructions ----

    @cached_property
    def decrease_registers(self) -> Callable[[], None]:
        return hopper.SETMAXNREG[self._register_shares[0]]

    @cached_property
    def increase_registers(self) -> Callable[[], None]:
        return hopper.SETMAXNREG[self.registers_available]

    @cached_property
    def qk_from_registers(self) -> Callable[..., None]:
        return wgmma.WGMMA_RS[self.operand.dtype, self.block_k]

    @cached_property
    def qk_from_shared(self) -> Callable[..., None]:
        return wgmma.WGMMA_SS[self.operand.dtype, self.block_k]

    @cached_property
    def transposed_from_shared(self) -> Callable[..., None]:
        return wgmma.WGMMA_SS_TRANSPOSED[self.operand.dtype, 64]

    @cached_property
    def pv_from_registers(self) -> Callable[..., None]:
        return wgmma.WGMMA_RS_TRANSPOSED[self.operand.dtype, 8 * self.out_tiles]


@frozen()
class HopperFloat8(HopperSpecialisation):
    """The forward kernel on the fp8 tensor cores, for fp8 Q, K and V."""

    @cached_property
    def multiplies_float8(self) -> bool:
        return True

    @cached_property
    def q_element(self) -> Element:
        return Float8Operand()

    @cached_property
    def kv_element(self) -> Element:
        return Float8Operand()

    @cached_property
    def _register_shares(self) -> tuple[int, int]:
        shares = _REGISTERS_TO_GATHER if self.lists_tasks else _REGISTERS_WITH_LOOKUPS
        return shares[self.groups]

    # ---- P V is computed in *parts*, each of some columns. See `kernels.hopper.narrow_sums`. ----

    @cached_property
    def parts(self) -> int:
        return -(-self.head_dim_v // 64)

    @cached_property
    def parts_at_once(self) -> int:
        """One part runs while another is added, if the warpgroups are few enough to have room."""
        return min(self.parts, 2 if self.groups == 2 else 1)

    @cached_property
    def part_tiles(self) -> int:
        return round_up(-(-self.out_tiles // self.parts), 2)

    @cached_property
    def transposed_rows(self) -> int:
        return 8 * self.part_tiles * self.parts

    @cached_property
    def transposed_values(self) -> int:
        return self.transposed_rows * round_up(self.block_k, self.operand.panel_values)

    @cached_property
    def pv_from_registers(self) -> Callable[..., None]:
        return wgmma.WGMMA_RS[self.operand.dtype, 8 * self.part_tiles]

    @cached_property
    def registers_needed(self) -> int:
        """P replaces S as it is rounded, and then a part takes the rest of S's registers."""
        in_parts = self.weight_blocks + self.parts_at_once * self.part_tiles
        return 4 * (max(self.key_tiles, in_parts) + self.out_tiles) + SPARE_REGISTERS // 2

    @cached_property
    def register_demands(self) -> list[tuple[int, int]]:
        widest_product = 4 * max(self.key_tiles, self.part_tiles) + SPARE_REGISTERS
        return [
            (self.registers_needed, self.registers_available),
            (widest_product, self.registers_at_start),
        ]

    @cached_property
    def q_in_registers(self) -> bool:
        needed = self.registers_needed + 4 * self.query_blocks + SPARE_REGISTERS
        return needed <= self.registers_available and self.takes_turns

    # ---- Numbers ----

    @cached_property
    def weight_shift(self) -> Any:
        """A block's largest weight is 2^8, which leaves fp8's whole range to the others."""
        return np.float32(-8)


@frozen(kw_only=True)
class HopperBackward(BackwardSpecialisation, HopperSpecialisation):
    """`q_stages` counts the stages of held tiles, and `stages` those of streamed tiles."""

    # Two warpgroups hold the same keys, since one lacks the registers for both dK and dV.
    shares_weights: bool = False
    has_short_tasks: bool = False  # tasks have few steps, so the next one's tiles must come early

    @cached_property
    def all_warps(self) -> int:
        return super().all_warps * (1 + self.shares_weights)

    @cached_property
    def dv_role(self) -> Self:
        """With `shares_weights`, the first warpgroup computes P, hands it on, and sums dV."""
        return replace(self, makes_d_qk=False, adds_dbias=False)

    @cached_property
    def dk_role(self) -> Self:
        """The second warpgroup receives P, and sums dK."""
        return replace(self, makes_d_ov=False)

    @cached_property
    def sends_weights(self) -> bool:
        return self.shares_weights and not self.makes_d_qk

    @cached_property
    def receives_weights(self) -> bool:
        return self.shares_weights and not self.makes_d_ov

    @cached_property
    def applies_cap_slopes(self) -> bool:
        """With `shares_weights`, P is multiplied by that derivative before it is sent."""
        return self.softcapped and not self.shares_weights

    @cached_property
    def exchange_values(self) -> int:
        """The size of a stage of what the warpgroups hand each other: dS, or P in float32."""
        weights = self.block_q * self.block_k * 4 // self.operand.bytes
        return weights if self.shares_weights else self.ds_values

    @cached_property
    def dynamic_schedule(self) -> bool:
        """Tasks that start in order share their queries and dQ's sums in L2. Pairs would not."""
        return True

    @cached_property
    def _register_shares(self) -> tuple[int, int]:
        """The producer gets more registers only if the consumers have spare ones.

        One that looks up lengths always gets some more, since short tasks would wait for it.
        """
        has_room = self.registers_needed + SPARE_REGISTERS <= _REGISTERS_TO_GATHER[2][1]
        shares = _REGISTERS_WITH_LOOKUPS if self.per_task_key_range else _REGISTERS
        if self.converts or has_room:
            shares = _REGISTERS_TO_CONVERT if self.converts else _REGISTERS_TO_GATHER
        return shares.get(self.groups, (0, 0))

    @cached_property
    def announces_steps(self) -> bool:
        return self.patterned

    @cached_property
    def lanes_read_stages(self) -> bool:
        """Whether a step's stage holds more than tiles: row statistics, or the next step."""
        return self.transposed or self.announces_steps

    @cached_property
    def moves_registers(self) -> bool:
        """Whether the kernel uses `setmaxnreg`. A single consumer warpgroup has no need of it."""
        return self.groups > 1

    @cached_property
    def registers_available(self) -> int:
        return self._register_shares[1] if self.moves_registers else self.registers_at_start

    @cached_property
    def takes_turns(self) -> bool:
        """Narrow heads' products are too short to gain from turns, unless the groups share dQ."""
        return self.groups > 1 and (self.adds_dq or max(self._widths) > 64)

    @cached_property
    def q_in_registers(self) -> bool:
        return False

    @cached_property
    def has_splits(self) -> bool:
        return self.splits_queries

    @cached_property
    def register_demands(self) -> list[tuple[int, int]]:
        if self.shares_weights and self.makes_d_qk and self.makes_d_ov:
            return self.dv_role.register_demands + self.dk_role.register_demands
        part = max(self.qk.out_tiles, self.ov.out_tiles)
        widest = max(self.key_tiles, part)
        return [
            (self.registers_needed + 4 * part * self.splits_operands, self.registers_available),
            (4 * widest + SPARE_REGISTERS, self.registers_at_start),
        ]

    @cached_property
    def _widths(self) -> tuple[int, int]:
        return self.qk_width, self.v_width

    @cached_property
    def group_values(self) -> int:
        """The size of a warpgroup's held tiles. A pass that makes only dV does not hold V."""
        return self.terms * 64 * (self.qk_width + self.makes_d_qk * self.v_width)

    @cached_property
    def row_groups(self) -> int:
        """The number of warpgroups that hold rows of their own."""
        return self.warps // 4

    @cached_property
    def held_values(self) -> int:
        return self.row_groups * self.group_values

    @cached_property
    def can_share_dq(self) -> bool:
        """Whether a step's dQ has exactly one 64x64 piece for each warpgroup."""
        has_pieces = self.block_k * self.qk_width == self.groups * 64 * 64
        return has_pieces and self.block_k % 64 == 0 and self.groups > 1

    @cached_property
    def q_stages(self) -> int:
        """A second stage loads the next task's tiles early, at the cost of streamed stages."""
        return 2 if self._fits(2, 2 if self.has_short_tasks else 3) else 1

    def _tile_bytes(self, q_stages: int, stages: int) -> int:
        streamed = stages * (self.streamed_values + self.stat_values)
        exchanged = 2 * self.exchange_values
        return self.operand.bytes * (q_stages * self.held_values + streamed + exchanged)
