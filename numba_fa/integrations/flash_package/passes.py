"""flash-attn 2.8's separate forward and backward functions, on which ring attention is built.

They record nothing for autograd. The weights are never stored, so the forward functions return an
empty tensor in their place, whatever `return_softmax` is.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ... import attention, attention_backward
from ..flash_arguments import Options, check_tensor, factor_options, flag, score_options
from ..flash_autograd import copy_into
from ..flash_varlen import Packing, attend_packed
from ..numbers import number

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
]

Results = tuple[Tensor, Tensor, Tensor, Tensor]
"""These are the output, the lse, an empty tensor, and the `rng_state` for the backward pass."""


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Results:
    check_tensor("q", q, 4)
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes)
    return _forward(attention, (q, k, v), dropout_p, options)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool | None = False,
) -> Results:
    """`zero_tensors` changes nothing, since every row of the results is always written."""
    if leftpad_k is not None:
        raise NotImplementedError("leftpad_k is not supported here; move cu_seqlens_k instead")
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes)
    packings = Packing(cu_seqlens_q, max_seqlen_q), Packing(cu_seqlens_k, max_seqlen_k, seqused_k)

    def attend(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
        if block_table is not None:
            del keywords["seed"]  # a cache has no dropout
        keywords |= factor_options()
        return attend_packed((q, k, v), *packings, keywords, block_table=block_table)

    return _forward(attend, (q, k, v), dropout_p, options)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Write the gradients into `dq`, `dk` and `dv`, and return each row's sum of dout * out."""
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes)
    options |= _backward_options(dropout_p, deterministic, rng_state)
    return _backward((dout, q, k, v, out), softmax_lse, (dq, dk, dv), options)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool | None = False,
) -> Tensor:
    window = window_size_left, window_size_right
    options = score_options(softmax_scale, causal, window, softcap, alibi_slopes)
    options |= _backward_options(dropout_p, deterministic, rng_state)
    options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return _backward((dout, q, k, v, out), softmax_lse, (dq, dk, dv), options)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _forward(attend: Any, inputs: tuple[Tensor, ...], dropout_p: Any, options: Options) -> Results:
    q, rate = inputs[0], number(dropout_p)
    state = (
        torch.randint(2**63 - 1, (2,), device=q.device)
        if rate
        else q.new_zeros(2, dtype=torch.int64)
    )
    with torch.no_grad():
        out, lse = attend(*inputs, dropout=rate, seed=state[:1], return_lse=True, **options)
    return out, lse.masked_fill(lse == -math.inf, math.inf), out.new_empty(0), state


def _backward_options(dropout_p: Any, deterministic: Any, rng_state: Tensor | None) -> Options:
    if dropout_p and rng_state is None:
        raise ValueError(
            f"dropout_p is {dropout_p}, but rng_state is None; pass that of the forward pass"
        )
    return {
        "dropout": number(dropout_p),
        "seed": None if rng_state is None else rng_state[:1],
        "deterministic": flag("deterministic", deterministic),
    }


def _backward(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    lse: Tensor,
    targets: tuple[Tensor | None, ...],
    options: Options,
) -> Tensor:
    with torch.no_grad():
        made = attention_backward(*inputs, lse.masked_fill(lse == math.inf, -math.inf), **options)
        for name, target, gradient in zip(("dq", "dk", "dv"), targets, made, strict=True):
            if target is not None:
                copy_into(target, gradient, name)
        return (inputs[0].float() * inputs[4]).sum(-1).mT
