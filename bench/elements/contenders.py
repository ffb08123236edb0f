"""Draws a case's arrays, and makes each contender's call of them."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import numba_fa

from .. import fa3
from ..contenders import PEERS
from .cases import KINDS, Case

OURS = "numba_fa"

Arguments = dict[str, Any]


def random_arguments(case: Case, device: str) -> Arguments:
    """Return the keywords of `attention`, with K and V in their sequences' order."""
    kind = KINDS[case.kind]

    def normal(dtype: str, tokens: int, heads: int) -> Any:
        values = torch.randn(case.batch, tokens, heads, case.head_dim, device=device)
        return values.to(getattr(torch, dtype)).requires_grad_(case.is_backward)

    q, k = (
        normal(kind.dtype, case.queries, case.heads),
        normal(kind.kv_dtype, case.keys, case.kv_heads),
    )
    is_latent = case.kind == "latent"
    v = k[..., : case.head_dim_v] if is_latent else normal(kind.kv_dtype, case.keys, case.kv_heads)
    arguments = {"q": q, "k": k, "v": v, "causal": case.causal}
    if case.has_bias:
        arguments["bias"] = torch.randn(1, case.heads, case.queries, case.keys, device=device)
    return arguments | ({"precision": "tf32"} if case.kind == "tf32" else {})


def in_pages(case: Case, dense: Arguments) -> Arguments:
    """Return the keywords of `attention_with_kvcache`, on shuffled pages, if the case has any."""
    if not (size := KINDS[case.kind].page_size):
        return dense
    device = dense["q"].device
    order = torch.randperm(case.batch * case.keys // size, device=device)
    k, v = (dense[x].flatten(0, 1).unflatten(0, (-1, size)) for x in "kv")
    k = k[order]
    return {
        "q": dense["q"],
        "k_cache": k,
        "v_cache": k[..., : case.head_dim_v] if case.kind == "latent" else v[order],
        "cache_seqlens": torch.full((case.batch,), case.keys, dtype=torch.int32, device=device),
        "block_table": order.argsort().view(case.batch, -1).int(),
        "causal": case.causal,
    }


def forward_call(name: str, arguments: Arguments) -> Callable[[], Any]:
    if name == OURS:
        is_cached = "k_cache" in arguments
        return partial(
            numba_fa.attention_with_kvcache if is_cached else numba_fa.attention, **arguments
        )
    if name == fa3.NAME:  # it has no fp8 cache under a 16-bit Q
        return partial(fa3.attend, **arguments | {"q": arguments["q"].to(torch.float8_e4m3fn)})
    return _flash_mla(**arguments) if name == "FlashMLA" else partial(_sdpa, name, arguments)


def _sdpa(peer: str, arguments: Arguments) -> Any:
    qkv = (arguments[x].transpose(1, 2) for x in "qkv")
    with sdpa_kernel(PEERS[peer]):
        out = scaled_dot_product_attention(
            *qkv, arguments.get("bias"), is_causal=arguments["causal"]
        )
    return out.transpose(1, 2)


def _flash_mla(
    q: Any, k_cache: Any, v_cache: Any, cache_seqlens: Any, block_table: Any, causal: bool
) -> Callable[[], Any]:
    """Its schedule is made once, as a server makes it once for all layers."""
    module = import_module("flash_mla")
    schedule = module.get_mla_metadata(cache_seqlens, q.shape[1] * q.shape[2], 1)
    arguments = q, k_cache, block_table, cache_seqlens, v_cache.shape[-1], *schedule
    return lambda: module.flash_mla_with_kvcache(*arguments, causal=causal)[0]
