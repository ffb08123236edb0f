"""Tensor maps in the driver's encoding."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from cuda.bindings import driver

from ..language.tensor_maps import WORDS, TensorMap
from ._driver import checked

_REMEMBERED = 32  # an allocator hands out the same few addresses again and again


def encoder(tensors: Sequence[TensorMap]) -> Callable[..., bytes]:
    """A function from the addresses of their arrays to all their encodings."""
    encoded: list[Any] = []
    lock = threading.Lock()

    @lru_cache(_REMEMBERED)
    def encode_all(*addresses: int) -> bytes:
        with lock:
            if not encoded:
                encoded.extend(list(map(_encode, tensors, addresses)))
            for each, address in zip(encoded, addresses, strict=True):
                checked(driver.cuTensorMapReplaceAddress(each, address))  # quicker than encoding
            return b"".join([ctypes.string_at(each.getPtr(), 8 * WORDS) for each in encoded])

    return encode_all


def _encode(tensor: TensorMap, address: int) -> Any:
    batch, tokens, heads, columns = tensor.shape
    batch_stride, token_stride, head_stride = tensor.strides
    return checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4,
            address,
            [driver.cuuint64_t(size) for size in (columns, tokens, heads, batch)],
            [driver.cuuint64_t(stride) for stride in (token_stride, head_stride, batch_stride)],
            [driver.cuuint32_t(size) for size in (64, tensor.box_tokens, 1, 1)],
            [driver.cuuint32_t(1)] * 4,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # zeros
        )
    )
