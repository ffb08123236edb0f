"""`numba_fa.merge_attention`."""

from collections.abc import Sequence
from typing import Any

from .dispatch import Axes, Backend, dispatch

MAX_PARTS = 32  # they are all among one kernel's parameters


def merge_attention(
    outs: Sequence[Any],
    lses: Sequence[Any],
    *,
    layout: Axes = "bshd",
    out_dtype: Any = None,
    stream: Any = None,
    backend: Backend = "auto",
) -> tuple[Any, Any]:
    """The output and log-sum-exp of attention over all the keys, from those over parts of them.

    Args:
        outs: For each part, the output of the same queries, as any form of attention returns it.
        lses: Their log-sum-exps. Where one is infinite, that part adds nothing.
        out_dtype: float16, bfloat16 or float32. The default is the dtype of `outs`.
        layout, stream, backend: As for `attention`.
    """
    tensors = _named("outs", outs) | _named("lses", lses)
    if len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} parts and lses {len(lses)}; pass one lse for each")
    options = {"layout": layout, "out_dtype": out_dtype, "backend": backend}
    out, lse = dispatch("merge", tensors, options, stream)
    return out, lse


def _named(name: str, parts: Any) -> dict[str, Any]:
    if not (isinstance(parts, (list, tuple)) or len(getattr(parts, "shape", ())) > 0):
        raise TypeError(f"{name} is a {type(parts).__name__}; pass a list or tuple of arrays")
    if not 1 <= len(parts) <= MAX_PARTS:
        raise ValueError(
            f"{name} has {len(parts)} parts; pass 1 to {MAX_PARTS}. A result can be merged again."
        )
    return {f"{name}[{i}]": parts[i] for i in range(len(parts))}
