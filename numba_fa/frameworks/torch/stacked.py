"""Lets the backward pass write the gradient of a stacked QKV tensor in place.

PyTorch's own `unbind` would get three gradients, and copy them into a fourth tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...arrays.torch import has_dispatch_mode, has_tangent, has_transform

Split = Callable[[Tensor], tuple[Tensor, ...]]


def split_stacked(stacked: Tensor, split: Split) -> tuple[Tensor, ...]:
    """Return the views that `split` makes, which must be K and V, or Q, K and V, of one call."""
    if torch.compiler.is_compiling() or not (stacked.requires_grad and torch.is_grad_enabled()):
        return split(stacked)
    is_plain = type(stacked) in (Tensor, torch.nn.Parameter) and not has_tangent(stacked)
    if not is_plain or has_transform() or has_dispatch_mode():
        return split(stacked)
    return _Split.apply(stacked, split)


def stacked_gradients(k: Tensor) -> dict[str, Tensor]:
    """If `k` came from `split_stacked`, return room for its parts' gradients, in one tensor."""
    if type(node := k.grad_fn) is not _Split._backward_cls:
        return {}
    views = node.split(k.new_empty(node.shape))
    return dict(zip(("dq", "dk", "dv")[-len(views) :], views, strict=True))


class _Split(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, stacked: Tensor, split: Split) -> tuple[Tensor, ...]:
        ctx.split, ctx.shape = split, stacked.shape
        return split(stacked)

    @staticmethod
    def backward(ctx: Any, *parts: Tensor) -> tuple[Tensor, None]:
        whole = parts[0]._base
        if whole is not None and whole.shape == ctx.shape and all(x._base is whole for x in parts):
            return whole, None
        # An operator has made the gradients. Both kinds of stack list each token's heads in order.
        return torch.cat(parts, -2).reshape(ctx.shape), None
