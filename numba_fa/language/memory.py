"""Registers and pointers."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


class Memory(Protocol):
    """A range of global or shared memory, as the simulator provides it. Addresses count bytes."""

    def load(self, address: int, dtype: np.dtype[Any]) -> Any: ...

    def store(self, address: int, dtype: np.dtype[Any], value: Any) -> None: ...

    def read(self, address: int, size: int) -> bytes:
        """One access of `size` bytes, which must be aligned to that size."""

    def write(self, address: int, data: bytes) -> None:
        """One access of `len(data)` bytes, which must be aligned to that size."""

    def read_chunks(self, addresses: NDArray[Any]) -> NDArray[np.uint8]:
        """Many accesses of 16 bytes: a row for each address."""

    def write_chunks(self, addresses: NDArray[Any], chunks: NDArray[np.uint8]) -> None: ...


class Pointer:
    """A C pointer. Kernels may index it, and move it with `ptr`."""

    __slots__ = ("address", "dtype", "memory")

    def __init__(self, memory: Memory, address: int, dtype: np.dtype[Any]) -> None:
        self.memory = memory
        self.address = address
        self.dtype = dtype

    def __getitem__(self, index: int) -> Any:
        return self.memory.load(self.address + index * self.dtype.itemsize, self.dtype)

    def __setitem__(self, index: int, value: Any) -> None:
        self.memory.store(self.address + index * self.dtype.itemsize, self.dtype, value)

    def __repr__(self) -> str:
        return f"<{self.dtype} pointer to {self.address:#x} in {self.memory}>"


def registers(shape: tuple[int, ...], value: np.generic) -> NDArray[Any]:
    """An array of `value`s, private to the thread: a `cuda.local.array`.

    `shape` must be known at compile time. The array stays in registers if every index is known
    too, once loops are unrolled. As in C, it dies with the function that made it: never return it.
    """
    return np.full(shape, value)


def ptr(base: Any, *index: int) -> Any:
    """C's `&base[i][j]`, for a pointer or for `registers`. Omitted indices are 0.

    Unlike Numba's own indexing, it carries no code for negative indices.
    """
    if type(base) is Pointer:
        return Pointer(base.memory, base.address + index[0] * base.dtype.itemsize, base.dtype)
    return base[index]


def reinterpret(pointer: Pointer, dtype: type[np.generic]) -> Pointer:
    """C's `(dtype *)pointer`."""
    return Pointer(pointer.memory, pointer.address, np.dtype(dtype))
