"""FlashAttention in Python, with Numba CUDA.

The names in `__all__` are the public interface. Every other module is private, and may change.
"""

from . import learn, reference
from .api._attention import attention
from .api._autotune import autotune
from .api._numba_kernel import NumbaKernel, numba_kernel
from .config import LADDER, KernelConfig

__version__ = "0.1.0"

__all__ = [
    "LADDER",
    "KernelConfig",
    "NumbaKernel",
    "attention",
    "autotune",
    "learn",
    "numba_kernel",
    "reference",
]
