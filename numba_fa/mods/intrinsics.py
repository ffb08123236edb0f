"""The functions that only code made from a trace calls. The compiler has a rule for each."""

from typing import Any


def select(condition: Any, a: Any, b: Any) -> Any:
    """Choose with no branch. Numba takes minutes over a function with many conditionals."""
    return a if condition else b


def detached(value: Any) -> Any:
    """Return the value, with no derivative."""
    return value


def with_slope(value: Any, x: Any, slope: Any) -> Any:
    """Return the value, and add `slope` to its derivative by `x`. None says that there is none."""
    return value


def add_at(sums: Any, index: tuple[int, ...], value: Any) -> None:
    """Add to an element of an array, atomically."""
    sums.add_at(index, value)
