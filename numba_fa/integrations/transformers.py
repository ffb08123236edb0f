"""Hugging Face transformers: after `register()`, `attn_implementation="numba_fa"` works."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from .. import attention, attention_varlen
from ._autocast import autocast
from ._transformers_mask import Mask, implied_mask
from ._transformers_masking import make_mask
from .torch import _check_mask_shape

__all__ = ["register"]

# Models pass on whatever keywords they got, so an unknown one is no error. These change attention.
_REFUSED = frozenset({"output_attentions", "head_mask", "indices", "block_indices"})


def register() -> None:
    """Add the attention function "numba_fa", and the function that makes its masks."""
    AttentionInterface.register("numba_fa", _attend)
    AttentionMaskInterface.register("numba_fa", make_mask)


def _attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    position_bias: Any = None,
    cu_seq_lens_q: Any = None,
    cu_seq_lens_k: Any = None,
    deterministic: bool = False,
    **others: Any,
) -> tuple[Any, None]:
    """Takes (batch, heads, seq, head_dim), and returns a contiguous (batch, seq, heads, head_dim).

    As in eager attention, a mask holds the causality and the window, so `is_causal` and
    `sliding_window` count only where there is none. A layer that is not causal then sees every key.
    """
    for name in others:
        if name in _REFUSED and others[name] is not None and others[name] is not False:
            raise ValueError(
                f"{name} was given, but numba_fa can neither show nor select attention weights; "
                'leave it out, or use attn_implementation="eager"'
            )
    if torch.is_autocast_enabled("cuda" if query.is_cuda else "cpu"):
        query, key, value = autocast(query), autocast(key), autocast(value)
    batch, _, queries, _ = query.shape
    shape = batch, 1, queries, key.shape[2]
    mask = attention_mask
    if mask is None:
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = implied_mask(bool(is_causal), sliding_window, shape)
    options = {"scale": scaling, "dropout": dropout, "softcap": softcap, "sinks": s_aux}
    if deterministic:
        options["deterministic"] = True

    is_flattened = cu_seq_lens_q is not None or cu_seq_lens_k is not None
    if is_flattened:
        _check_flattened(cu_seq_lens_q, cu_seq_lens_k, batch)
    if type(mask) is not Mask or mask.shape != shape or mask.additive is not None:
        values = mask.tensor() if type(mask) is Mask else mask
        _check_mask(values, (*query.shape[:3], shape[3]))
        options["mask" if values.dtype == torch.bool else "bias"] = values
    elif is_flattened and mask.band is not None and position_bias is None:
        q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
        options |= mask.band.keywords()
        return attention_varlen(q, k, v, cu_seq_lens_q, cu_seq_lens_k, **options)[None], None
    else:
        options |= mask.keywords()

    if position_bias is not None:
        options["bias"] = options["bias"] + position_bias if "bias" in options else position_bias
    if is_flattened:
        rows = _sequence_numbers(cu_seq_lens_q, queries)
        together = rows[:, None] == _sequence_numbers(cu_seq_lens_k, shape[3])
        options["mask"] = options["mask"] & together if "mask" in options else together
    if (filled := options.pop("filled", None)) is not None:
        key, value = key[:, :, :filled], value[:, :, :filled]
        options |= {x: options[x][..., :filled] for x in ("mask", "bias") if x in options}

    if queries == 1:  # both layouts are then the same memory, and this one takes fewer views
        return attention(query, key, value, layout="bhsd", **options).transpose(1, 2), None
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return attention(q, k, v, **options), None


def _check_mask(mask: Any, scores: tuple[int, ...]) -> None:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attention_mask is {mask.dtype}; use bool, or floats to add to the scores")
    _check_mask_shape("attention_mask", mask, scores)


def _check_flattened(cu_seq_lens_q: Any, cu_seq_lens_k: Any, batch: int) -> None:
    if cu_seq_lens_q is None or cu_seq_lens_k is None:
        missing = "cu_seq_lens_q" if cu_seq_lens_q is None else "cu_seq_lens_k"
        raise ValueError(f"{missing} is None; pass cu_seq_lens_q and cu_seq_lens_k, or neither")
    if batch != 1:
        raise ValueError(f"cu_seq_lens_q was given with a batch of {batch}; flatten it to one row")


def _sequence_numbers(starts: Any, tokens: int) -> Any:
    return torch.bucketize(torch.arange(tokens, device=starts.device), starts, right=True)
