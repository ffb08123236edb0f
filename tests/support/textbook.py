"""The plain formula in the inputs' own dtype, whose error is the yardstick on ordinary inputs."""

from types import SimpleNamespace

import numpy as np

from numba_fa.reference.dropout import dropout_factors


def textbook(q, k, v, **options):
    """Each step is rounded to the inputs' dtype."""
    return _steps(q, k, v, **options).out.swapaxes(1, 2)


@np.errstate(all="ignore")
def textbook_backward(dout, dlse, q, k, v, score_mod_derivative=None, **options):
    """What autograd makes of `textbook`: dq, dk, dv, dbias at the scores' shape, and dsinks."""
    x, dtype = _steps(q, k, v, **options), q.dtype
    dout, keys = dout.astype(x.q.dtype).swapaxes(1, 2), k.shape[1]

    def rounded(x):
        return x.astype(dtype).astype(dout.dtype)

    dweights = np.zeros_like(x.weights)
    dweights[..., :keys] = rounded(rounded(dout @ x.v.swapaxes(2, 3)) * x.kept)
    delta = (x.weights * dweights).sum(-1) - np.asarray(dlse, dout.dtype)
    dscores, dsinks = np.split(rounded(x.weights * (dweights - delta[..., None])), [keys], axis=-1)
    if score_mod_derivative is not None:
        slopes = np.frompyfunc(score_mod_derivative, 5, 1)(x.biased, *x.indices).astype(dout.dtype)
        dscores = rounded(np.where(dscores == 0, 0, dscores * slopes))
    dbias = dscores
    if options.get("softcap"):
        dscores = rounded(dscores * (1 - x.tanh**2))
    dscores = rounded(dscores * x.scale)
    dk, dv = (
        rounded(rounded(each).reshape(len(q), k.shape[2], -1, *each.shape[2:]).sum(2))
        for each in (dscores.swapaxes(2, 3) @ x.q, x.dropped.swapaxes(2, 3) @ dout)
    )
    gradients = (each.swapaxes(1, 2) for each in (rounded(dscores @ x.k), dk, dv))
    return *gradients, dbias, dsinks.sum(axis=(0, 2, 3))


@np.errstate(all="ignore")
def _steps(
    q,
    k,
    v,
    scale=None,
    causal=False,
    window=None,
    softcap=None,
    key_range=None,
    mask=None,
    bias=None,
    alibi_slopes=None,
    sinks=None,
    score_mod=None,
    mask_mod=None,
    dropout=0.0,
    seed=None,
    first_batch=0,
):
    dtype = q.dtype
    wide = np.float64 if dtype == np.float64 else np.float32

    def rounded(x):
        return x.astype(dtype).astype(wide)

    q, k, v = (
        x.astype(wide).swapaxes(1, 2) for x in (q, *(without_padding(x, key_range) for x in (k, v)))
    )
    k, v = (x.repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    diagonal = 0 if causal == "top_left" else keys - queries
    ranges = range(first_batch, first_batch + len(q)), *map(range, (*q.shape[1:3], keys))
    indices = np.ix_(*(np.array(axis, int) for axis in ranges))

    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = rounded(rounded(q @ k.swapaxes(2, 3)) * wide(scale))
    tanh = softcap and rounded(np.tanh(scores / wide(softcap)))
    if softcap:
        scores = rounded(tanh * wide(softcap))
    if alibi_slopes is not None:
        distance = abs(indices[3] - indices[2] - diagonal).astype(wide)
        scores = rounded(scores - alibi_slopes.astype(wide)[..., None, None] * distance)
    if bias is not None:
        scores = rounded(scores + bias.astype(wide))
    biased = scores
    if score_mod is not None:
        scores = rounded(np.frompyfunc(score_mod, 5, 1)(scores, *indices).astype(wide))

    left, right = (queries + keys if x is None else min(x, 2**20) for x in window or [None] * 2)
    visible = np.tri(queries, keys, diagonal + (0 if causal else right), bool)
    visible &= ~np.tri(queries, keys, diagonal - left - 1, bool)
    if key_range is not None:
        visible = visible & _in_range(key_range, keys)[:, None, None]
    if mask is not None:
        visible = visible & mask
    if mask_mod is not None:
        visible = visible & np.frompyfunc(mask_mod, 4, 1)(*indices).astype(bool)
    scores = np.where(visible, scores, -np.inf)

    if sinks is not None:  # one more key, which has no value
        column = np.broadcast_to(sinks.astype(wide)[:, None, None], (*q.shape[:3], 1))
        scores = np.concatenate([scores, column], axis=-1)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    weights = rounded(np.nan_to_num(weights / weights.sum(-1, keepdims=True)))
    kept = dropout_factors(dropout, seed, ranges).astype(wide) if dropout else 1
    dropped = rounded(weights[..., :keys] * kept)
    out, scale = rounded(dropped @ v), wide(scale)
    return SimpleNamespace(**locals())


def without_padding(x, key_range):
    """K or V with zeros outside `key_range`."""
    if key_range is None:
        return x
    return np.where(_in_range(key_range, x.shape[1])[..., None, None], x, x.dtype.type(0))


def textbook_of_sequence(b, q, k, v, **options):
    """Of (seq, heads, head_dim) arrays, which are sequence `b` of a call with these options."""
    return textbook(q[None], k[None], v[None], **options_of_sequence(b, q, k, options))[0]


def options_of_sequence(b, q, k, options):
    options = options | {"first_batch": b}
    for name in "mask", "bias":
        if (x := options.get(name)) is not None:
            x = x[(None,) * (4 - x.ndim)]
            options[name] = x[b if len(x) > 1 else 0, :, : len(q), : len(k)]
    for name in "key_range", "alibi_slopes":
        if np.ndim(options.get(name)) == 2:
            options[name] = options[name][b : b + 1]
    return options


def _in_range(key_range, keys):
    return (key_range[:, :1] <= np.arange(keys)) & (np.arange(keys) < key_range[:, 1:])
