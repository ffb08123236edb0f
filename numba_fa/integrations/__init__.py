"""numba_fa behind other libraries' interfaces: `flash_attn`, `torch`, `transformers` and `jax`.

Each is a module of its own, which imports its library. Import the one that you need.
"""
