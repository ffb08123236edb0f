"""The GPU back end: compile, cache, load and launch. Private to numba_fa."""
