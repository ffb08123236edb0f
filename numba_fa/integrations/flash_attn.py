"""flash-attn 2.8's functions, with its arguments and results. They take PyTorch tensors."""

import math
from typing import Any

from torch import Tensor

from .. import attention
from . import flash_arguments as _arguments
from . import flash_cache as _cache
from . import flash_varlen as _varlen
from .flash_package import install
from .rotary import Rotary as _Rotary

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Run `numba_fa.attention` on (batch, seq, heads, head_dim) tensors."""
    _arguments.check_tensor("q", q, 4)
    options = _arguments.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    training = _arguments.training_options(dropout_p, deterministic, return_attn_probs)
    return _with_attn_probs(attention(q, k, v, **options, **training))


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Run `flash_attn_func` with `kv` stacked as (batch, seq, 2, heads, head_dim)."""
    k, v = _arguments.unpacked("kv", kv, 5)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Run `flash_attn_func` with `qkv` stacked as (batch, seq, 3, heads, head_dim)."""
    q, k, v = _arguments.unpacked("qkv", qkv, 5)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | None = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
    s_aux: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    **server_keywords: Any,
) -> Any:
    """Run `numba_fa.attention_varlen`. With `block_table`, `k` and `v` are paged caches.

    The keyword-only arguments are those that vLLM adds. Only the first `seqused_k` keys of each
    sequence take part, and `s_aux` is the attention sinks.
    """
    options = _arguments.factor_options(**server_keywords)
    options |= _arguments.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _arguments.training_options(dropout_p, deterministic, return_attn_probs)
    options["return_lse"] |= _arguments.flag("return_softmax_lse", return_softmax_lse)
    result = _varlen.attend_packed(
        (q, k, v),
        _varlen.Packing(cu_seqlens_q, max_seqlen_q),
        _varlen.Packing(cu_seqlens_k, max_seqlen_k, seqused_k),
        {**options, "sinks": s_aux},
        block_table=block_table,
        num_splits=num_splits,
        out=out,
    )
    return _with_flash_lse(result) if return_softmax_lse else _with_attn_probs(result)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Run `flash_attn_varlen_func` with `kv` stacked as (total_tokens, 2, heads, head_dim)."""
    k, v = _arguments.unpacked("kv", kv, 4)
    inputs = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    arguments: list[Any] = [*inputs, dropout_p, *scores, deterministic, return_attn_probs]
    return flash_attn_varlen_func(*arguments)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Run `flash_attn_varlen_func` with `qkv` stacked as (total_tokens, 3, heads, head_dim)."""
    q, k, v = _arguments.unpacked("qkv", qkv, 4)
    inputs = q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    arguments: list[Any] = [*inputs, dropout_p, *scores, deterministic, return_attn_probs]
    return flash_attn_varlen_func(*arguments)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Run `numba_fa.attention_with_kvcache`, with any rotary embedding of `q` and the new `k`."""
    if block_table is not None and not (cache_batch_idx is None and cache_leftpad is None):
        name = "cache_leftpad" if cache_batch_idx is None else "cache_batch_idx"
        raise ValueError(f"{name} was given with block_table; leave one of them out")
    options = _arguments.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["return_lse"] = _arguments.flag("return_softmax_lse", return_softmax_lse)
    result = _cache.run_step(
        _cache.Tokens(q, k, v),
        _cache.Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table),
        _Rotary(rotary_cos, rotary_sin, rotary_interleaved),
        options,
        num_splits=num_splits,
    )
    return _with_flash_lse(result) if return_softmax_lse else result


def _with_flash_lse(result: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Convert to flash-attn's convention, in which a row that sees no key has an lse of +inf."""
    out, lse = result
    return out, lse.masked_fill(lse == -math.inf, math.inf)


def _with_attn_probs(result: Any) -> Any:
    """Add an empty tensor for the weights, as flash-attn returns without dropout."""
    if not isinstance(result, tuple):
        return result
    return *_with_flash_lse(result), result[0].new_empty(0)
