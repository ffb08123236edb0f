"""The plain formula in the inputs' own dtype, whose error is the yardstick of the accuracy rule."""

import numpy as np


@np.errstate(all="ignore")
def textbook(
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
):
    """Each step is rounded to the inputs' dtype."""
    dtype = q.dtype
    wide = np.float64 if dtype == np.float64 else np.float32

    def rounded(x):
        return x.astype(dtype).astype(wide)

    q, k, v = (x.astype(wide).swapaxes(1, 2) for x in (q, k, without_padding(v, key_range)))
    k, v = (x.repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    diagonal = 0 if causal == "top_left" else keys - queries
    indices = np.indices((*q.shape[:3], keys), sparse=True)

    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = rounded(rounded(q @ k.swapaxes(2, 3)) * wide(scale))
    if softcap:
        scores = rounded(rounded(np.tanh(scores / wide(softcap))) * wide(softcap))
    if alibi_slopes is not None:
        distance = abs(indices[3] - indices[2] - diagonal).astype(wide)
        scores = rounded(scores - alibi_slopes.astype(wide)[..., None, None] * distance)
    if bias is not None:
        scores = rounded(scores + bias.astype(wide))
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
    return rounded(weights[..., :keys] @ v).swapaxes(1, 2)


def without_padding(x, key_range):
    """K or V with zeros outside `key_range`."""
    if key_range is None:
        return x
    return np.where(_in_range(key_range, x.shape[1])[..., None, None], x, x.dtype.type(0))


def textbook_of_sequence(b, q, k, v, **options):
    """Of (seq, heads, head_dim) arrays, which are sequence `b` of a call with these options."""
    for name in "mask", "bias":
        if (x := options.get(name)) is not None:
            x = x[(None,) * (4 - x.ndim)]
            options[name] = x[b if len(x) > 1 else 0, :, : len(q), : len(k)]
    for name in "key_range", "alibi_slopes":
        if np.ndim(options.get(name)) == 2:
            options[name] = options[name][b : b + 1]
    if score_mod := options.get("score_mod"):
        options["score_mod"] = lambda score, _, *index: score_mod(score, b, *index)
    if mask_mod := options.get("mask_mod"):
        options["mask_mod"] = lambda _, *index: mask_mod(b, *index)
    return textbook(q[None], k[None], v[None], **options)[0]


def _in_range(key_range, keys):
    return (key_range[:, :1] <= np.arange(keys)) & (np.arange(keys) < key_range[:, 1:])
