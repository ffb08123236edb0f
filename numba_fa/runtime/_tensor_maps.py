"""Tensor maps in the driver's encoding."""

import ctypes
from collections.abc import Callable

from cuda.bindings import driver

from ..language.tensor_maps import WORDS, TensorMap
from ._driver import checked


def encode(tensor: TensorMap, address: int) -> bytes:
    batch, tokens, heads, columns = tensor.shape
    batch_stride, token_stride, head_stride = tensor.strides
    encoded = checked(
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
    return ctypes.string_at(encoded.getPtr(), 8 * WORDS)


def mover(place: int) -> Callable[[int], None]:
    """A function that points the map at `place` to another array: far quicker than encoding."""
    stored = driver.CUtensorMap(place)
    return lambda address: checked(driver.cuTensorMapReplaceAddress(stored, address))
