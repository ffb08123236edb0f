"""A launch's parameters in the form that `cuLaunchKernel` takes: a table of pointers to values."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from ..language.declarations import Config
from ..language.tensor_maps import WORDS
from ..language.types import TENSOR_MAP, MachineType, machine_types
from ..spec.launch import FAULT_RECORD

_MAP, _POINTER, _NUMBER = range(3)  # in the order of their cells
_CODES = {"int32": "i", "uint32": "I", "int64": "q", "uint64": "Q", "float32": "f", "float64": "d"}
_REMEMBERED_MAPS = 32  # an allocator hands out the same few addresses again and again

Pack = Callable[[Sequence[int]], int]
"""Takes the buffers' addresses, and returns the table's. The thread's next call overwrites it."""


class ParameterOffsets:
    """Where each field of a kernel's struct goes. That is the same for all launches of a config."""

    def __init__(self, config: Config, params: Any) -> None:
        """Work out the offsets from `params`, the struct of any one launch."""
        values, kinds = [params], dict[int, MachineType]()
        self._nested: list[int] = []

        def flatten(i: int) -> None:
            """Append a struct's fields to `values`. `kinds` gets their places in Numba's order."""
            cls: Any = type(values[i])  # a plain tuple is `Repeated`
            inner = [None] * len(values[i]) if cls is tuple else machine_types(cls).values()
            self._nested.append(i)
            values.extend(values[i])
            for place, kind in enumerate(inner, len(values) - len(inner)):
                if type(kind) is MachineType:
                    kinds[place] = kind
                elif values[place]:  # it is not `ABSENT`
                    flatten(place)

        flatten(0)
        sorts = {
            i: _MAP if x is TENSOR_MAP else _POINTER if x.is_pointer else _NUMBER
            for i, x in kinds.items()
        }
        maps, pointers, numbers = ([i for i in sorts if sorts[i] == y] for y in range(3))
        self._maps, self._pointers, self._numbers = map(_getter, (maps, pointers, numbers))
        dtypes = [kinds[i].resolve(config) for i in numbers]
        self._is_single = [x.name == "float32" for x in dtypes]
        self._packed = struct.Struct(
            "<" + "".join(f"{_CODES[x.name]}{8 - x.itemsize}x" for x in dtypes)
        )
        self._cells = struct.Struct(f"{8 * WORDS * len(maps)}s{len(pointers)}Q{self._packed.size}s")
        self._table = _Table([*sorts.values()])
        self.reports_faults = FAULT_RECORD in self._pointers(values)
        if maps:
            from .tensor_maps import encode_map

            self._encode_map = encode_map

    def bind(self, params: Any) -> Pack:
        """Pack all but the addresses now, since only they change from call to call."""
        values = [params]
        for i in self._nested:
            values += values[i]
        maps, buffers, numbers = self._maps(values), self._pointers(values), self._numbers(values)
        try:
            packed = self._packed.pack(*numbers)
        except OverflowError:  # `struct` refuses a number that rounds to infinity
            pairs = zip(numbers, self._is_single, strict=True)
            packed = self._packed.pack(*(ctypes.c_float(x).value if y else x for x, y in pairs))
        pointers, pack_into, table = _getter(buffers), self._cells.pack_into, self._table
        mapped, encodings = _getter([x.data for x in maps]), {(): b""}

        def pack(addresses: Sequence[int]) -> int:
            if (encoded := encodings.get(key := mapped(addresses))) is None:
                if len(encodings) > _REMEMBERED_MAPS:
                    encodings.clear()
                encoded = encodings[key] = b"".join(map(self._encode_map, maps, key))
            cells, table_address = table.storage
            pack_into(cells, 0, encoded, *pointers(addresses), packed)
            return table_address

        return pack


def _getter(places: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """Return an `itemgetter` that gives a tuple for any number of places."""
    return itemgetter(*places) if len(places) > 1 else lambda x: (x[places[0]],) if places else ()


class _Table(threading.local):
    """An 8-byte cell for each word of the parameters. Each host thread gets its own."""

    def __init__(self, sorts: list[int]) -> None:
        words = [sort for sort in sorts for _ in range(WORDS if sort == _MAP else 1)]
        buffer = ctypes.create_string_buffer(8 * len(words) + 64)
        padding = -ctypes.addressof(buffer) % 64  # for the tensor maps
        start = ctypes.addressof(buffer) + padding
        self._entries = (ctypes.c_void_p * len(words))()
        for cell, word in enumerate(sorted(range(len(words)), key=words.__getitem__)):
            self._entries[word] = start + 8 * cell
        cells = (ctypes.c_uint64 * len(words)).from_buffer(buffer, padding)
        self.storage = cells, ctypes.addressof(self._entries)
