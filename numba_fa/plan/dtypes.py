"""Checks that a call's dtypes suit one another, and finds the `Elements` that they make."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..spec.element import FLOAT8, Element, Elements
from ..spec.layout import dtype_name
from ..spec.tensors import FLOATS, tensor_argument
from .checks import each

_OUT_DTYPES = "float16", "bfloat16", "float32"


def check_dtypes(dtypes: Mapping[str, str], out_dtype: Any, precision: str | None) -> Elements:
    """Return the elements of a call whose first array is Q, or a part of a merge."""
    rows = {name: x for name, x in dtypes.items() if tensor_argument(name).has_head_dim}
    is_backward, dtype = "dout" in rows, next(iter(rows.values()))
    given_out = None if is_backward else rows.pop("out", None)
    _check_rows(rows, dtype)
    for name, x in dtypes.items():
        if x not in (allowed := tensor_argument(name).dtypes):
            advice = "; for values that are added to the scores, use bias" * (name == "mask")
            raise TypeError(f"{name} is {x}; use {' or '.join(allowed)}{advice}")
    if "rotary_cos" in dtypes and FLOAT8 in (dtype, rows.get("k")):
        raise TypeError(
            f"{each(rows)}, but rotary embedding would round fp8 values a second time; pass q and "
            "the new k in 16 bits, or rotate them before they are quantised"
        )
    if precision and dtype != "float32":
        raise ValueError(f"precision is {precision!r}, but q is {dtype}; it is for float32 alone")
    if is_backward and out_dtype is not None:
        raise ValueError(
            "out_dtype was given, but gradients have their arrays' dtype; leave it out"
        )

    usual = "bfloat16" if dtype == FLOAT8 else dtype
    out = usual if out_dtype is None else _checked_out_dtype(out_dtype, usual)
    if given_out not in (None, out):
        raise TypeError(f"out is {given_out}, and the result is {out}; give them one dtype")
    kv = rows.get("k_cache", rows.get("k", dtype))
    kv_dtype, out_dtype = (None if x == dtype else x for x in (kv, out))
    return Elements(dtype, kv_dtype=kv_dtype, out_dtype=out_dtype, precision=precision)


def _check_rows(rows: Mapping[str, str], dtype: str) -> None:
    """All have Q's dtype, except that both K and V may be fp8 under a Q of 16 bits."""
    others = {name for name, x in rows.items() if x != dtype}
    caches, new = {"k_cache", "v_cache"} & rows.keys(), {"k", "v"} & rows.keys()
    is_quantised = all(rows[name] == FLOAT8 for name in others) and Element(dtype).is_operand
    may_differ = (caches, caches | new) if caches else (new,)
    if dtype not in (*FLOATS, FLOAT8) or (others and not (is_quantised and others in may_differ)):
        raise TypeError(
            f"{each(rows)}; give them all one dtype of {', '.join(FLOATS)} or {FLOAT8}, or use "
            f"{FLOAT8} for K and V under a q of 16 bits"
        )


def _checked_out_dtype(given: Any, usual: str) -> str:
    name = np.dtype(given).name if isinstance(given, type) else dtype_name(given)
    if name not in (allowed := dict.fromkeys((*_OUT_DTYPES, usual))):
        raise ValueError(f"out_dtype is {given!r}; use {', '.join(allowed)} or None")
    return name
