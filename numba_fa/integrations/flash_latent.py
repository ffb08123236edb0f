"""Turns FlashAttention-3's `qv` into latent attention, in which V is the first columns of K.

With `qv`, the scores are q k^T + qv v^T. That is one product of [qv, q] with [v, k].
"""

import torch
from torch import Tensor

from .flash_arguments import Options, check_tensor


def without_qv(arguments: Options) -> Options:
    """Return the keywords of an attention function, with any "qv" joined to the queries."""
    arguments = dict(arguments)
    if (qv := arguments.pop("qv", None)) is None:
        return arguments
    k_name, v_name = ("k_cache", "v_cache") if "k_cache" in arguments else ("k", "v")
    q, k, v = arguments["q"], arguments[k_name], arguments[v_name]
    check_tensor("qv", qv, q.ndim)
    for name, x in (k_name, k), (v_name, v):
        check_tensor(name, x, q.ndim if name in "kv" else 4)
    if qv.shape != (*q.shape[:-1], v.shape[-1]) or k.shape[:-1] != v.shape[:-1]:
        raise ValueError(
            f"qv is {tuple(qv.shape)}, q is {tuple(q.shape)}, {k_name} is {tuple(k.shape)} and "
            f"{v_name} is {tuple(v.shape)}; qv needs q's shape with the head_dim of {v_name}"
        )
    if qv.dtype != q.dtype or k.dtype != v.dtype:
        raise TypeError(f"qv and q need one dtype, and so do {k_name} and {v_name}")
    for x in "qkv":
        if arguments.get(f"{x}_scale") is not None:
            raise NotImplementedError(f"qv was given with {x}_descale; leave one of them out")
    latent = _side_by_side(v, k)
    if k_name == "k_cache" and not (arguments.get("k") is None or arguments.get("v") is None):
        new = _new_latents(arguments["k"], arguments["v"], q, k, v)
        arguments |= {"k": new, "v": new[..., : v.shape[-1]]}
    return arguments | {
        "q": torch.cat([qv, q], -1),
        k_name: latent,
        v_name: latent[..., : v.shape[-1]],
    }


def appends_to_copies(arguments: Options) -> bool:
    """Return whether the call that `without_qv` describes would leave the caches as they are."""
    is_appending = not (arguments.get("qv") is None or arguments.get("k") is None)
    return is_appending and not _are_adjacent(arguments["v_cache"], arguments["k_cache"])


def _new_latents(k: Tensor, v: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
    check_tensor("v", v, k.ndim)
    if (k.shape[-1], v.shape) != (k_cache.shape[-1], (*k.shape[:-1], v_cache.shape[-1])):
        raise ValueError(
            f"k is {tuple(k.shape)} and v is {tuple(v.shape)}; use the same tokens and heads, and "
            "their caches' head_dims"
        )
    if k.dtype != v.dtype:
        raise TypeError(f"k is {k.dtype} and v is {v.dtype}; use one dtype")
    new = torch.cat([v, k], -1)
    if k.dtype == q.dtype != k_cache.dtype == torch.float8_e4m3fn:  # a latent append only copies
        largest = torch.finfo(k_cache.dtype).max
        return new.clamp(-largest, largest).to(k_cache.dtype)
    return new


def _side_by_side(v: Tensor, k: Tensor) -> Tensor:
    """Return [v, k]. That takes no copy if they already lie so, as they do in a server's cache."""
    if _are_adjacent(v, k):
        return v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    return torch.cat([v, k], -1)


def _are_adjacent(v: Tensor, k: Tensor) -> bool:
    if torch.compiler.is_compiling() or v.requires_grad or k.requires_grad:
        return False
    is_next = k.storage_offset() == v.storage_offset() + v.shape[-1]
    is_alike = k.stride() == v.stride() and v.stride(-1) == 1
    return is_next and is_alike and k.untyped_storage() is v.untyped_storage()
