"""Attention by its definition, in float64 NumPy: what the kernels are held against.

Each function is its namesake in `numba_fa` for host arrays, with float64 results.
"""

from ._backward import attention_backward
from ._dense import attention
from ._kvcache import attention_with_kvcache
from ._merge import merge_attention
from ._varlen import attention_varlen

__all__ = [
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_with_kvcache",
    "merge_attention",
]
