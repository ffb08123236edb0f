"""FlashAttention in Python, with Numba CUDA.

The names in `__all__` are the public interface. Every other module is private, and may change.
"""

from . import learn, reference
from .api._attention import attention, attention_varlen, attention_with_kvcache
from .api._autotune import autotune
from .api._backward import attention_backward
from .api._block_summary import BlockSummary, block_summary
from .api._merge import merge_attention
from .api._numba_kernel import NumbaKernel, numba_kernel
from .config import LADDER, KernelConfig

__version__ = "0.1.0"

__all__ = [
    "LADDER",
    "BlockSummary",
    "KernelConfig",
    "NumbaKernel",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_with_kvcache",
    "autotune",
    "block_summary",
    "learn",
    "merge_attention",
    "numba_kernel",
    "reference",
]
