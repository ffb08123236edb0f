"""Random tensors for a call, as the keywords of numba_fa's function, and what they mean."""

from itertools import accumulate
from typing import Any

import torch

from ..accuracy import Mod
from ..serving import inputs as serving
from ..serving.inputs import Arguments
from .calls import Call

_PEAKED_SPREAD, _SOFTCAP, _DROPOUT = 5.0, 50.0, 0.1


def random_arguments(call: Call, device: str) -> Arguments:
    step, features = call.step, call.variant.features
    arguments = _random_sequences(call, device)
    q, is_causal = arguments["q"], "causal" in features
    arguments["causal"] = is_causal
    if call.is_peaked:
        q *= _PEAKED_SPREAD
    if "window" in features:
        arguments["window"] = call.window, 0 if is_causal else call.window
    if "soft cap" in features:
        arguments["softcap"] = _SOFTCAP
    if "dropout" in features:
        arguments["dropout"] = _DROPOUT
    if "ALiBi" in features:
        heads = torch.arange(1, step.heads + 1, device=device)
        arguments["alibi_slopes"] = 2 ** (-8 * heads / step.heads)
    if call.variant.has_bias:
        batch = 1 if call.shares_bias else len(step.requests)
        arguments["bias"] = q.new_empty(batch, step.heads, *step.requests[0]).normal_()
    return arguments


def _random_sequences(call: Call, device: str) -> Arguments:
    step, variant = call.step, call.variant
    dtype = getattr(torch, variant.dtype)
    if variant.form == "packed":
        q, k, v = (
            torch.randn(sum(step.keys), heads, variant.head_dim, dtype=dtype, device=device)
            for heads in (step.heads, step.kv_heads, step.kv_heads)
        )
        starts = torch.tensor([0, *accumulate(step.keys)], dtype=torch.int32, device=device)
        packing = {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
        longest = dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(step.keys))
        return {"q": q, "k": k, "v": v} | packing | longest
    arguments = serving.random_arguments(step, device, variant.head_dim, dtype)
    if variant.form == "cache":
        arguments["k_cache"], arguments["v_cache"] = arguments.pop("k"), arguments.pop("v")
        arguments["cache_seqlens"] = torch.tensor(step.keys, dtype=torch.int32, device=device)
    return arguments


def learnt(call: Call) -> tuple[str, ...]:
    """Return the names of the arguments that get a gradient."""
    bias = ("bias",) * ("learnt bias" in call.variant.features)
    return ("q", "k", "v", *bias) if call.variant.trains else ()


def sequence(call: Call, arguments: Arguments, b: int) -> list[Any]:
    """Return one sequence's q, k and v as (1, seq, heads, head_dim)."""
    step = call.step
    if call.variant.form == "packed":
        return [serving.rows_of(step, arguments[name], b)[None] for name in "qkv"]
    if call.variant.form == "cache":
        caches = (arguments[name][b : b + 1, : step.keys[b]] for name in ("k_cache", "v_cache"))
        return [arguments["q"][b : b + 1], *caches]
    return serving.sequence(step, arguments, b)


def mods(call: Call, arguments: Arguments, b: int) -> tuple[Mod, Mod]:
    """Return one sequence's mask_mod and score_mod."""
    queries, keys = call.step.requests[b]
    left, right = arguments.get("window", (keys, 0 if arguments["causal"] else queries))

    def mask_mod(batch: Any, head: Any, q_index: Any, k_index: Any) -> Any:
        diagonal = q_index + keys - queries
        return (k_index >= diagonal - left) & (k_index <= diagonal + right)

    def score_mod(score: Any, batch: Any, head: Any, q_index: Any, k_index: Any) -> Any:
        if cap := arguments.get("softcap"):
            score = cap * (score / cap).tanh()
        if (slopes := arguments.get("alibi_slopes")) is not None:
            score = score - slopes[head] * (q_index + keys - queries - k_index).abs()
        if (bias := arguments.get("bias")) is not None:
            score = score + bias[b % len(bias)][:, q_index[:, 0]]
        return score

    return mask_mod, score_mod
