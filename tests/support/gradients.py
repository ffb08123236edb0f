"""Holds gradients to the docs' bounds, and to the textbook formula's error."""

import numpy as np

from bench import bounds
from bench.running import on_host
from numba_fa import reference
from numba_fa.reference.backward import sum_to

from .accuracy import assert_within_bounds, last_place, swapped, without
from .inputs import random_floats
from .running import differentiate
from .textbook import options_of_sequence, textbook_backward

_PACKING = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
_BACKWARD_ONLY = "dlse", "return_dbias", "return_dsinks"


def rounded_forward(q, k, v, **options):
    """`out` and `lse` as a forward kernel would return them, at a small part of the cost."""
    forward = reference.attention_varlen if "cu_seqlens_q" in options else reference.attention
    out, lse = forward(q, k, v, return_lse=True, **without(on_host(options), *_BACKWARD_ONLY))
    return out.astype(q.dtype), lse.astype(np.float32)


def check_gradients(backend, q, k, v, *, dout=None, config=None, deterministic=False, **options):
    """Run `attention_backward`, hold it to the rule, and return the gradients."""
    out, lse = rounded_forward(q, k, v, **options)
    dout = random_floats(*out.shape, dtype=q.dtype, seed=7) if dout is None else dout
    how = {"config": config, "deterministic": deterministic}
    gradients = differentiate(backend, dout, q, k, v, out, lse, **how, **options)
    assert_accurate_gradients(gradients, dout, q, k, v, out, **options)
    return gradients


def assert_accurate_gradients(gradients, dout, q, k, v, out=None, **options):
    """Within the bounds, and at most three times the textbook's error plus a last place.

    The latter is only for ordinary inputs: offsets and huge scores take `assert_within_bounds`.
    """
    options = on_host(options)
    exact = reference.attention_backward(dout, q, k, v, **options)
    assert_within_bounds(gradients, exact, bounds.attention_backward(dout, q, k, v, out, **options))
    names = ["q", "k", "v", *(x for x in ("bias", "sinks") if options.get(f"return_d{x}"))]
    inputs = {"q": q, "k": k, "v": v} | options
    largest = max(np.abs(x).max(initial=1e-4) for x in exact)
    plain = {} if q.dtype == np.float64 else _plain(dout, q, k, v, **options)
    for name, gradient, expected in zip(names, gradients, exact, strict=True):
        assert (gradient.shape, gradient.dtype) == (inputs[name].shape, inputs[name].dtype), name
        if q.dtype == np.float64:  # the reference is no better, so the rule says nothing
            allowed = 1e-12 * largest + last_place(gradient.dtype, largest)
        else:
            rounded = plain[name].astype(gradient.dtype).astype(np.float64)
            allowed = 3 * np.abs(rounded - expected).max(initial=0) + last_place(q.dtype, largest)
        error = np.abs(gradient.astype(np.float64) - expected).max(initial=0)
        assert error <= allowed, f"d{name}"


def _plain(dout, q, k, v, layout="bshd", dlse=0.0, **options):
    formula = without(options, *_PACKING, *_BACKWARD_ONLY)
    if "cu_seqlens_q" in options:
        *gradients, dbias, dsinks = _plain_packed(dout, dlse, q, k, v, options, formula)
    elif q.size and k.size:
        dout, q, k, v = (swapped(x, layout) for x in (dout, q, k, v))
        *gradients, dbias, dsinks = textbook_backward(dout, dlse, q, k, v, **formula)
        gradients = [swapped(x, layout) for x in gradients]
    else:
        return dict(zip("qkv", map(np.zeros_like, (q, k, v)), strict=True))
    plain = dict(zip("qkv", gradients, strict=True)) | {"sinks": dsinks}
    return plain | ({"bias": sum_to(dbias, options["bias"].shape)} if "bias" in options else {})


def _plain_packed(dout, dlse, q, k, v, options, formula):
    starts = options["cu_seqlens_q"], options["cu_seqlens_k"]
    batch, heads = len(starts[0]) - 1, q.shape[1]
    dq, dk, dv = (np.zeros(x.shape) for x in (q, k, v))
    dbias = np.zeros((batch, heads, options.get("max_seqlen_q", 0), options.get("max_seqlen_k", 0)))
    dlse, dsinks = np.broadcast_to(dlse, (heads, len(q))), np.zeros(heads)
    sees_no_key = np.ones(len(q), bool)
    for b in range(batch):
        rows, keys = (slice(*x[b : b + 2]) for x in starts)
        if len(q[rows]) and len(k[keys]):
            arrays = dout[None, rows], dlse[:, rows], q[None, rows], k[None, keys], v[None, keys]
            own = options_of_sequence(b, q[rows], k[keys], formula)
            [dq[rows]], [dk[keys]], [dv[keys]], [ds], share = textbook_backward(*arrays, **own)
            if "bias" in options:
                dbias[b, :, : ds.shape[1], : ds.shape[2]] = ds
            dsinks += share
            sees_no_key[rows] = False
    return dq, dk, dv, dbias, dsinks + dlse[:, sees_no_key].sum(axis=1)
