"""The measurements behind `numba-fa ladder`."""
