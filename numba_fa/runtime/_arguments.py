"""A launch's arguments in the form that `cuLaunchKernel` takes: a table of pointers to values."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from .._work import Launch
from ..language.types import MachineType, map_fields


class ArgumentPacker:
    """Packs all but the addresses once, since only they change from call to call."""

    def __init__(self, launch: Launch) -> None:
        fields: list[tuple[MachineType, Any]] = []  # Numba flattens a struct into its fields
        map_fields(lambda kind, value: fields.append((kind, value)), launch.arguments)
        self._buffers = [value for kind, value in fields if kind.is_pointer]
        self._numbers = b"".join(
            kind.resolve(launch.config).type(value).tobytes().ljust(8, b"\0")
            for kind, value in fields
            if not kind.is_pointer
        )
        self._pack_into = struct.Struct(f"{len(self._buffers)}Q{len(self._numbers)}s").pack_into
        self._table = _table(tuple(kind.is_pointer for kind, _ in fields))

    def pack(self, addresses: Sequence[int]) -> int:
        """The address of the table. It holds until this thread's next call."""
        cells, table_address = self._table.storage
        self._pack_into(cells, 0, *map(addresses.__getitem__, self._buffers), self._numbers)
        return table_address


class _Table(threading.local):
    """An 8-byte cell for each argument, the pointers first. Each host thread gets its own."""

    def __init__(self, is_pointer: tuple[bool, ...]) -> None:
        count = len(is_pointer)
        cells = (ctypes.c_uint64 * count)()
        self._entries = (ctypes.c_void_p * count)()
        for cell, argument in enumerate(sorted(range(count), key=lambda i: not is_pointer[i])):
            self._entries[argument] = ctypes.addressof(cells) + 8 * cell
        self.storage = cells, ctypes.addressof(self._entries)


_table = cache(_Table)
