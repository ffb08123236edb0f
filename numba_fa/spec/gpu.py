"""The properties of a GPU that decide which kernel to run."""

from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    shared_bytes: int  # the limit for one thread block
    multiprocessors: int
    l2_bytes: int

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability[0]}{self.capability[1]}"

    @property
    def overlaps_kernels(self) -> bool:
        """Whether a kernel can start before the previous one has ended."""
        return self.capability >= (9, 0)

    def __str__(self) -> str:
        return f"{self.name} ({self.architecture})"


_KB, _MB = 2**10, 2**20

ARCHITECTURES = {
    gpu.architecture: gpu
    for gpu in (
        Gpu("T4", (7, 5), 64 * _KB, 40, 4 * _MB),
        Gpu("A100", (8, 0), 163 * _KB, 108, 40 * _MB),
        Gpu("RTX 3090", (8, 6), 99 * _KB, 82, 6 * _MB),
        Gpu("Jetson AGX Orin", (8, 7), 163 * _KB, 16, 4 * _MB),
        Gpu("L4", (8, 9), 99 * _KB, 58, 48 * _MB),
        Gpu("H100", (9, 0), 227 * _KB, 132, 50 * _MB),
        Gpu("B200", (10, 0), 227 * _KB, 148, 126 * _MB),
        Gpu("B300", (10, 3), 227 * _KB, 148, 126 * _MB),
        Gpu("Jetson AGX Thor", (11, 0), 227 * _KB, 20, 32 * _MB),
        Gpu("RTX 5090", (12, 0), 99 * _KB, 170, 96 * _MB),
        Gpu("GB10", (12, 1), 99 * _KB, 48, 24 * _MB),
    )
}
"""One GPU per architecture. Its other GPUs have as much shared memory, so use the same kernels."""
