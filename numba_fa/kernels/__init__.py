"""The attention kernels: source to read and step through. Its names are private to numba_fa.

Start with `forward_simple`, then `softmax`, then `forward_mma`.
"""
