"""Global and shared memory, with every access checked for bounds and alignment."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..language.threads import SimulationError


class CheckedMemory:
    """Implements `language.memory.Memory`."""

    def __init__(self, name: str, start: int, content: NDArray[np.uint8]) -> None:
        self._name = name
        self._start = start
        self._content = content
        self._bytes = content.data
        self._size = len(content)

    @classmethod
    def shared(cls, size: int) -> "CheckedMemory":
        # All ones is a NaN in every float type, so a value that was never written shows.
        return cls("shared memory", 0, np.full(size, 0xFF, np.uint8))

    @classmethod
    def of_host(cls, name: str, address: int, span: range) -> "CheckedMemory":
        """The caller's own array, in place."""
        start = address + span.start
        content = (ctypes.c_uint8 * len(span)).from_address(start)
        return cls(name, start, np.ctypeslib.as_array(content))

    def load(self, address: int, dtype: np.dtype[Any]) -> Any:
        return np.frombuffer(self._bytes, dtype, 1, self._offset(address, dtype.itemsize))[0]

    def store(self, address: int, dtype: np.dtype[Any], value: Any) -> None:
        np.frombuffer(self._bytes, dtype, 1, self._offset(address, dtype.itemsize))[0] = value

    def read(self, address: int, size: int) -> bytes:
        offset = self._offset(address, size)
        return self._bytes[offset : offset + size].tobytes()

    def write(self, address: int, data: bytes) -> None:
        offset = self._offset(address, len(data))
        self._bytes[offset : offset + len(data)] = data

    def read_chunks(self, addresses: NDArray[Any]) -> NDArray[np.uint8]:
        return self._content[self._chunk_offsets(addresses)]

    def write_chunks(self, addresses: NDArray[Any], chunks: NDArray[np.uint8]) -> None:
        self._content[self._chunk_offsets(addresses)] = chunks

    def _chunk_offsets(self, addresses: NDArray[Any]) -> NDArray[Any]:
        offsets = addresses - self._start
        for faulty in addresses[(offsets < 0) | (offsets > self._size - 16) | (addresses % 16 > 0)]:
            self._offset(int(faulty), 16)
        return offsets[:, None] + np.arange(16)

    def _offset(self, address: int, size: int) -> int:
        offset = address - self._start
        if not 0 <= offset <= self._size - size:
            raise SimulationError(f"out of bounds: {size} bytes at offset {offset} of {self}")
        if address % size:
            raise SimulationError(f"misaligned: {size} bytes at offset {offset} of {self}")
        return offset

    def __str__(self) -> str:
        return f"{self._name} ({self._size} bytes)"
