"""Checks the arguments that both flash-attn drop-ins take, and converts them to numba_fa's."""

import operator
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..frameworks.torch.stacked import split_stacked
from .context_parallel_guard import refuse_pytorchs_context_parallel
from .numbers import number

Options = dict[str, Any]
"""These are keywords for one of numba_fa's attention functions."""

# vLLM and SGLang pass these to their own builds of flash-attn, and no result depends on them.
_SERVER_HINTS = "scheduler_metadata", "fa_version", "ver"

# These change the result and are not implemented. Each may only have the value that turns it off.
_OFF: dict[str, int | None] = {
    "attention_chunk": 0,
    "output_scale": None,
    "cp_world_size": 1,
    "cp_rank": 0,
    "cp_tot_seqused_k": None,
    "dynamic_causal": None,
    "score_mod": None,
    "mask_mod": None,
    "block_sparse_tensors": None,
    "aux_tensors": None,
    "aux_tensor_leading_dims": None,
}


def score_options(
    scale: Any, causal: Any, window_size: Any, softcap: Any, alibi_slopes: Tensor | None = None
) -> Options:
    refuse_pytorchs_context_parallel()
    return {
        "scale": number(scale),
        "causal": flag("causal", causal),
        "window": _window(window_size),
        "softcap": number(softcap) or None,
        "alibi_slopes": alibi_slopes,
    }


def training_options(dropout_p: Any, deterministic: Any, return_attn_probs: Any) -> Options:
    return_lse = flag("return_attn_probs", return_attn_probs)
    if return_lse and dropout_p:
        raise ValueError(
            "return_attn_probs with dropout_p above 0 asks for every weight, and numba_fa stores "
            "none; leave one of them out"
        )
    return {
        "dropout": number(dropout_p),
        "deterministic": flag("deterministic", deterministic),
        "return_lse": return_lse,
    }


def factor_options(
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    q_v: Tensor | None = None,
    **others: Any,
) -> Options:
    """Return the keywords for descales and for `qv`, which vLLM calls `q_v`. Refuse the others."""
    refuse_unsupported(**others)
    if not (qv is None or q_v is None):
        raise ValueError("qv and q_v were both given; they are one argument")
    scales = {"q_scale": q_descale, "k_scale": k_descale, "v_scale": v_descale}
    return {**scales, "qv": q_v if qv is None else qv}


def refuse_unsupported(**keywords: Any) -> None:
    """Raise an error unless each keyword is a hint, or has the value that turns its feature off."""
    for name, value in keywords.items():
        if name in _SERVER_HINTS:
            continue
        if name not in _OFF:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        if value is not None and not (isinstance(value, int) and value == _OFF[name]):
            raise NotImplementedError(
                f"{name} was given, but numba_fa's flash-attn functions do not support it; "
                f"pass {_OFF[name]}"
            )


def explain(error: ValueError, origins: dict[str, str]) -> NoReturn:
    """Raise an error again. If it names an argument that we made, say first what from."""
    for name, origin in origins.items():
        if str(error).startswith(name):
            raise ValueError(f"{origin}, and {error}") from None
    raise error


def flag(name: str, value: Any) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False, None):
        raise TypeError(f"{name} is {value!r}; use True or False")
    return bool(value)


def unpacked(name: str, packed: Tensor, axes: int) -> tuple[Tensor, ...]:
    """Split a stacked tensor into one part for each letter of `name`, such as "kv"."""
    check_tensor(name, packed, axes)
    if packed.shape[-3] != len(name):
        raise ValueError(
            f"{name} is {tuple(packed.shape)}; use (..., {len(name)}, heads, head_dim)"
        )
    return split_stacked(packed, lambda x: x.unbind(-3))


def check_tensor(name: str, value: Any, axes: int) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a PyTorch tensor")
    if value.ndim != axes:
        raise ValueError(f"{name} is {tuple(value.shape)}; use {axes} axes")


def check_integers(name: str, value: Any, count: int, like: Tensor) -> None:
    check_tensor(name, value, 1)
    if value.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is {value.dtype}; use int32 or int64")
    if value.shape[0] != count or value.device != like.device:
        raise ValueError(
            f"{name} is {tuple(value.shape)} on {value.device}; use ({count},) on {like.device}"
        )


def _window(window_size: Any) -> tuple[int | None, int | None] | None:
    if window_size is None:
        return None
    try:
        left, right = window_size
        left, right = operator.index(left), operator.index(right)
    except (TypeError, ValueError):
        raise TypeError(
            f"window_size is {window_size!r}; use two integers, with -1 for no limit on a side"
        ) from None
    if left < 0 and right < 0:
        return None
    return None if left < 0 else left, None if right < 0 else right
