"""`numba_fa.attention_backward`."""

from typing import Any, Unpack

from ..spec.kernel_config import KernelConfig
from .dispatch import Backend, dispatch
from .keywords import Keywords, ScoreMod, add_keywords


def attention_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    dlse: Any = None,
    deterministic: bool = False,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    score_mod_derivative: ScoreMod | None = None,
    return_dbias: bool = False,
    return_dsinks: bool = False,
    stream: Any = None,
    config: KernelConfig | None = None,
    backend: Backend = "auto",
    **features: Unpack[Keywords],
) -> tuple[Any, ...]:
    """The gradients of a loss by q, k and v, given its gradient `dout` by attention's output.

    Args:
        dout: Like `out`, with any strides.
        q, k, v: As the forward pass got them.
        out, lse: As it returned them.
        dlse: The loss's gradient by `lse`, if it has one: float32.
        deterministic: Give the same bits on every run.
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k: If it was `attention_varlen`.
        dropout, seed: As the forward pass got them. Dropout needs its seed.
        score_mod_derivative: The derivative of score_mod by the score, as a function of the same
            arguments. By default it is worked out from score_mod.
        return_dbias, return_dsinks: Also return the gradient by `bias`, or by `sinks`.
        config: Its `block_q` is the rows that a thread block keeps, and its `block_k` those that it
            takes in each step, be they queries or keys. The switches of "mma" are refused.

    The other keywords are those of `attention`, and must be as the forward pass got them.

    Returns:
        dq, dk and dv, then dbias and dsinks if they are asked for. Each is contiguous, and has the
        shape and dtype of its array.
    """
    tensors = {"q": q, "k": k, "v": v, "dout": dout, "out": out, "lse": lse}
    if dlse is not None:
        tensors["dlse"] = dlse
    packing = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    options: dict[str, Any] = {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    if any(x is not None for x in (packing | options).values()):
        _check_packing(packing, features)
        tensors |= packing
    options |= {"dropout": dropout, "seed": seed, "score_mod_derivative": score_mod_derivative}
    options |= {"return_dbias": return_dbias, "return_dsinks": return_dsinks}
    options |= {"deterministic": deterministic, "config": config, "backend": backend}
    add_keywords(tensors, options, features)
    return tuple(dispatch("backward", tensors, options, stream))


def _check_packing(packing: dict[str, Any], features: Keywords) -> None:
    for name, starts in packing.items():
        if starts is None:
            raise ValueError(f"{name} is None; packed sequences need cu_seqlens_q and cu_seqlens_k")
    given: dict[str, Any] = dict(features)
    for name, default in ("key_range", None), ("block_summary", None), ("layout", "bshd"):
        value = given.get(name, default)
        if value is not None and not (isinstance(value, str) and value == default):
            raise ValueError(f"{name} was given, but attention_varlen has none; leave it out")
