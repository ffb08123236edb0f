"""Runs `flash_attn_varlen_func` for both drop-ins, on packed keys or on pages."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import attention_varlen
from .flash_arguments import Options, check_integers, check_tensor, explain
from .flash_autograd import call_into
from .flash_cache import attend_to_cache, split_count
from .flash_latent import without_qv
from .flash_lengths import PARTS, count_sequences, cut_unused, lengths_between
from .numbers import number


class Packing(NamedTuple):
    """This says where the sequences lie in Q, or in K and V."""

    starts: Tensor | None  # cu_seqlens
    longest: int | None  # max_seqlen
    used: Tensor | None = None  # seqused


def attend_packed(
    qkv: tuple[Tensor, Tensor, Tensor],
    queries: Packing,
    keys: Packing,
    options: Options,
    *,
    block_table: Tensor | None,
    num_splits: int = 0,
    out: Tensor | None = None,
) -> Any:
    """Return what `attention_varlen` returns for these `options`."""
    check_tensor("q", qkv[0], 3)
    if keys.starts is None and keys.used is None:
        raise ValueError("cu_seqlens_k and seqused_k are both None; pass one of them")
    if block_table is not None:
        paging = {"block_table": block_table, "num_splits": split_count(num_splits, True)}
        return _attend_to_pages(qkv, queries, keys, options | paging, out)

    (q, k, v), starts, origins = qkv, (queries.starts, keys.starts), {}
    if keys.starts is None:
        k, v, starts_k = _pack_padded_keys(k, v, count_sequences(queries.starts))
        starts = queries.starts, starts_k
    arguments = {"q": q, "k": k, "v": v, **options}
    if queries.used is not None or keys.used is not None:
        starts = cut_unused(*starts, queries.used, keys.used, q)
        if getattr(slopes := options["alibi_slopes"], "ndim", 0) == 2:
            arguments["alibi_slopes"] = slopes.repeat_interleave(PARTS, 0)
        for name in "q_scale", "k_scale", "v_scale":
            if getattr(scale := options[name], "ndim", 0) == 2 and len(scale) > 1:
                if len(scale) != (batch := count_sequences(queries.starts)):
                    raise ValueError(f"{name[0]}_descale is {tuple(scale.shape)}; use {batch} rows")
                arguments[name] = scale.repeat_interleave(PARTS, 0)
        origins = {
            f"cu_seqlens_{side}": f"seqused_{side} must fit each sequence of cu_seqlens_{side}, "
            "which it cuts into three"
            for side in "qk"
        }
    arguments |= {"cu_seqlens_q": starts[0], "max_seqlen_q": number(queries.longest)}
    arguments |= {"cu_seqlens_k": starts[1], "max_seqlen_k": number(keys.longest)}
    try:
        return call_into(out, attention_varlen, without_qv(arguments))
    except ValueError as error:
        explain(error, origins)


def _pack_padded_keys(k: Tensor, v: Tensor, batch: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return K and V of (batch, seq, heads, head_dim) as packed tensors, and their starts."""
    for name, x in ("k", k), ("v", v):
        if not (isinstance(x, Tensor) and x.ndim == 4 and x.shape[:2] == (batch, k.shape[1])):
            raise ValueError(
                f"{name} is not a tensor of ({batch}, seq, heads, head_dim), so seqused_k alone "
                "cannot find its sequences; pass cu_seqlens_k or block_table"
            )
    return k.flatten(0, 1), v.flatten(0, 1), k.shape[1] * torch.arange(batch + 1, device=k.device)


def _attend_to_pages(
    qkv: tuple[Tensor, Tensor, Tensor],
    queries: Packing,
    keys: Packing,
    options: Options,
    out: Tensor | None,
) -> Any:
    if rate := options["dropout"]:
        raise ValueError(f"dropout_p is {rate}, but a paged cache has no dropout; use 0")
    if queries.used is not None:
        raise ValueError("seqused_q was given with block_table; leave one of them out")
    (q, k, v), batch = qkv, count_sequences(queries.starts)
    if keys.used is None:
        check_integers("cu_seqlens_k", keys.starts, batch + 1, q)
        lengths = lengths_between(keys.starts)
        origin = "cu_seqlens_k must start at 0 and never fall; its differences are the lengths"
    else:
        check_integers("seqused_k", keys.used, batch, q)
        lengths, origin = keys.used, "seqused_k gives the lengths"
    arguments = {"q": q, "k_cache": k, "v_cache": v, "cache_seqlens": lengths}
    arguments |= {"cu_seqlens_q": queries.starts, "max_seqlen_q": number(queries.longest)}
    arguments |= {x: options[x] for x in options if x not in ("dropout", "deterministic")}
    return attend_to_cache(arguments, out, {"cache_seqlens": origin})
