"""Runs the calls that numba_fa keeps from autograd and from graphs, but flash-attn allows there."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..frameworks.torch import outside_any_graph
from ..frameworks.torch.encoding import needing_gradients
from .flash_arguments import Options, check_tensor


def call_into(out: Tensor | None, attend: Callable[..., Any], arguments: Options) -> Any:
    """Run attention into any `out`. Only a copy can write there if PyTorch records the call."""
    if out is None:
        return attend(**arguments)
    if not (torch.compiler.is_compiling() or needing_gradients(arguments)):
        return attend(**arguments, out=out)
    result = attend(**arguments)
    if arguments["return_lse"]:
        return copy_into(out, result[0]), result[1]
    return copy_into(out, result)


def copy_into(out: Tensor, result: Tensor, name: str = "out") -> Tensor:
    check_tensor(name, out, result.ndim)
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise ValueError(
            f"{name} is {tuple(out.shape)} of {out.dtype} on {out.device}; the result is "
            f"{tuple(result.shape)} of {result.dtype} on {result.device}"
        )
    return out.copy_(result)


def call_without_backward(attend: Callable[..., Any], **arguments: Any) -> Any:
    """Run attention over a cache. If an argument needs a gradient, `backward` raises an error."""
    if not (inputs := [arguments[name] for name in needing_gradients(arguments)]):
        return attend(**arguments)
    return outside_any_graph(_NoBackward.apply)(partial(attend, **arguments), *inputs)


class _NoBackward(torch.autograd.Function):  # type: ignore[misc]
    """A detached result would silently leave the earlier layers untrained."""

    @staticmethod
    def forward(ctx: Any, attend: Callable[[], Any], *inputs: Tensor) -> Any:
        return attend()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "attention over a KV cache or a block_table has no backward pass; to train, use "
            "flash_attn_func, or flash_attn_varlen_func without a block_table"
        )
