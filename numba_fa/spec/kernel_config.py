"""The user's choice of kernel, tile sizes and optimisations."""

import numbers
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any, Literal

import numpy as np

KERNELS = ("simple", "mma", "wgmma")

TILE_SIZES = ("block_q", "block_k", "warps")
LOAD_TILES = ("q_load_tiles", "k_load_tiles", "v_load_tiles")
FLAGS = (
    "async_copy",
    "eager_load_blocks",
    "swizzled",
    "double_buffer_loads",
    "optimized_softmax",
    "descending_keys",
    "staged_output",
)
SWITCHES = (*FLAGS, *LOAD_TILES)

LoadTiles = int | Literal["all"]

_LARGEST = dict(zip((*TILE_SIZES, *LOAD_TILES), (512, 256, 16, 16, 256, 256), strict=True))


@dataclass(frozen=True)
class KernelConfig:
    """A choice of kernel and its tuning. A field left as None gets the best value for the call.

    A combination that could never work is refused at construction. One that does not suit the
    arrays or the GPU is refused when it is used. Both raise a `ValueError` that gives the reason.

    Attributes:
        kernel: "wgmma" (sm_90), "mma" (sm_80 and later) or "simple" (any GPU). The first two use
            tensor cores, and take any dtype but float64.
        block_q: Queries per thread block. Each warp takes a multiple of 16 of them, and in
            "wgmma" exactly 16.
        block_k: Keys per step of the main loop: a multiple of 16, or of 8 for "simple".
        warps: Warps that compute. "wgmma" takes 8, 12 or 16, and adds four warps that load.

    The other fields apply only to "mma", and setting one selects that kernel:
        async_copy: Fill shared memory with `cp.async`, not with loads and stores.
        eager_load_blocks: Fetch V during Q K^T, and the next K during P V.
        swizzled: Permute the chunks of each row in shared memory, so that banks do not conflict.
        q_load_tiles, k_load_tiles, v_load_tiles: How many 16x16 tiles of the operand go from shared
            memory to registers at a time, or "all". Q's count is per 16 rows, and with "all" Q is
            loaded once and stays in registers.
        double_buffer_loads: Load those tiles one batch ahead of the matrix products.
        optimized_softmax: Fold the scale into exp2's one multiply-add, and rescale the output
            only when a row's maximum has grown a lot, and never on the first block.
        descending_keys: Walk over the blocks of keys from the last to the first.
        staged_output: Write the result through shared memory, in stores of 16 bytes.
    """

    kernel: str | None = None
    _: KW_ONLY
    block_q: int | None = None
    block_k: int | None = None
    warps: int | None = None
    async_copy: bool | None = None
    eager_load_blocks: bool | None = None
    swizzled: bool | None = None
    q_load_tiles: LoadTiles | None = None
    k_load_tiles: LoadTiles | None = None
    v_load_tiles: LoadTiles | None = None
    double_buffer_loads: bool | None = None
    optimized_softmax: bool | None = None
    descending_keys: bool | None = None
    staged_output: bool | None = None

    def __post_init__(self) -> None:
        if self.kernel is not None and not (
            isinstance(self.kernel, str) and self.kernel in KERNELS
        ):
            raise ValueError(f"kernel is {self.kernel!r}; use one of {KERNELS}, or None")
        for name in (*TILE_SIZES, *SWITCHES):
            if (value := getattr(self, name)) is not None:
                # Convert to Python's own types: Numba does not treat a NumPy scalar as a constant.
                object.__setattr__(self, name, (_flag if name in FLAGS else _count)(name, value))
        self._check_switches()
        self._check_divisibility()
        if self.kernel == "wgmma":
            self._check_warpgroups()

    def __hash__(self) -> int:
        """Hash only three fields: every call hashes its config, and the rest seldom differ."""
        return hash((self.kernel, self.block_q, self.block_k))

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in given_fields(self).items())
        return f"KernelConfig({', '.join(given)})"

    def _check_switches(self) -> None:
        if self.kernel not in (None, "mma") and (given := switches_of(self)):
            raise ValueError(
                f'kernel is "{self.kernel}", but only "mma" has the switch {next(iter(given))}; '
                'leave it out, or use kernel="mma"'
            )
        if self.double_buffer_loads and all(getattr(self, name) == "all" for name in LOAD_TILES):
            raise ValueError(
                'double_buffer_loads is True, but every operand is loaded "all" at once, so there '
                f"is no next batch to load; give one of {', '.join(LOAD_TILES)} a number"
            )

    def _check_warpgroups(self) -> None:
        rows = {self.block_q, self.warps and 16 * self.warps} - {None}
        if len(rows) > 1 or not rows <= {128, 192, 256}:
            raise ValueError(
                f'block_q is {self.block_q} and warps is {self.warps}, but "wgmma" gives 64 '
                "queries to each of two to four warpgroups; "
                "use 128 and 8, 192 and 12, or 256 and 16"
            )

    def _check_divisibility(self) -> None:
        rows = 16 * (self.warps or 1)
        if self.block_q is not None and self.block_q % rows:
            warps = f"each of {self.warps} warps" if self.warps else "a warp"
            raise ValueError(
                f"block_q is {self.block_q}, but {warps} takes whole tiles of 16 queries; "
                f"use a multiple of {rows}"
            )
        keys = 16 if self.kernel in ("mma", "wgmma") or switches_of(self) else 8
        if self.block_k is not None and self.block_k % keys:
            raise ValueError(
                f"block_k is {self.block_k}, but the kernel takes whole tiles of {keys} keys; "
                f"use a multiple of {keys}"
            )


def given_fields(config: KernelConfig) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if value is not None}


def switches_of(config: KernelConfig) -> dict[str, Any]:
    """Return the switches that are not None, by name."""
    return {name: value for name in SWITCHES if (value := getattr(config, name)) is not None}


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} is {value!r}; use True, False or None")
    return bool(value)


def _count(name: str, value: Any) -> LoadTiles:
    if name in LOAD_TILES and isinstance(value, str) and value == "all":
        return "all"
    other = ', or "all"' if name in LOAD_TILES else ""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; use an integer{other}, or None")
    if not 1 <= int(value) <= _LARGEST[name]:
        raise ValueError(f"{name} is {value}; use 1 to {_LARGEST[name]}{other}")
    return int(value)
