"""The "mma" family, for the tensor cores of sm_80 and later."""

from collections.abc import Iterator
from typing import Any

from ...kernels.ampere.backward_mma import attention_backward
from ...kernels.ampere.forward_mma import attention_forward
from ...spec.ampere import AmpereBackward, AmpereSpecialisation
from ...spec.element import Elements
from ...spec.gpu import Gpu
from ...spec.specialisation import Specialisation
from .family import Family, Problem, Tiles, decoding_tiles


class Ampere(Family):
    name = "mma"
    forward, backward = staticmethod(attention_forward), staticmethod(attention_backward)
    forward_config, backward_config = AmpereSpecialisation, AmpereBackward
    searched_tiles = (64, 128, 256), (32, 48, 64, 128), (4, 8)
    backward_plans = ("qkv",), ("qk", "v"), ("q", "kv"), ("q", "k", "v")

    def why_not(self, gpu: Gpu, elements: Elements) -> str | None:
        too_old = f"needs sm_80 or later, and the GPU is {gpu}" if gpu.capability < (8, 0) else None
        return super().why_not(gpu, elements) or too_old

    def fewest_keys_to_add(self, config: Specialisation, has_few_tasks: bool) -> int:
        return 2 * config.block_q

    def forward_tiles(self, problem: Problem) -> Iterator[Tiles]:
        widest, rows = problem.widest, problem.packed_rows
        if problem.is_bulky:
            yield from _bulky_tiles(problem)
            return
        if rows:
            yield decoding_tiles(64 if widest <= 128 else 32, rows)
        if problem.elements.converts:  # widening takes registers
            yield Tiles(128, 64 if widest <= 64 else 32, 4 if widest <= 128 else 8)
        # Two row tiles per warp halve the reads of K and V. Keys get the registers that O leaves.
        if widest <= 128:
            yield Tiles(128, 128 if widest <= 64 else 64 if widest <= 96 else 48, 4)
        if widest > 192:
            yield Tiles(128, 128, 8)
        yield from (Tiles(64, 64, 4), Tiles(64, 32, 4), Tiles(64, 16, 4), Tiles(16, 16, 1))

    def backward_tiles(self, problem: Problem, gpu: Gpu) -> Iterator[Tiles]:
        widest, features = problem.widest, problem.features
        if problem.is_bulky:
            yield from _bulky_tiles(problem)
            return
        # Two row tiles per warp halve the reads of the streamed tiles.
        yield from (Tiles(128, 64, 4), Tiles(128, 32, 4)) if widest <= 128 else ()
        # Short blocks waste less on the diagonal, but two must fit on a multiprocessor.
        if features.causal and widest <= 128 and gpu.shared_bytes >= 227 * 1024:
            yield Tiles(64, 64, 4)
        yield from (Tiles(128, 64, 8), Tiles(128, 32, 8), Tiles(64, 32, 4))
        yield from (Tiles(64, 16, 4), Tiles(32, 16, 2), Tiles(16, 16, 1))

    def fields(self, problem: Problem, columns: int) -> dict[str, Any]:
        has_two_tiles = not problem.features.shares_kv
        return super().fields(problem, columns) | {"eager_load_blocks": has_two_tiles}

    def why_switches_misfit(self, config: AmpereSpecialisation) -> str | None:
        if not config.has_switches:
            return 'the switches of "mma" need 16-bit inputs and outputs, up to head_dim 256'
        dims, limits = f"{config.head_dim} (V: {config.head_dim_v})", config.most_load_tiles.items()
        tiles = f"with block_k={config.block_k} at head_dim {dims}"
        for name, most in limits:
            if (count := config.load_tiles(name)) > most:
                advice = f'use 1 to {most}, or "all"'
                return f"{name} is {count}, but {tiles} the operand has {most}; {advice}"
        if config.double_buffer_loads and all(config.load_tiles(x) == most for x, most in limits):
            reason = f"{tiles} each operand is one batch"
            return f"double_buffer_loads is True, but {reason}; use smaller ones"
        return None


def _bulky_tiles(problem: Problem) -> Iterator[Tiles]:
    if problem.packed_rows:
        yield decoding_tiles(16 if problem.elements.splits_operands else 32, problem.packed_rows)
    if problem.widest <= 64:
        yield Tiles(128, 32, 4)
    if problem.widest <= 128:
        yield Tiles(128, 32, 8)
    if problem.widest <= 128 or not problem.elements.splits_operands:  # or the terms would spill
        yield Tiles(64, 32, 4)
    yield from (Tiles(64, 16, 4), Tiles(32, 16, 2), Tiles(16, 16, 1))
