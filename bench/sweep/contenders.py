"""Each contender's way to make a call. One that has none raises NotImplementedError."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import numba_fa

from .. import fa3
from ..accuracy import indices
from ..contenders import PEERS
from ..serving.inputs import Arguments
from .calls import Call
from .inputs import learnt, mods

OURS = "numba_fa"

Attend = Callable[[Arguments], Any]
"""A function from the keywords of numba_fa's call to the output."""

Preparation = Callable[[Call, Arguments], Attend]
"""Does what a model would do once for all its layers, which is not timed."""

_MASK_ALIGNMENT = 16  # elements; SDPA would copy a mask whose rows are not aligned


def preparations() -> dict[str, Preparation]:
    sdpa = {peer: partial(_sdpa, peer) for peer in ("cuDNN", "efficient")}
    return {OURS: _ours, **({} if fa3.why_missing() else {fa3.NAME: _fa3}), "FA2": _fa2, **sdpa}


def run(call: Call, attend: Attend, arguments: Arguments, dout: Any) -> list[Any]:
    """Return the output, and in training the gradients."""
    # A leaf remembers its first stream, so one from before a capture would break it.
    leaves = {name: arguments[name].detach().requires_grad_() for name in learnt(call)}
    out = attend(arguments | leaves)
    return [out.detach(), *(torch.autograd.grad(out, [*leaves.values()], dout) if leaves else ())]


def function_of(call: Call) -> Callable[..., Any]:
    if call.variant.is_cached:
        return numba_fa.attention_with_kvcache
    return numba_fa.attention_varlen if call.variant.form == "packed" else numba_fa.attention


def _ours(call: Call, arguments: Arguments) -> Attend:
    return lambda x: function_of(call)(**x)


def _fa3(call: Call, arguments: Arguments) -> Attend:
    _refuse(arguments, "bias", "alibi_slopes", "dropout")
    return lambda x: fa3.attend(**x)


def _fa2(call: Call, arguments: Arguments) -> Attend:
    """Through the operator under SDPA, which also takes windows and unequal lengths."""
    _refuse(arguments, "bias", "alibi_slopes", "softcap", "block_table")
    step, q = call.step, arguments["q"]
    starts = [arguments.get("cu_seqlens_q"), arguments.get("cu_seqlens_k")]
    left, right = arguments.get("window", (None, None))
    options = {"window_size_left": left, "window_size_right": right}
    is_ragged_cache = call.variant.is_cached and len(set(step.keys)) > 1
    if is_ragged_cache:
        sequences = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
        starts = [sequences * max(step.queries), sequences * max(step.keys)]
        options["seqused_k"] = arguments["cache_seqlens"]
    rest = max(step.queries), max(step.keys), arguments.get("dropout", 0.0), arguments["causal"]

    def attend(x: Arguments) -> Any:
        inputs = [each.flatten(0, 1) if is_ragged_cache else each for each in _qkv(x)]
        operator = torch.ops.aten._flash_attention_forward
        return operator(*inputs, *starts, *rest, False, **options)[0].reshape(q.shape)

    return attend


def _sdpa(peer: str, call: Call, arguments: Arguments) -> Attend:
    _refuse(arguments, "softcap", "cu_seqlens_q")
    step = call.step
    if len(set(step.requests)) > 1:
        raise NotImplementedError("it takes no unequal lengths")
    queries, keys = step.requests[0]
    is_causal = arguments["causal"] and queries == keys  # its diagonal starts at the top left
    has_other_diagonal = arguments["causal"] and 1 < queries < keys
    needs_mask = has_other_diagonal or arguments.keys() & ("window", "alibi_slopes")
    mask = _additive_mask(call, arguments) if needs_mask else None

    def attend(x: Arguments) -> Any:
        with sdpa_kernel(PEERS[peer]):
            return scaled_dot_product_attention(
                *(each.transpose(1, 2) for each in _qkv(x)),
                attn_mask=x.get("bias", mask),
                dropout_p=x.get("dropout", 0.0),
                is_causal=is_causal,
                enable_gqa=step.heads != step.kv_heads,
            ).transpose(1, 2)

    return attend


def _additive_mask(call: Call, arguments: Arguments) -> Any:
    q, (queries, keys) = arguments["q"], call.step.requests[0]
    heads = call.step.heads if "alibi_slopes" in arguments else 1
    mask_mod, score_mod = mods(call, arguments, 0)
    where = indices(1, heads, torch.arange(queries, device=q.device), keys)
    mask = q.new_zeros(1, heads, queries, keys + -keys % _MASK_ALIGNMENT)[..., :keys]
    return mask.copy_(score_mod(mask, *where)).masked_fill_(~mask_mod(*where), -torch.inf)


def _qkv(x: Arguments) -> list[Any]:
    return [x[name] for name in (("q", "k_cache", "v_cache") if "k_cache" in x else "qkv")]


def _refuse(arguments: Arguments, *names: str) -> None:
    if given := [name for name in names if name in arguments]:
        raise NotImplementedError(f"it takes no {given[0]}")
