"""Benchmarks of numba_fa beside its peers. Run `python -m bench --help`."""
