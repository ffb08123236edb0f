"""Checks the dtypes of a call's arrays once, and their devices and shapes for each new size."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from ..spec.call import Spec
from ..spec.layout import HOST, Layout
from ..spec.scalars import MAX_TOKENS, Scalars
from ..spec.tensors import TENSORS, tensor_argument
from .buffers import Buffers, SizedCall
from .results import result_type

MAX_HEAD_DIM, MAX_HEAD_DIM_V = 576, 512

_ATTENDED = "q", "k", "v", "k_cache", "v_cache"
_SIZES = "batch", "heads", "seq_q", "seq_k", "heads_kv"


def each(values: Mapping[str, Any]) -> str:
    """Return a list such as "q is 1, k is 2 and v is 3"."""
    *others, last = (f"{name} is {value}" for name, value in values.items())
    return f"{', '.join(others)} and {last}" if others else last


def check_devices(spec: Spec, layouts: Sequence[Layout]) -> None:
    devices = {x.device for x in layouts}
    # An empty array may have no address by which to tell its GPU.
    if len(devices) > 1 and (HOST in devices or len({x.device for x in layouts if x.size}) > 1):
        places = ["on the host" if x.device == HOST else f"on GPU {x.device}" for x in layouts]
        named = dict(zip(spec.inputs, places, strict=True))
        raise ValueError(f"{each(named)}; move them all to one device")


def check_alignment(name: str, x: Layout) -> None:
    if math.gcd(x.misalignment, *x.strides) % x.item_bytes and x.size:
        raise ValueError(f"{name} is not aligned to its {x.item_bytes}-byte values; pass a copy")


def check_attention(spec: Spec, scalars: Scalars, layouts: Sequence[Layout]) -> SizedCall:
    """Check the shapes of any call that takes q and k, and return it with its sizes."""
    attended, others = _input_numbers(spec)
    _check_ranks(spec, layouts, attended)
    if spec.queries == "packed":
        _check_packing(Buffers(spec, scalars, layouts))
    if spec.keys == "paged" and len(table := layouts[spec.numbers["block_table"]].shape) != 2:
        raise ValueError(f"block_table is {table}; use (batch, pages_per_sequence)")
    call = SizedCall(spec, scalars, layouts)
    if spec.keys == "paged":
        _check_paging(call)
    if rule := _broken_rule(call):
        axes = "(seq, head_dim)" if len(layouts[0].shape) == 2 else _axes(spec)
        raise ValueError(f"{_shapes(spec, layouts)}, read as {axes}; {rule}")
    if "out" in spec.inputs:
        out, wanted = call.layout("out").shape, result_type(spec, layouts, "out")[0]
        if out != wanted:
            raise ValueError(f"out is {out}; the result is {wanted}")
    for number in others:
        _check_other(call, spec.inputs[number], layouts[number])
    if spec.features.has_tree:
        _check_tree(call)
    if spec.features.rotary:
        _check_rotary(call)
    if spec.appends and (spec.features.rotary or spec.kv_dtype):  # these compute with the values
        for name in "k", "v", "k_cache", "v_cache":
            check_alignment(name, call.layout(name))
    if scalars.summary_shape not in ((), call.scores_shape):
        raise ValueError(
            f"block_summary was made for (batch, heads, seq_q, seq_k) = {scalars.summary_shape}, "
            f"and this call has {call.scores_shape}; make a new one"
        )
    return call


@lru_cache(maxsize=1024)
def _input_numbers(spec: Spec) -> tuple[list[int], list[int]]:
    """Return the numbers of the attended arrays, and of those that have no head_dim."""
    names = list(enumerate(spec.inputs))
    others = [i for i, name in names if not tensor_argument(name).has_head_dim]
    return [i for i, name in names if name in _ATTENDED], others


def _check_ranks(spec: Spec, layouts: Sequence[Layout], attended: list[int]) -> None:
    has_one_head = spec.queries == "dense" and not spec.features.cached
    rank = (
        3 if spec.queries == "packed" else 2 if has_one_head and len(layouts[0].shape) == 2 else 4
    )
    for i in attended:
        if len(layouts[i].shape) != (4 if spec.inputs[i].endswith("_cache") else rank):
            one_head = ", or all as (seq, head_dim) for one head" * has_one_head
            raise ValueError(f"{_shapes(spec, layouts)}; pass all as {_axes(spec)}{one_head}")


def _axes(spec: Spec) -> str:
    dense = "(batch, heads, seq, head_dim)" if spec.heads_first else "(batch, seq, heads, head_dim)"
    caches = f", but the caches as {dense}" * spec.features.cached
    return f"(total_tokens, heads, head_dim){caches}" if spec.queries == "packed" else dense


def _shapes(spec: Spec, layouts: Sequence[Layout]) -> str:
    return each({spec.inputs[i]: layouts[i].shape for i in _input_numbers(spec)[0]})


def _broken_rule(call: SizedCall) -> str | None:
    q, k, v = call.q.layout.shape, call.k.layout.shape, call.v.layout.shape
    _, k_name, v_name = call.spec.qkv
    if k[0] != v[0] or (call.batch != k[0] and call.spec.keys == "dense"):
        return "all need the same batch size"
    if k[1] != v[1] or k[2] != v[2]:
        return (
            f"{k_name} and {v_name} need the same number of {'tokens' * (k[1] != v[1]) or 'heads'}"
        )
    if q[2] % k[2] if k[2] else q[2]:
        return f"q's heads must be a multiple of {k_name}'s"
    if q[3] != k[3]:
        return f"q and {k_name} need the same head_dim"
    if not (q[3] and v[3]):
        return "head_dim must be at least 1"
    if q[3] > MAX_HEAD_DIM or v[3] > MAX_HEAD_DIM_V:
        return f"head_dim can be at most {MAX_HEAD_DIM}, and that of V {MAX_HEAD_DIM_V}"
    if max(q[1], k[1], call.keys, call.appended) > MAX_TOKENS:
        return f"a sequence can have at most {MAX_TOKENS:,} tokens"
    if call.spec.appends:
        new = call.rows("k").layout.shape, call.rows("v").layout.shape
        is_packed_as_q = call.spec.queries == "packed" and "cu_seqlens_k" not in call.spec.inputs
        if is_packed_as_q and call.appended != q[1]:
            return "with cu_seqlens_q, k and v need a token for each of q's, or cu_seqlens_k"
        if new != ((q[0], call.appended, *k[2:]), (q[0], call.appended, *v[2:])):
            return "k and v need q's batch, one length, and their cache's other sizes"
    return None


def _check_packing(call: Buffers) -> None:
    sides = "qk" if "cu_seqlens_k" in call.spec.inputs else "q"
    shapes = {f"cu_seqlens_{x}": call.layout(f"cu_seqlens_{x}").shape for x in sides}
    q = shapes["cu_seqlens_q"]
    if len(set(shapes.values())) > 1 or len(q) != 1 or not 1 <= q[0] <= MAX_TOKENS:
        raise ValueError(f"{each(shapes)}; {'use' if sides == 'q' else 'both need'} (batch + 1,)")
    sized, longest = call.spec.sized_by_max_seqlen, ["max_seqlen_q"]
    longest += ["max_seqlen_k"] * (call.spec.keys == "packed")
    if sized and any(getattr(call.scalars, name) is None for name in longest):
        raise ValueError(
            f"{sized} covers the longest sequence's scores; pass {' and '.join(longest)} with it"
        )


def _check_paging(call: SizedCall) -> None:
    if (table := call.layout("block_table").shape)[0] != call.batch:
        raise ValueError(
            f"block_table is {table}; use ({call.batch}, pages_per_sequence), as q's batch"
        )
    pages, page_size, _, _ = call.k.layout.shape
    if page_size == 0 or pages > MAX_TOKENS:
        raise ValueError(
            f"k_cache is {call.layout('k_cache').shape}: {pages} pages of {page_size} tokens; with "
            f"a block_table, use at most {MAX_TOKENS:,} pages of 1 token or more"
        )


def _check_tree(call: SizedCall) -> None:
    shape, is_packed = call.layout("tree_mask").shape, call.spec.queries == "packed"
    size = max(shape[-1], 1) if is_packed and shape else call.tokens
    if shape not in ((call.batch, size, size), (1, size, size)):
        drafts = "the most drafts of a sequence" if is_packed else f"seq_q, which is {size}"
        raise ValueError(
            f"tree_mask is {shape}; use ({call.batch} or 1, n, n), where n is {drafts}"
        )


def check_rotary_shapes(
    cos: tuple[int, ...], sin: tuple[int, ...], capacity: int, head_dim: int
) -> None:
    if cos != sin or len(cos) != 2 or cos[0] < max(capacity, 1) or cos[1] > head_dim // 2:
        raise ValueError(
            f"rotary_cos is {cos} and rotary_sin is {sin}; both need a row for each of the "
            f"cache's {capacity} positions, and at most head_dim / 2 = {head_dim // 2} columns"
        )


def _check_rotary(call: SizedCall) -> None:
    cos, sin = call.layout("rotary_cos"), call.layout("rotary_sin")
    if cos.dtype != sin.dtype:
        raise TypeError(f"rotary_cos is {cos.dtype} and rotary_sin is {sin.dtype}; use one dtype")
    check_rotary_shapes(cos.shape, sin.shape, call.keys, call.head_dim)


def _check_other(call: SizedCall, name: str, x: Layout) -> None:
    """Check an array without a head_dim against the axes that `TENSORS` gives it."""
    check_alignment(name, x)
    if name == "seed" and not (x.size * x.item_bytes == 8 and x.span == range(8)):
        raise ValueError(
            f"seed is {x.shape} of {x.dtype}; use one 64-bit integer, or two of 32 bits in a row"
        )
    if (axes := _axes_of_scores(name)) is None:
        return
    argument, scores = TENSORS[name], (*call.scores_shape, call.kv_heads)
    wanted = tuple([scores[_SIZES.index(axis)] if type(axis) is str else axis for axis in axes])
    if x.shape == wanted or (argument.batch_is_optional and x.shape == wanted[1:]):
        return
    pairs = zip(reversed(x.shape), reversed(wanted), strict=False)
    if argument.broadcasts and len(x.shape) <= len(axes) and all(a in (1, b) for a, b in pairs):
        return
    starts = (1, 0) if argument.batch_is_optional else (0,)
    choices = " or ".join(f"{axes[i:]} = {wanted[i:]}".replace("'", "") for i in starts)
    raise ValueError(
        f"{name} is {x.shape}; use {'a shape that broadcasts to ' * argument.broadcasts}{choices}"
    )


@lru_cache(maxsize=64)
def _axes_of_scores(name: str) -> tuple[Any, ...] | None:
    """Return an argument's axes, if the shape of the scores alone decides its own."""
    axes = tensor_argument(name).axes
    is_decided = axes and all(type(axis) is int or axis in _SIZES for axis in axes)
    return axes if is_decided and name not in ("lse", "dlse") else None
