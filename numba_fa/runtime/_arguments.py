"""A launch's arguments in the form that `cuLaunchKernel` takes: a table of pointers to values."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from .._work import Launch
from ..language.tensor_maps import WORDS, TensorMap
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
        self._maps: list[TensorMap] = [value for _, value in maps]
        self._encoded_maps = b""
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
        if self._maps and not self._encoded_maps:
            from ._tensor_maps import encode

            self._encoded_maps = b"".join(encode(x, addresses[x.data]) for x in self._maps)
        cells, table_address, map_movers = self._table.storage
        pointers = map(addresses.__getitem__, self._buffers)
        self._pack_into(cells, 0, self._encoded_maps, *pointers, self._numbers)
        for move, tensor_map in zip(map_movers, self._maps, strict=False):
            move(addresses[tensor_map.data])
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
        movers = []
        if _MAP in sorts:
            from ._tensor_maps import mover

            movers = [mover(start + 8 * WORDS * i) for i in range(sorts.count(_MAP))]
        cells = (ctypes.c_uint64 * len(words)).from_buffer(room, padding)
        self.storage = cells, ctypes.addressof(self._entries), movers


_table = cache(_Table)
