"""The configs of the "mma" kernels, for the tensor cores of sm_80 and later."""

from functools import cached_property

from .backward import BackwardSpecialisation
from .element import Element
from .frozen import frozen
from .kernel_config import SWITCHES, TILE_SIZES, KernelConfig, LoadTiles
from .specialisation import Specialisation, round_up, tile_width


@frozen()
class AmpereSpecialisation(Specialisation):
    """`KernelConfig` explains the switches. Their defaults here are the fastest values."""

    eager_load_blocks: bool = True
    q_load_tiles: LoadTiles = 1
    k_load_tiles: LoadTiles = 1
    v_load_tiles: LoadTiles = 1
    double_buffer_loads: bool = False
    descending_keys: bool = False
    staged_output: bool = True

    def as_kernel_config(self) -> KernelConfig:
        names = *TILE_SIZES, *SWITCHES * self.has_switches
        return KernelConfig(self.kernel, **{name: getattr(self, name) for name in names})

    @cached_property
    def has_switches(self) -> bool:
        """Whether every switch applies. Converted values and wide heads take paths of their own."""
        return self.stores_chunks and not (self.converts or self.shares_kv)

    @cached_property
    def kv_tile_element(self) -> Element:
        """fp8 is widened only in registers, so that decoding can keep many copies in flight."""
        return self.kv_element if self.kv_element.is_float8 else self.operand

    @cached_property
    def shared_bytes(self) -> int:
        q = self._tile_bytes(self.operand, self.block_q, self.head_dim)
        k = self._tile_bytes(self.kv_tile_element, self.block_k, self.head_dim)
        v = self._tile_bytes(self.kv_tile_element, self.block_k, self.head_dim_v)
        out = self._tile_bytes(self.out_element, self.block_q, self.head_dim_v)
        return v * (not self.shares_kv) + max(q + k, out if self.stages_output else 0)

    def _tile_bytes(self, element: Element, rows: int, columns: int) -> int:
        return self.terms * rows * tile_width(element, columns) * element.bytes

    @cached_property
    def stages_output(self) -> bool:
        return (
            self.staged_output
            and self.stores_chunks
            and not (self.splits_operands or self.shares_kv)
        )

    @cached_property
    def register_demands(self) -> list[tuple[int, int]]:
        """Only the scores and the output are counted."""
        return [(4 * self.m_tiles * (self.key_tiles + self.out_tiles), self.registers_at_start)]

    # ---- Operands of `mma`, in 16x16 blocks: how many are loaded at a time, and held ----

    @cached_property
    def most_load_tiles(self) -> dict[str, int]:
        """The number of blocks that "all" stands for, for each operand."""
        return {
            "q_load_tiles": self.qk_steps,
            "k_load_tiles": self.qk_steps * self.pv_steps,
            "v_load_tiles": self.pv_steps * self.out_tiles // 2,
        }

    def load_tiles(self, name: str) -> int:
        return self.most_load_tiles[name] if getattr(self, name) == "all" else getattr(self, name)

    def _held_tiles(self, name: str) -> int:
        batches = 2 if self.double_buffer_loads else 1
        return min(batches * self.load_tiles(name), self.most_load_tiles[name])

    @cached_property
    def keeps_q(self) -> bool:
        return self.q_load_tiles == "all"

    @cached_property
    def q_batch(self) -> int:
        return self.m_tiles * self.load_tiles("q_load_tiles")

    @cached_property
    def k_batch(self) -> int:
        return self.load_tiles("k_load_tiles")

    @cached_property
    def v_batch(self) -> int:
        return self.load_tiles("v_load_tiles")

    @cached_property
    def q_slots(self) -> int:
        return self.m_tiles * self._held_tiles("q_load_tiles")

    @cached_property
    def k_slots(self) -> int:
        return self._held_tiles("k_load_tiles")

    @cached_property
    def v_slots(self) -> int:
        return self._held_tiles("v_load_tiles")


@frozen(kw_only=True)
class AmpereBackward(BackwardSpecialisation, AmpereSpecialisation):
    @cached_property
    def held_values(self) -> int:
        return self.terms * self.block_q * (sum if self.makes_d_qk else max)(self._widths)

    @cached_property
    def stage_values(self) -> int:
        values = self.streamed_values + self.ds_values + self.stat_values
        return round_up(values, self.operand.panel_values)

    @cached_property
    def shared_bytes(self) -> int:
        return self.operand.bytes * (self.held_values + 2 * self.stage_values)

    @cached_property
    def register_demands(self) -> list[tuple[int, int]]:
        return [(self.registers_needed, self.registers_at_start)]

    # ---- Dividing a step's dQ among the warps ----

    @cached_property
    def dq_warps_across(self) -> int:
        """The number of warps across dQ that loads the fewest operands.

        It is 0 if the warps cannot divide dQ evenly.
        """
        down, across = self.block_k // 16, self._widths[0] // 16
        loads = {
            n: down * n // self.warps + across // n
            for n in range(1, self.warps + 1)
            if self.warps % n == across % n == down * n % self.warps == 0
        }
        return min(loads, key=loads.__getitem__, default=0)

    @cached_property
    def can_share_dq(self) -> bool:
        return self.dq_warps_across > 0 and not self.splits_columns

    @cached_property
    def dq_m_tiles(self) -> int:
        return self.block_k // 16 * self.dq_warps_across // self.warps

    @cached_property
    def dq_n_tiles(self) -> int:
        return self._widths[0] // 8 // self.dq_warps_across
