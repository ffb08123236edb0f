"""A launch's arguments in the form that `cuLaunchKernel` takes: a table of pointers to values."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from .._work import Launch
from ..language.tensor_maps import WORDS
from ..language.types import TENSOR_MAP, MachineType, map_fields

_MAP, _POINTER, _NUMBER = range(3)  # in the order of their cells


class ArgumentPacker:
    """Packs all but the addresses once, since only they change from call to call."""

    def __init__(self, launch: Launch) -> None:
        fields: list[tuple[MachineType, Any]] = []  # Numba flattens a struct into its fields
        map_fields(lambda kind, value: fields.append((kind, value)), launch.arguments)
        sorts = [
            _MAP if x is TENSOR_MAP else _POINTER if x.is_pointer else _NUMBER for x, _ in fields
        ]
        maps, pointers, numbers = (
            [field for field, sort in zip(fields, sorts, strict=True) if sort == wanted]
            for wanted in (_MAP, _POINTER, _NUMBER)
        )
        self._map_buffers = [value.data for _, value in maps]
        self._encode_maps: Any = None
        if maps:
            from ._tensor_maps import encoder

            self._encode_maps = encoder([value for _, value in maps])
        self._buffers = [value for _, value in pointers]
        self._numbers = b"".join(
            kind.resolve(launch.config).type(value).tobytes().ljust(8, b"\0")
            for kind, value in numbers
        )
        layout = f"{8 * WORDS * len(maps)}s{len(pointers)}Q{len(self._numbers)}s"
        self._pack_into = struct.Struct(layout).pack_into
        self._table = _table(tuple(sorts))

    def pack(self, addresses: Sequence[int]) -> int:
        """The address of the table. It holds until this thread's next call."""
        find, (cells, table_address) = addresses.__getitem__, self._table.storage
        maps = self._encode_maps(*map(find, self._map_buffers)) if self._map_buffers else b""
        self._pack_into(cells, 0, maps, *map(find, self._buffers), self._numbers)
        return table_address


class _Table(threading.local):
    """An 8-byte cell for each word of the arguments. Each host thread gets its own."""

    def __init__(self, sorts: tuple[int, ...]) -> None:
        words = [sort for sort in sorts for _ in range(WORDS if sort == _MAP else 1)]
        room = ctypes.create_string_buffer(8 * len(words) + 64)
        padding = -ctypes.addressof(room) % 64  # for the tensor maps
        start = ctypes.addressof(room) + padding
        self._entries = (ctypes.c_void_p * len(words))()
        for cell, word in enumerate(sorted(range(len(words)), key=words.__getitem__)):
            self._entries[word] = start + 8 * cell
        cells = (ctypes.c_uint64 * len(words)).from_buffer(room, padding)
        self.storage = cells, ctypes.addressof(self._entries)


_table = cache(_Table)
