"""Completes a `KernelConfig` for a problem and a GPU, or says why that cannot be done."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ._gpu import Gpu
from ._kernel_config import KernelConfig
from ._specialisation import ITEM_BYTES, Specialisation, round_up

_REGISTERS_PER_THREAD, _REGISTERS_PER_BLOCK = 255, 65536


class Tiles(NamedTuple):
    block_q: int
    block_k: int
    warps: int


def specialise(
    config: KernelConfig, gpu: Gpu, dtype: str, head_dim: int, head_dim_v: int, causal: bool
) -> Specialisation:
    """The first of the preferred tilings that agrees with `config` and fits the GPU."""
    kernel = _choose_kernel(config, gpu, dtype)
    config = replace(config, kernel=kernel)  # checks block_k against this kernel
    if kernel != "simple":  # it moves whole chunks of 8 values
        head_dim, head_dim_v = round_up(head_dim, 8), round_up(head_dim_v, 8)

    for tiles in _preferred_tiles(kernel, head_dim, head_dim_v):
        candidate = Specialisation(
            kernel, *_overridden(tiles, config), dtype, head_dim, head_dim_v, causal
        )
        obstacle = _obstacle(candidate, gpu)
        if obstacle is None:
            return candidate
    raise ValueError(
        f"config: block_q={candidate.block_q}, block_k={candidate.block_k} and "
        f"warps={candidate.warps} at head_dim {head_dim} (V: {head_dim_v}) need {obstacle}"
    )


def _choose_kernel(config: KernelConfig, gpu: Gpu, dtype: str) -> str:
    if ITEM_BYTES[dtype] != 2:
        obstacle = f"takes float16 or bfloat16, and the arrays are {dtype}"
    elif gpu.capability < (8, 0):
        obstacle = f"needs sm_80 or later, and the GPU is {gpu}"
    else:
        return config.kernel or "mma"
    if config.kernel not in (None, "simple"):
        raise ValueError(f'config: kernel "{config.kernel}" {obstacle}; use kernel="simple"')
    return "simple"


def _preferred_tiles(kernel: str, head_dim: int, head_dim_v: int) -> Iterator[Tiles]:
    """From the fastest to the smallest."""
    if kernel == "simple":
        yield from (Tiles(64, 32, 4), Tiles(32, 16, 2), Tiles(16, 8, 1))
        return
    # Two row tiles per warp halve the reads of K and V. The keys get the registers that O leaves.
    widest = max(head_dim, head_dim_v)
    if widest <= 128:
        yield Tiles(128, 128 if widest <= 64 else 64 if widest <= 96 else 48, 4)
    if widest > 192:
        yield Tiles(128, 128, 8)
    yield from (Tiles(64, 64, 4), Tiles(64, 32, 4), Tiles(64, 16, 4), Tiles(16, 16, 1))


def _overridden(tiles: Tiles, config: KernelConfig) -> Tiles:
    warp_rows = tiles.block_q // tiles.warps
    warps = config.warps or tiles.warps
    block_q = config.block_q or warps * warp_rows
    if config.block_q and not config.warps:
        # As few rows as possible beyond the preferred, and then the nearest number of warps.
        counts = [n for n in range(1, 17) if block_q % (16 * n) == 0]
        warps = min(counts, key=lambda n: (max(block_q // n, warp_rows), abs(n - tiles.warps)))
    return Tiles(block_q, config.block_k or tiles.block_k, warps)


def _obstacle(config: Specialisation, gpu: Gpu) -> str | None:
    if config.shared_bytes > gpu.shared_bytes:
        return (
            f"{config.shared_bytes:,} bytes of shared memory, and {gpu} has {gpu.shared_bytes:,} "
            "for a block; use a smaller block_q or block_k"
        )
    needed = 4 * config.m_tiles * (config.key_tiles + config.out_tiles)
    available = min(_REGISTERS_PER_THREAD, _REGISTERS_PER_BLOCK // config.threads)
    if config.kernel != "simple" and needed > available:
        return (
            f"{needed} registers per thread for the scores and the output alone, and a thread has "
            f"{available}; use a smaller block_k, or fewer queries per warp"
        )
    return None
