"""The types of the values in a kernel's arrays, and all that follows from each type."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from ..language import arithmetic, float8
from ..language.tensor_maps import BOX_ROW_BYTES
from ..ptx import ampere, hopper
from ..ptx.chunks import CHUNK_BYTES

FLOAT8 = "float8_e4m3fn"
ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, FLOAT8: 1}

# Numba cannot compute with these types, so kernels store their bits and convert them.
_WIDEN_AND_NARROW = {
    "float16": (arithmetic.from_float16, arithmetic.to_float16),
    "bfloat16": (arithmetic.from_bfloat16, arithmetic.to_bfloat16),
    FLOAT8: (float8.from_float8, float8.to_float8),
}
_INSTRUCTIONS = {
    "float16": (ampere.mma_float16, ampere.pack_float16, ampere.fma_float16),
    "bfloat16": (ampere.mma_bfloat16, ampere.pack_bfloat16, ampere.fma_bfloat16),
}
_finfo: Any = ml_dtypes.finfo


@dataclass(frozen=True)
class Element:
    """The type of an array's values. In a kernel, each attribute is a compile-time constant."""

    dtype: str

    # ---- Sizes ----

    @cached_property
    def bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @cached_property
    def chunk_values(self) -> int:
        """The number of values in a chunk of 16 bytes."""
        return CHUNK_BYTES // self.bytes

    @cached_property
    def log2_chunk_values(self) -> int:
        return self.chunk_values.bit_length() - 1

    @cached_property
    def panel_values(self) -> int:
        """The number of values in 128 bytes, which is a row of a TMA box or a swizzled panel."""
        return BOX_ROW_BYTES // self.bytes

    # ---- Types and conversions ----

    @cached_property
    def is_float8(self) -> bool:
        return self.dtype == FLOAT8

    @cached_property
    def storage(self) -> Any:
        """The NumPy type that kernels load and store: the dtype, or an integer for its bits."""
        is_bits = self.dtype in _WIDEN_AND_NARROW
        return np.dtype(f"u{self.bytes}" if is_bits else self.dtype).type

    @cached_property
    def tensor_map_type(self) -> str:
        """The name of the driver's `CUtensorMapDataType` for `storage`, such as "UINT16"."""
        return np.dtype(self.storage).name.upper()

    @cached_property
    def real(self) -> Any:
        """The type to compute in, which is at least float32."""
        return np.float64 if self.bytes > np.float32().itemsize else np.float32

    @cached_property
    def total(self) -> Any:
        """The type of long sums. It is wider than the values, or a sum would lose bits."""
        return np.float32 if self.bytes < np.float32().itemsize else np.float64

    @cached_property
    def max_exponent(self) -> int:
        """Every finite value is less than 2 to this power."""
        return int(_finfo(self.dtype).maxexp)

    @cached_property
    def mantissa_bits(self) -> int:
        return int(_finfo(self.dtype).nmant)

    @cached_property
    def widen(self) -> Any:
        """The function that converts a `storage` value to `real`."""
        return _WIDEN_AND_NARROW.get(self.dtype, (self.real, self.real))[0]

    @cached_property
    def narrow(self) -> Any:
        """The function that rounds a number to a `storage` value."""
        return _WIDEN_AND_NARROW.get(self.dtype, (self.real, self.real))[1]

    # ---- Tensor cores ----

    @cached_property
    def is_operand(self) -> bool:
        """Whether the tensor cores take this type as it is. The rest is only for such a type."""
        return self.dtype in _INSTRUCTIONS

    @cached_property
    def mma_k(self) -> int:
        """The k of `mma` and `wgmma`. One instruction sums over two chunks of each row."""
        return 2 * self.chunk_values

    @cached_property
    def mma(self) -> Callable[..., None]:
        return _INSTRUCTIONS[self.dtype][0]

    @cached_property
    def pack(self) -> Callable[..., int]:
        """The instruction that rounds two float32 numbers into one register."""
        return _INSTRUCTIONS[self.dtype][1]

    @cached_property
    def fma_pairs(self) -> Callable[..., int]:
        return _INSTRUCTIONS[self.dtype][2]


@dataclass(frozen=True)
class Float8Operand(Element):
    """fp8 in a kernel whose tensor cores take it as it is. All other kernels widen it."""

    dtype: str = FLOAT8

    @cached_property
    def is_operand(self) -> bool:
        return True

    @cached_property
    def pack(self) -> Callable[..., int]:
        """A register takes four numbers of this type."""
        return hopper.pack_float8


@dataclass(frozen=True)
class Elements:
    """The part of a config that gives each array's `Element`, and how they are multiplied."""

    dtype: str  # this is Q's, and the others' too where theirs is None
    _: KW_ONLY
    kv_dtype: str | None = None
    out_dtype: str | None = None
    precision: str | None = None

    def elements(self) -> dict[str, Any]:
        """Return the keyword-only fields."""
        return {x.name: getattr(self, x.name) for x in fields(Elements) if x.kw_only}

    @cached_property
    def q_element(self) -> Element:
        return Element(self.dtype)

    @cached_property
    def kv_element(self) -> Element:
        return Element(self.kv_dtype or self.dtype)

    @cached_property
    def out_element(self) -> Element:
        return Element(self.out_dtype or self.dtype)

    @cached_property
    def real(self) -> Any:
        """The type of scores and weights."""
        return self.q_element.real

    @cached_property
    def is_float64(self) -> bool:
        return self.real is np.float64

    @cached_property
    def total(self) -> Any:
        """The type of sums over all keys."""
        return self.q_element.total

    # ---- Tensor cores. `kernels.common.conversion` brings other types into the operands'. ----

    @cached_property
    def operand(self) -> Element:
        """The type that the tensor cores multiply. Weights are rounded to it."""
        return self.q_element if self.q_element.is_operand else Element("bfloat16")

    @cached_property
    def converts(self) -> bool:
        """Whether K and V are not of the operands' type. If Q is not, then nor are they."""
        return not self.kv_element.is_operand

    @cached_property
    def splits_operands(self) -> bool:
        """Whether each value is multiplied as a sum of several `terms`."""
        return self.dtype == "float32"

    @cached_property
    def terms(self) -> int:
        """Three bfloat16s hold all of a float32. Two hold 16 bits, where TF32 has 11."""
        return (2 if self.precision == "tf32" else 3) if self.splits_operands else 1

    @cached_property
    def term_products(self) -> int:
        """The number of products of two terms that are large enough to count."""
        return self.terms * (self.terms + 1) // 2
