"""The numbers that a call takes, and their checks. A new value of one never compiles a kernel."""

import math
import numbers
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, NamedTuple, get_type_hints

import numpy as np
from ml_dtypes import bfloat16

MAX_TOKENS = 2**30  # positions, and differences between them, must fit in 32 bits
MAX_SOFTCAP = 1e9  # far beyond any score, and scale / softcap must not underflow
MAX_SPLITS = 1024
_FLOAT32 = np.finfo(np.float32)

Window = tuple[int | None, int | None]


def _check_kind(name: str, value: Any, kind: Any, advice: str) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} is {value!r}; use {advice}")


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}; use True or False")
    return bool(value)


def _check_scale(name: str, scale: Any) -> float:
    _check_kind(name, scale, numbers.Real, "a Python or NumPy number, or None")
    with suppress(OverflowError):  # from an integer too large for a float
        if math.isfinite(scale):
            return float(scale)
    raise ValueError(f"{name} is {scale}; use a finite number")


def _check_softcap(name: str, cap: Any) -> float:
    _check_kind(name, cap, numbers.Real, "a Python or NumPy number, or None")
    with suppress(OverflowError):
        if 0 < float(cap) <= MAX_SOFTCAP:
            return float(cap)
    raise ValueError(f"{name} is {cap}; use a number above 0 and up to {MAX_SOFTCAP:g}, or None")


def _check_factor(name: str, factor: Any) -> float:
    _check_kind(name, factor, numbers.Real | bfloat16, "a number, an array or None")
    with suppress(OverflowError):
        if float(_FLOAT32.tiny) <= float(factor) <= float(_FLOAT32.max):
            return float(factor)
    raise ValueError(f"{name} is {factor}; use a number above 0 that float32 can hold")


def check_probability(name: str, rate: Any) -> float:
    _check_kind(name, rate, numbers.Real, "a Python or NumPy number")
    if not 0 <= rate <= 1:
        raise ValueError(f"{name} is {rate}; use a probability from 0 to 1")
    return float(rate)


def _check_count(least: int, most: int, name: str, value: Any) -> int:
    _check_kind(name, value, numbers.Integral, "a Python or NumPy integer, or None")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} is {value}; use {least} to {most:,}, or None")
    return int(value)


def check_window(name: str, window: Any) -> Window:
    if window is None:
        return None, None
    advice = "use (left, right), each a number of keys, or None for no limit on that side"
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"{name} is {window!r}; {advice}")
    for side in window:
        if isinstance(side, bool) or not (side is None or isinstance(side, numbers.Integral)):
            raise TypeError(f"{name} is {window!r}; {advice}")
        if side is not None and side < 0:
            raise ValueError(f"{name} is {window!r}, and a side cannot be negative; {advice}")
    left, right = window
    return None if left is None else int(left), None if right is None else int(right)


class Scalars(NamedTuple):
    """A field that is annotated with a check is set by the public keyword of the same name."""

    scale: Annotated[float | None, _check_scale] = None
    softcap: Annotated[float | None, _check_softcap] = None
    dropout: Annotated[float, check_probability] = 0.0
    window: Annotated[Window, check_window] = (None, None)  # causality is a right side of 0
    max_seqlen_q: Annotated[int | None, partial(_check_count, 0, MAX_TOKENS)] = None
    max_seqlen_k: Annotated[int | None, partial(_check_count, 0, MAX_TOKENS)] = None
    num_splits: Annotated[int | None, partial(_check_count, 1, MAX_SPLITS)] = None
    rotary_interleaved: Annotated[bool, check_flag] = False
    q_scale: Annotated[float | None, _check_factor] = None  # these three unless they are arrays
    k_scale: Annotated[float | None, _check_factor] = None
    v_scale: Annotated[float | None, _check_factor] = None
    captured_floats: tuple[tuple[str, tuple[str, ...]], ...] = ()  # in hex, for each function
    # A block summary was made for scores of this shape, and its copies stand for these arrays.
    summary_shape: tuple[int, ...] = ()
    summarised_shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> "Scalars":
        """Remove the scalars from a call's options, and return them as Python's own types."""
        values = []
        for name, default, check in _FIELDS:
            value = options.pop(name, default)
            values.append(check(name, value) if check and value is not default else value)
        return cls._make(values)

    def feature_flags(self) -> dict[str, bool]:
        """Return the fields of `Features` that say which of these a kernel needs."""
        return {
            "windowed": self.window[0] is not None,
            "causal": self.window[1] is not None,
            "softcapped": self.softcap is not None,
            "dropout": self.dropout > 0,
            "scaled": any((self.q_scale, self.k_scale, self.v_scale)),
        }

    def softmax_scale(self, head_dim: int) -> float:
        scale = 1 / math.sqrt(head_dim) if self.scale is None else self.scale
        return scale * (self.q_scale or 1) * (self.k_scale or 1)


_FIELDS = [
    (name, Scalars._field_defaults[name], getattr(hint, "__metadata__", [None])[0])
    for name, hint in get_type_hints(Scalars, include_extras=True).items()
]
