"""numba_fa behind other libraries' interfaces: `flash_attn`, `torch`, `flex` and others.

Each integration is a separate module that imports its library. Import the one that you need.
"""
