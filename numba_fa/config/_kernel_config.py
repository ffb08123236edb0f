"""The user's choice of kernel and tile sizes."""

import numbers
from dataclasses import KW_ONLY, dataclass

KERNELS = ("simple", "mma", "wgmma")

_LARGEST = {"block_q": 512, "block_k": 256, "warps": 16}


@dataclass(frozen=True)
class KernelConfig:
    """Selects a specialised kernel. A field left as None gets the best value for the problem.

    A combination that could never work is refused here, and one that does not suit the arrays or
    the GPU when it is used. Both raise a `ValueError` that gives the reason.

    Attributes:
        kernel: "wgmma" (sm_90), "mma" (sm_80 and later) or "simple" (any GPU). The first two use
            tensor cores, and take float16 or bfloat16.
        block_q: Queries per thread block. Each warp takes a multiple of 16 of them, and in
            "wgmma" exactly 16.
        block_k: Keys per step of the main loop: a multiple of 16, or of 8 for "simple".
        warps: Warps that compute: 8, 12 or 16 in "wgmma", where four more load.
    """

    kernel: str | None = None
    _: KW_ONLY
    block_q: int | None = None
    block_k: int | None = None
    warps: int | None = None

    def __post_init__(self) -> None:
        if self.kernel is not None and not (
            isinstance(self.kernel, str) and self.kernel in KERNELS
        ):
            raise ValueError(f"kernel is {self.kernel!r}; use one of {KERNELS}, or None")
        for name, largest in _LARGEST.items():
            value = getattr(self, name)
            if value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, numbers.Integral):
                raise TypeError(f"{name} is {value!r}; use an integer, or None")
            if not 1 <= int(value) <= largest:
                raise ValueError(f"{name} is {value}; use 1 to {largest}")
            object.__setattr__(self, name, int(value))  # a NumPy integer is no constant to Numba
        self._check_divisibility()
        if self.kernel == "wgmma":
            self._check_warpgroups()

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
        keys = 16 if self.kernel in ("mma", "wgmma") else 8
        if self.block_k is not None and self.block_k % keys:
            raise ValueError(
                f"block_k is {self.block_k}, but the kernel takes whole tiles of {keys} keys; "
                f"use a multiple of {keys}"
            )
