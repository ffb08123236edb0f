"""Tensor maps in the driver's encoding."""

import ctypes
from collections.abc import Callable

from cuda.bindings import driver

from ..language.tensor_maps import WORDS, TensorMap
from ._driver import checked


def encode(tensor: TensorMap, address: int) -> bytes:
    batch, tokens, heads, columns = tensor.shape
    batch_stride, token_stride, head_stride = tensor.strides
    sizes, strides = [columns, tokens, heads, batch], [token_stride, head_stride, batch_stride]
    box = [64, tensor.box_tokens, 1, 1]
    if tensor.is_clipped:
        sizes = [columns, tensor.box_tokens, heads, batch, tokens + 1]
        strides, box = [*strides, token_stride], [*box, 1]
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(sizes),
            _origin(tensor, address),
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(stride) for stride in strides],
            [driver.cuuint32_t(size) for size in box],
            [driver.cuuint32_t(1)] * len(sizes),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # zeros
        )
    )
    return ctypes.string_at(encoded.getPtr(), 8 * WORDS)


def mover(place: int) -> Callable[[TensorMap, int], None]:
    """A function that points the map at `place` to another array: far quicker than encoding."""
    stored = driver.CUtensorMap(place)
    return lambda tensor, address: checked(
        driver.cuTensorMapReplaceAddress(stored, _origin(tensor, address))
    )


def _origin(tensor: TensorMap, address: int) -> int:
    """A clipped map starts a box before its array, where no kernel makes it read."""
    return address - tensor.box_tokens * tensor.strides[1] if tensor.is_clipped else address
