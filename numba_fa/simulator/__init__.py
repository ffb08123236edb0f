"""The CPU back end: runs a kernel's own source, one greenlet per CUDA thread. Private to numba_fa.

It imports no NVIDIA package.
"""
