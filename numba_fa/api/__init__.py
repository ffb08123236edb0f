"""The public functions. Import them from `numba_fa`."""
