"""Checks the arguments of a call. What passes is a `Request`, which can be carried out."""

import math
import numbers
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..arrays._layout import HOST, Description, Layout, dtype_name, overlap
from ..arrays._operands import NAMES
from ..config import KernelConfig
from ..config._specialisation import ITEM_BYTES

MAX_HEAD_DIM = 256
MAX_TOKENS = 2**30  # positions, and differences between them, must fit in 32 bits
MAX_SOFTCAP = 1e9  # far beyond any score, and scale / softcap must not underflow

Window = tuple[int | None, int | None]


class Options(NamedTuple):
    """The keywords that shape the work, as the caller gave them."""

    scale: Any
    causal: Any
    layout: Any
    return_lse: Any
    config: Any
    window: Any = None
    softcap: Any = None


class Request(NamedTuple):
    """The layouts keep the caller's order of axes."""

    q: Layout
    k: Layout
    v: Layout
    out: Layout
    lse: Layout | None
    heads_first: bool
    scale: float
    softcap: float | None
    top_left: bool  # whether the diagonal starts in that corner, or ends in the opposite one
    window: Window  # causality is a right side of 0
    config: KernelConfig

    @property
    def layouts(self) -> tuple[Layout, ...]:
        """Of the inputs and the results, in the order of their buffers."""
        return (self.q, self.k, self.v, self.out, *([self.lse] if self.lse else []))

    def in_bshd_order(self, layout: Layout) -> Layout:
        def reorder(values: tuple[int, ...], missing: int) -> tuple[int, ...]:
            if len(values) == 2:
                return missing, values[0], missing, values[1]
            return (values[0], values[2], values[1], values[3]) if self.heads_first else values

        return layout._replace(shape=reorder(layout.shape, 1), strides=reorder(layout.strides, 0))

    def contiguous_on(self, device: int) -> "Request":
        moved = [Layout.contiguous(old.shape, old.dtype, device) for old in self.layouts]
        return self._replace(**dict(zip((*NAMES, "lse"), moved, strict=False)))  # type: ignore[arg-type]


def check_request(descriptions: Sequence[Description], options: Options) -> Request:
    scale, causal, softcap = check_options(options)
    _check_dtypes([dtype_name(description) for description in descriptions])
    layouts = [Layout.described_by(description) for description in descriptions]
    _check_devices(layouts)
    _check_ranks(layouts, options.layout)

    q, k, v = layouts[:3]
    out = Layout.contiguous((*q.shape[:-1], v.shape[-1]), q.dtype, q.device)
    config = options.config or KernelConfig()
    left, right = (None, None) if options.window is None else check_window(options.window)
    window = left, 0 if causal else right
    heads_first, top_left = options.layout == "bhsd", causal == "top_left"
    request = Request(q, k, v, out, None, heads_first, 1.0, softcap, top_left, window, config)
    _check_shapes(request, options.layout)
    if len(layouts) > 3:
        _check_out(layouts[3], out.shape)
        request = request._replace(out=layouts[3])
    if options.return_lse:
        batch, queries, heads, _ = request.in_bshd_order(q).shape
        shape = (queries,) if len(q.shape) == 2 else (batch, heads, queries)
        request = request._replace(lse=Layout.contiguous(shape, "float32", q.device))
    return request._replace(scale=1 / math.sqrt(q.shape[-1]) if scale is None else scale)


def check_options(options: Options) -> tuple[float | None, str | None, float | None]:
    """The scale, the causal alignment and the soft cap."""
    scale, causal, layout, return_lse, config, _, softcap = options
    softcap = _check_softcap(softcap)
    if not isinstance(layout, str) or layout not in ("bshd", "bhsd"):
        raise ValueError(f'layout is {layout!r}; use "bshd" or "bhsd"')
    if not isinstance(return_lse, bool | np.bool_):
        raise TypeError(f"return_lse is {return_lse!r}; use True or False")
    if not isinstance(config, KernelConfig | None):
        raise TypeError(f"config is {config!r}; use a numba_fa.KernelConfig, or None")

    if isinstance(causal, bool | np.bool_):
        causal = "bottom_right" if causal else None
    elif not isinstance(causal, str) or causal not in ("bottom_right", "top_left"):
        raise ValueError(f'causal is {causal!r}; use False, True, "bottom_right" or "top_left"')

    if scale is None:
        return None, causal, softcap
    if isinstance(scale, bool) or not isinstance(scale, numbers.Real):
        raise TypeError(f"scale is {scale!r}; use a Python or NumPy number, or None")
    with suppress(OverflowError):  # from an integer too large for a float
        if math.isfinite(scale):
            return float(scale), causal, softcap
    raise ValueError(f"scale is {scale}; use a finite number")


def check_window(window: Any) -> Window:
    advice = "use (left, right), each a number of keys, or None for no limit on that side"
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window is {window!r}; {advice}")
    for side in window:
        if isinstance(side, bool) or not isinstance(side, numbers.Integral | None):
            raise TypeError(f"window is {window!r}; {advice}")
        if side is not None and int(side) < 0:
            raise ValueError(f"window is {window!r}, and a side cannot be negative; {advice}")
    left, right = (None if side is None else int(side) for side in window)
    return left, right


def _check_softcap(softcap: Any) -> float | None:
    if softcap is None:
        return None
    if isinstance(softcap, bool) or not isinstance(softcap, numbers.Real):
        raise TypeError(f"softcap is {softcap!r}; use a Python or NumPy number, or None")
    with suppress(OverflowError):
        if 0 < float(softcap) <= MAX_SOFTCAP:
            return float(softcap)
    raise ValueError(
        f"softcap is {softcap}; use a number above 0 and up to {MAX_SOFTCAP:g}, or None"
    )


def check_no_overlap(request: Request, spans: Sequence[range], addresses: Sequence[int]) -> None:
    """Blocks would read what other blocks have already overwritten.

    `spans` are those of the request's layouts. They settle nearly every call, and quickly.
    """
    out_low, out_high = addresses[3] + spans[3].start, addresses[3] + spans[3].stop
    for i in range(3):
        near = addresses[i] + spans[i].start < out_high and out_low < addresses[i] + spans[i].stop
        if near and overlap(request.layouts[i], addresses[i], request.out, addresses[3]):
            raise ValueError(f"out overlaps {NAMES[i]} in memory; pass a separate array, or None")


def _each(values: Sequence[Any]) -> str:
    """Such as "q is 1, k is 2 and v is 3"."""
    *others, last = (f"{name} is {value}" for name, value in zip(NAMES, values, strict=False))
    return f"{', '.join(others)} and {last}"


def _check_dtypes(dtypes: Sequence[str]) -> None:
    if len(set(dtypes)) > 1 or dtypes[0] not in ITEM_BYTES:
        raise TypeError(f"{_each(dtypes)}; give them all one dtype of {', '.join(ITEM_BYTES)}")


def _check_devices(layouts: Sequence[Layout]) -> None:
    places = ["on the host" if x.device == HOST else f"on GPU {x.device}" for x in layouts]
    # An empty array may have no address by which to tell its GPU.
    if (
        len({x.device for x in layouts if x.size}) > 1
        or len({x.device == HOST for x in layouts}) > 1
    ):
        raise ValueError(f"{_each(places)}; move them all to one device")


def _axes(layout: str) -> str:
    return "(batch, seq, heads, head_dim)" if layout == "bshd" else "(batch, heads, seq, head_dim)"


def _check_ranks(layouts: Sequence[Layout], layout: str) -> None:
    if {len(x.shape) for x in layouts[:3]} not in ({2}, {4}):
        raise ValueError(
            f"{_each([x.shape for x in layouts[:3]])}; pass all as {_axes(layout)}, "
            "or all as (seq, head_dim) for one head"
        )


def _check_shapes(request: Request, layout: str) -> None:
    inputs = request.q, request.k, request.v
    q, k, v = (request.in_bshd_order(x).shape for x in inputs)
    rules = (
        (q[0] == k[0] == v[0], "all need the same batch size"),
        (k[1] == v[1], "k and v need the same number of tokens"),
        (k[2] == v[2], "k and v need the same number of heads"),
        (q[2] % k[2] == 0 if k[2] else q[2] == 0, "q's heads must be a multiple of k's"),
        (q[3] == k[3], "q and k need the same head_dim"),
        (min(q[3], v[3]) >= 1, "head_dim must be at least 1"),
        (max(q[3], v[3]) <= MAX_HEAD_DIM, f"head_dim can be at most {MAX_HEAD_DIM}"),
        (max(q[1], k[1]) <= MAX_TOKENS, f"a sequence can have at most {MAX_TOKENS:,} tokens"),
    )
    for holds, rule in rules:
        if not holds:
            axes = "(seq, head_dim)" if len(request.q.shape) == 2 else _axes(layout)
            raise ValueError(f"{_each([x.shape for x in inputs])}, read as {axes}; {rule}")


def _check_out(out: Layout, shape: tuple[int, ...]) -> None:
    if out.shape != shape:
        raise ValueError(f"out is {out.shape}; the result is {shape}")
    if not out.has_distinct_elements():
        raise ValueError(
            f"out has strides of {out.strides} bytes, so its elements may share memory; "
            "pass an array that is not broadcast or overlapping"
        )
