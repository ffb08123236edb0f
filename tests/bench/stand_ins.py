"""The peers' functions in plain PyTorch, with the keywords of theirs that the benchmark uses."""

from itertools import pairwise
from types import SimpleNamespace

import torch

_FA2_OPERATOR = torch.ops.aten._flash_attention_forward


def _attend(q, k, v, causal, window_size=(-1, -1), softcap=0.0, dropout=0.0):
    k, v = (x.float().repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q.float(), k) / q.shape[-1] ** 0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    queries, keys = scores.shape[-2:]
    left, right = (queries + keys if x in (-1, None) else x for x in window_size)
    sees = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries - left)
    sees = sees.tril(keys - queries + (0 if causal else right))
    weights = torch.dropout(scores.masked_fill(~sees, -torch.inf).softmax(-1), dropout, True)
    return torch.einsum("...hqk,...khd->...qhd", weights, v).to(q.dtype)


def _unpack(x, starts):
    return [x[start:end] for start, end in pairwise(starts.tolist())]


def _attend_each(queries, keys, values, lengths, **options):
    sequences = zip(queries, keys, values, lengths, strict=True)
    return torch.cat([_attend(q, k[:n], v[:n], **options) for q, k, v, n in sequences])


def flash_attention_3():
    def dense(q, k, v, *, num_splits, **options):
        return _attend(q, k, v, **options)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, num_splits, **rest):
        k, v = (_unpack(x, cu_seqlens_k) for x in (k, v))
        return _attend_each(_unpack(q, cu_seqlens_q), k, v, cu_seqlens_k.diff(), **rest)

    def cached(
        q,
        k_cache,
        v_cache,
        cache_seqlens,
        num_splits,
        page_table=None,
        cu_seqlens_q=None,
        max_seqlen_q=None,
        **options,
    ):
        if page_table is not None:
            k_cache, v_cache = (x[page_table].flatten(1, 2) for x in (k_cache, v_cache))
        queries = q if cu_seqlens_q is None else _unpack(q, cu_seqlens_q)
        return _attend_each(queries, k_cache, v_cache, cache_seqlens, **options).view(q.shape)

    return SimpleNamespace(
        flash_attn_func=dense, flash_attn_varlen_func=varlen, flash_attn_with_kvcache=cached
    )


def flash_attention_2(*arguments, **keywords):
    def to_meta(x):
        return x.to("meta") if torch.is_tensor(x) else x

    # The real operator checks its signature.
    _FA2_OPERATOR(*map(to_meta, arguments), **{name: to_meta(x) for name, x in keywords.items()})
    q, k, v, starts_q, starts_k, _, _, dropout, causal, _ = arguments
    window = keywords["window_size_left"], keywords["window_size_right"]
    options = {"causal": causal, "window_size": window, "dropout": dropout}
    if starts_q is None:
        return (_attend(q, k, v, **options),)
    lengths = keywords.get("seqused_k", starts_k.diff())
    k, v = (_unpack(x, starts_k) for x in (k, v))
    return (_attend_each(_unpack(q, starts_q), k, v, lengths, **options),)
