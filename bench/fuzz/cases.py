"""Turns a seed into the arguments of a call."""

from dataclasses import replace

import numpy as np

from numba_fa.reference.inputs import Array

from . import data
from .caches import draw_cache
from .case import Case
from .features import draw_features
from .inputs import (
    draw_inputs,
    draw_lengths,
    in_range,
    packed,
    poison_idle_queries,
    visible,
    with_nan,
)
from .quantising import stored
from .sizes import SIZED_BY_LONGEST, draw_sizes
from .variants import Random, draw_variant, variant_number

_HAVE_LAYOUT = "q", "k", "v", "dout", "out", "k_cache", "v_cache"


def draw_case(seed: int, small: bool = False) -> Case:
    rng = Random(1, seed)
    variant = draw_variant(variant_number(seed, small), small)
    case = Case(variant, draw_sizes(rng, variant, small))
    if variant.form == "merge":
        _draw_merge(rng, case)
        return case

    case.arguments = draw_features(rng, variant, case.sizes)
    {"dense": _draw_dense, "packed": _draw_packed}.get(variant.form, draw_cache)(rng, case)
    if variant.backward:
        dout = case.backward["dout"]
        if rng.chance(0.3):
            lse_shape = dout.swapaxes(-2, -3).shape[:-1]
            case.backward["dlse"] = rng.standard_normal(lse_shape, np.float32)
        case.backward |= {f"return_d{x}": True for x in ("bias", "sinks") if x in case.arguments}
    if rng.chance(0.25):
        shape = *case.arguments["q"].shape[:-1], variant.head_dim_v
        case.actual["out"] = np.full(shape, np.nan, variant.out_dtype or variant.dtype)
    if variant.form != "packed" and rng.chance(0.3):
        case.arguments["layout"] = "bhsd"
        for arrays in case.arguments, case.backward, case.actual, case.caches, case.slack:
            names = [x for x in _HAVE_LAYOUT if x in arrays and arrays[x].ndim == 4]
            arrays.update({x: arrays[x].swapaxes(1, 2) for x in names})
    _draw_strides(rng, case)
    if variant.is_latent:
        case.actual["v_cache"] = case.actual["k_cache"][..., : variant.head_dim_v]
    return case


def _draw_strides(rng: Random, case: Case) -> None:
    may_reverse = case.variant.config.kernel is not None  # or another kernel would be compiled
    for name, x in (case.arguments | case.backward | case.actual).items():
        if isinstance(x, np.ndarray) and x.ndim:
            x = x.astype(rng.pick("int32", "int64")) if x.dtype.kind == "i" else x
            case.actual[name] = data.strided(rng, x, may_reverse)
    if case.variant.backward and rng.chance(0.1):  # a broadcast dout, like the gradient of a sum
        dout = case.backward["dout"]
        case.backward["dout"] = case.actual["dout"] = np.broadcast_to(dout[:1].copy(), dout.shape)


def _stored_inputs(rng: Random, case: Case) -> list[Array]:
    *qkv, dout = draw_inputs(rng, case)
    return [*(stored(rng, case, name, x) for name, x in zip("qkv", qkv, strict=True)), dout]


def _draw_dense(rng: Random, case: Case) -> None:
    batch, _, _, queries, keys = case.sizes
    q, k, v, case.backward["dout"] = _stored_inputs(rng, case)
    case.arguments |= {"q": q, "k": k, "v": v}
    padding, idle = np.zeros((batch, keys), bool), np.zeros((batch, queries), bool)
    for b in range(batch):
        padding[b] = ~in_range(case, b, keys)
        idle[b] = ~visible(case, b, queries, keys).any(axis=1)
    case.actual |= {"k": with_nan(k, padding), "v": with_nan(v, padding)}
    poison_idle_queries(rng, case, idle)


def _draw_packed(rng: Random, case: Case) -> None:
    batch, _, _, queries, keys = case.sizes
    q_lengths = draw_lengths(rng, batch, 0, queries)
    k_lengths = q_lengths if queries == keys else draw_lengths(rng, batch, 0, keys)
    q_spare, k_spare = (rng.pick(0, 0, rng.between(1, 20)) for _ in "qk")
    sides = {"q": (q_lengths, q_spare), "k": (k_lengths, k_spare)}
    for name, side, x in zip(
        ("q", "k", "v", "dout"), "qkkq", _stored_inputs(rng, case), strict=True
    ):
        arguments = case.backward if name == "dout" else case.arguments
        arguments[name], case.actual[name] = packed(x, *sides[side])
    for side, (lengths, _) in sides.items():
        case.arguments[f"cu_seqlens_{side}"] = np.cumsum([0, *lengths])
    if SIZED_BY_LONGEST & case.arguments.keys():
        case.arguments |= {"max_seqlen_q": queries, "max_seqlen_k": keys}
    elif rng.chance(0.5):  # the maximum lengths are only hints here, and may be wrong
        for side, longest in ("q", queries), ("k", keys):
            case.actual[f"max_seqlen_{side}"] = rng.between(0, 2 * longest)
    idle = [~visible(case, b, q_lengths[b], k_lengths[b]).any(axis=1) for b in range(batch)]
    poison_idle_queries(rng, case, np.concatenate([*idle, np.zeros(q_spare, bool)]))


def _draw_merge(rng: Random, case: Case) -> None:
    """Draw partial results to merge. A part that saw no key has an output of NaN."""
    dtype = rng.pick("float16", "bfloat16", "float32", "float64")  # these kernels compile quickly
    case.variant = variant = replace(case.variant, dtype=dtype)
    batch, _, _, queries, _ = case.sizes
    parts, layout = rng.pick(1, 2, 7), rng.pick("bshd", "bhsd")
    rows = parts, batch, case.sizes.heads, queries
    lses = rng.normal(rng.pick(0, 0, 1e4, -1e9), rng.pick(1, 30), rows).astype(np.float32)
    outs = rng.standard_normal((*rows, variant.head_dim_v))
    case.notes["values"] = rng.pick(*data.VALUES)
    data.shape_values(rng, case.notes["values"], outs, np.zeros(1), variant.dtype)
    is_empty = rng.random(rows) < rng.pick(0, 0.3)
    lses[is_empty], outs[is_empty] = -np.inf, np.nan
    outs = data.rounded(outs.swapaxes(2, 3) if layout == "bshd" else outs, variant.dtype)
    case.arguments |= {"layout": layout, "out_dtype": rng.pick(None, None, "bfloat16", "float32")}
    for name, stacked in ("outs", outs), ("lses", lses):
        case.arguments[name] = [data.strided(rng, x, may_reverse=True) for x in stacked]
