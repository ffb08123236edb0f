"""Tensor maps in the driver's encoding.

The driver wants to write a map at a multiple of 64 bytes. cuda.bindings allocates them anywhere,
so the encoder is called through ctypes.
"""

import ctypes
import struct
import threading
from ctypes import c_int, c_void_p
from functools import lru_cache
from typing import Any

from cuda.bindings import driver

from ..language.tensor_maps import WORDS, TensorMap
from .driver import checked

_BYTES, _ALIGNMENT = 8 * WORDS, 64
_SINCE_VERSION = 12000

# ctypes passes bytes as a pointer, and they are much quicker to make than its own arrays.
_pack_sizes, _pack_strides, _pack_box = (struct.Struct(x).pack for x in ("4Q", "3Q", "4I"))
_STEPS_AND_MODES = (
    _pack_box(1, 1, 1, 1),
    int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
    int(driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
    int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
    int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),  # zeros
)


class _AlignedBuffer(threading.local):
    def __init__(self) -> None:
        memory = ctypes.create_string_buffer(_BYTES + _ALIGNMENT)
        padding = -ctypes.addressof(memory) % _ALIGNMENT
        self.map = (ctypes.c_char * _BYTES).from_buffer(memory, padding)


_buffer = _AlignedBuffer()


@lru_cache(maxsize=1024)  # a cache's maps stay the same as the queries' number changes
def encode_map(tensor: TensorMap, address: int) -> bytes:
    """Return the map of an array at `address`. The driver's axes start with the innermost."""
    _, (batch, tokens, heads, columns), (by_batch, by_token, by_head), *box_of = tensor
    sizes = _pack_sizes(columns, tokens, heads, batch)
    strides, (kind, box) = _pack_strides(by_token, by_head, by_batch), _type_and_box(*box_of)
    target, data = _buffer.map, c_void_p(address)
    if error := _encode_tiled()(target, kind, 4, data, sizes, strides, box, *_STEPS_AND_MODES):
        checked((driver.CUresult(error),))
    return target.raw


@lru_cache(maxsize=64)
def _type_and_box(box_tokens: int, data_type: str) -> tuple[int, bytes]:
    kind = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{data_type}")
    columns = TensorMap(None, (), (), box_tokens, data_type).box_columns
    return int(kind), _pack_box(columns, box_tokens, 1, 1)


@lru_cache(maxsize=1)
def _encode_tiled() -> Any:
    result = driver.cuGetProcAddress(b"cuTensorMapEncodeTiled", _SINCE_VERSION, 0)
    checked(result)
    # With no argument types, ctypes passes integers as C ints, and is twice as quick.
    return ctypes.PYFUNCTYPE(c_int)(int(result[1]))
