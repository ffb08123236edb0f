"""Hugging Face transformers: after `register()`, `attn_implementation="numba_fa"` works."""

# ruff: noqa: E402
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from ..arrays.versions import require_supported

require_supported(transformers)  # the imports below fail obscurely on an older release

from .. import attention, attention_varlen
from .autocast import autocast
from .context_parallel_guard import refuse_pytorchs_context_parallel
from .torch import _check_mask_shape
from .transformers_batching import BATCHING_NAME, allow_continuous_batching
from .transformers_layers import Tokens, eager_keywords, is_causal_by_itself, tokens_of
from .transformers_mask import Mask, implied_mask
from .transformers_masking import make_mask
from .transformers_packing import Documents, find_documents
from .transformers_step import attend_step, is_step

__all__ = ["register"]

# Models pass on whatever keywords they got, so an unknown one is an error only if the model's
# eager function takes it. These keywords change attention even if that function does not.
_REFUSED = frozenset({"output_attentions", "head_mask", "indices", "block_indices", "block_table"})


def register() -> None:
    """Add the attention function "numba_fa", its masks and its continuous batching."""
    transformers.AttentionInterface.register("numba_fa", _attend)
    transformers.AttentionMaskInterface.register("numba_fa", make_mask)
    transformers.AttentionInterface.register(BATCHING_NAME, _attend)
    allow_continuous_batching()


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
    sinks: Any = None,
    deterministic: bool = False,
    **others: Any,
) -> tuple[Any, None]:
    """Attend on (batch, heads, seq, head_dim). Return contiguous (batch, seq, heads, head_dim).

    As in eager attention, a mask holds the causality and the window, so `is_causal` and
    `sliding_window` apply only without one. A layer that is not causal then sees every key.
    """
    taken = eager_keywords(type(module))
    if is_step(others):
        # The lengths replace this package's mask. Any other mask is the model's own addition.
        own_mask = None if type(attention_mask) is Mask else attention_mask
        unused = {"block_table": None, "attention_mask": own_mask, "position_bias": position_bias}
        _refuse(others | unused, (*taken, *unused))
        step = partial(attend_step, module, query, key, value, others)
        options = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
        return _with_sinks(step, options, sinks), None

    _refuse(others, taken)
    refuse_pytorchs_context_parallel()
    if torch.is_autocast_enabled("cuda" if query.is_cuda else "cpu"):
        query, key, value = autocast(query), autocast(key), autocast(value)
    # Keywords for the text apply to a vision or audio tower only if its eager function takes them.
    if softcap is not None and "softcap" not in taken and tokens_of(module) is Tokens.OTHER:
        softcap = None
    if is_causal and "is_causal" not in taken and tokens_of(module) is Tokens.OTHER:
        is_causal = None
    shape = query.shape[0], 1, query.shape[2], key.shape[2]
    mask = attention_mask
    if mask is None:
        is_causal = is_causal_by_itself(module) if is_causal is None else is_causal
        mask = implied_mask(bool(is_causal), sliding_window, shape)
    documents = find_documents(module, mask, shape, others)

    options = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    options["dropout"] = dropout if getattr(module, "training", True) else 0.0
    if deterministic:
        options["deterministic"] = True
    masked = partial(_attend_masked, query, key, value, mask, documents, position_bias)
    return _with_sinks(masked, options, sinks), None


def _with_sinks(attend: Callable[..., Any], options: dict[str, Any], sinks: Any) -> Any:
    """Attend with sinks that may differ for each query, or with none."""
    if sinks is None:
        return attend(options)
    # Each sink takes its share of the softmax's denominator.
    out, lse = attend(options | {"return_lse": True})
    sinks = sinks[:, None] if sinks.ndim == 1 else sinks.to(lse.dtype).logsumexp(-1)
    kept = (lse - sinks).sigmoid().transpose(1, 2)[..., None]
    return (out * kept).to(out.dtype).contiguous()


def _attend_masked(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    documents: Documents | None,
    bias: Any,
    options: dict[str, Any],
) -> Any:
    """Return the output, and with `return_lse` also the (batch, heads, seq) log-sum-exp."""
    batch, heads, queries, _ = query.shape
    keys = key.shape[2]
    shape = batch, 1, queries, keys
    if type(mask) is not Mask or mask.shape != shape or mask.additive is not None:
        values = mask.tensor() if type(mask) is Mask else mask
        _check_mask(values, (batch, heads, queries, keys))
        options["mask" if values.dtype == torch.bool else "bias"] = values
    elif documents is None:
        options |= mask.keywords
    elif documents.starts is not None and mask.band is not None and bias is None:
        return _attend_packed(query, key, value, documents.starts, options | mask.band.keywords())
    elif "local_size" in mask.recipe and queries == keys:
        options["mask"] = documents.chunked(mask, mask.recipe["local_size"])
    else:
        options |= mask.keywords

    if bias is not None:
        options["bias"] = options["bias"] + bias if "bias" in options else bias
    if documents is not None:
        same_document = documents.same_document(queries, keys)
        options["mask"] = options["mask"] & same_document if "mask" in options else same_document
    if (filled := options.pop("filled", None)) is not None:
        key, value = key[:, :, :filled], value[:, :, :filled]
        options |= {x: options[x][..., :filled] for x in ("mask", "bias") if x in options}

    # With one query both layouts are the same memory, and this one takes fewer views.
    if queries == 1 and "return_lse" not in options:
        return attention(query, key, value, layout="bhsd", **options).transpose(1, 2)
    return attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), **options)


def _attend_packed(
    query: Any, key: Any, value: Any, starts: tuple[Any, Any], options: dict[str, Any]
) -> Any:
    rows = query.shape[0], query.shape[2]
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    result = attention_varlen(q, k, v, *starts, **options)
    if "return_lse" in options:
        return result[0].unflatten(0, rows), result[1].unflatten(1, rows).transpose(0, 1)
    return result.unflatten(0, rows)


def _refuse(keywords: dict[str, Any], taken: tuple[str, ...]) -> None:
    for name, value in keywords.items():
        if (name in _REFUSED or name in taken) and value is not None and value is not False:
            raise ValueError(
                f"{name} was given, which changes this model's attention in a way that numba_fa "
                'does not support; leave it out, or use attn_implementation="eager"'
            )


def _check_mask(mask: Any, scores: tuple[int, ...]) -> None:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attention_mask is {mask.dtype}; use bool, or floats to add to the scores")
    _check_mask_shape("attention_mask", mask, scores)
