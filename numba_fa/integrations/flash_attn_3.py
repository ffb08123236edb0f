"""FlashAttention-3's `flash_attn_interface`, with its arguments and results, on PyTorch tensors.

`pack_gqa`, `sm_margin` and `scheduler_metadata` are hints for speed, which numba_fa does not need.
So is `num_splits`, except on a cache. The descales, `qv` and `attention_chunk` are refused.
"""

from typing import Any

import torch
from torch import Tensor

from .. import attention, merge_attention
from ..api.merge import MAX_PARTS as _MAX_PARTS
from ..frameworks.torch.stacked import split_stacked as _split_stacked
from . import flash_arguments as _arguments
from . import flash_cache as _cache
from . import flash_varlen as _varlen
from .flash_autograd import copy_into as _copy_into
from .flash_latent import without_qv as _without_qv
from .rotary import Rotary as _Rotary

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Run `numba_fa.attention` on (batch, seq, heads, head_dim) tensors.

    With `return_attn_probs`, return the output and the log-sum-exp.
    """
    _arguments.refuse_unsupported(attention_chunk=attention_chunk)
    _arguments.check_tensor("q", q, 4)
    options = _arguments.factor_options(qv, q_descale, k_descale, v_descale)
    options |= _arguments.score_options(softmax_scale, causal, window_size, softcap)
    options |= _arguments.training_options(0.0, deterministic, return_attn_probs)
    return attention(**_without_qv({"q": q, "k": k, "v": v, **options}))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Run `flash_attn_func` with `qkv` stacked as (batch, seq, 3, heads, head_dim).

    With `num_heads_q`, it may also be (batch, seq, num_heads_q + 2 * heads_kv, head_dim).
    """
    q, k, v = _split_qkv(qkv, num_heads_q)
    return flash_attn_func(
        q,
        k,
        v,
        softmax_scale,
        causal,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] | None = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    s_aux: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    return_softmax_lse: bool = False,
    **server_keywords: Any,
) -> Any:
    """Run `numba_fa.attention_varlen`. With `block_table`, `k` and `v` are paged caches.

    Only the first `seqused_q` queries and `seqused_k` keys of each sequence take part. The
    keyword-only arguments are those that vLLM adds, among which `s_aux` is the attention sinks.
    """
    _arguments.refuse_unsupported(attention_chunk=attention_chunk)
    options = _arguments.factor_options(qv, q_descale, k_descale, v_descale, **server_keywords)
    options |= _arguments.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _arguments.training_options(dropout_p, deterministic, return_attn_probs)
    options["return_lse"] |= _arguments.flag("return_softmax_lse", return_softmax_lse)
    return _varlen.attend_packed(
        (q, k, v),
        _varlen.Packing(cu_seqlens_q, max_seqlen_q, seqused_q),
        _varlen.Packing(cu_seqlens_k, max_seqlen_k, seqused_k),
        {**options, "sinks": s_aux},
        block_table=block_table,
        num_splits=num_splits,
        out=out,
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    **server_keywords: Any,
) -> Any:
    """Run `numba_fa.attention_with_kvcache`. The keyword-only arguments are those SGLang adds.

    With `return_softmax_lse`, return the output, the log-sum-exp and two empty tensors, which
    stand for FlashAttention-3's partial results.
    """
    _arguments.refuse_unsupported(attention_chunk=attention_chunk)
    options = _arguments.factor_options(qv, q_descale, k_descale, v_descale, **server_keywords)
    options |= _arguments.score_options(softmax_scale, causal, window_size, softcap)
    return_lse = _arguments.flag("return_softmax_lse", return_softmax_lse)
    result = _cache.run_step(
        _cache.Tokens(q, k, v, cu_seqlens_q, cu_seqlens_k_new, max_seqlen_q),
        _cache.Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table),
        _Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens),
        {**options, "sinks": sinks, "return_lse": return_lse},
        num_splits=num_splits,
        out=out,
    )
    return (*result, result[1].new_empty(0), result[1].new_empty(0)) if return_lse else result


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merge outputs of (splits, batch, seq, heads, head_dim), and return one with its lse.

    `lse_partial` is (splits, batch, seq, heads), and the returned lse is (batch, seq, heads).
    """
    _arguments.check_tensor("out_partial", out_partial, 5)
    _arguments.check_tensor("lse_partial", lse_partial, 4)
    if lse_partial.shape != out_partial.shape[:-1] or out_partial.shape[0] == 0:
        raise ValueError(
            f"out_partial is {tuple(out_partial.shape)} and lse_partial is "
            f"{tuple(lse_partial.shape)}; both need the same (splits, batch, seq, heads), with at "
            "least one split"
        )
    merged, lse = _merge([*out_partial.unbind()], [*lse_partial.mT.unbind()], out_dtype)
    return merged if out is None else _copy_into(out, merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """Return an empty tensor, since each call of numba_fa schedules its own work."""
    _arguments.check_tensor("cache_seqlens", cache_seqlens, 1)
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _split_qkv(qkv: Tensor, heads: int | None) -> tuple[Tensor, ...]:
    if getattr(qkv, "ndim", 0) != 4:
        return _arguments.unpacked("qkv", qkv, 5)
    _arguments.check_tensor("qkv", qkv, 4)
    if not isinstance(heads, int) or not 0 < heads < qkv.shape[2] or (qkv.shape[2] - heads) % 2:
        raise ValueError(
            f"qkv is {tuple(qkv.shape)} and num_heads_q is {heads}; with four axes, use "
            "(batch, seq, num_heads_q + 2 * heads_kv, head_dim)"
        )
    heads_kv = (qkv.shape[2] - heads) // 2
    return _split_stacked(qkv, lambda x: x.split([heads, heads_kv, heads_kv], 2))


def _merge(outs: list[Tensor], lses: list[Tensor], dtype: Any) -> tuple[Tensor, Tensor]:
    """Merge any number of parts, as many at a time as `merge_attention` takes."""
    while len(outs) > _MAX_PARTS:
        out, lse = merge_attention(outs[:_MAX_PARTS], lses[:_MAX_PARTS])
        outs, lses = [*outs[_MAX_PARTS:], out], [*lses[_MAX_PARTS:], lse]
    return merge_attention(outs, lses, out_dtype=dtype)
