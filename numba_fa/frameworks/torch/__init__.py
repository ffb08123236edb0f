"""Calls that PyTorch must see: for autograd, `torch.func`, `torch.compile` or a dispatch mode.

This file does not import PyTorch. The package's other files do, and are imported only when needed.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any


def is_imported(module: str) -> bool:
    return sys.modules.get(module) is not None


# This is `assume_constant_result`, without importing PyTorch. Dynamo would otherwise go through all
# of `sys.modules`, and fail if that makes a lazy module import another.
vars(is_imported)["_dynamo_marked_constant"] = True


def is_dtensor(array: Any) -> bool:
    if not is_imported("torch.distributed.tensor"):  # importing it takes seconds
        return False
    from torch.distributed.tensor import DTensor

    return isinstance(array, DTensor)


def needs_pytorch(tensors: dict[str, Any], options: dict[str, Any]) -> bool:
    """Return whether PyTorch may be recording the call. It is quick to say no for plain tensors."""
    if not is_imported("torch"):
        return False
    import torch

    if torch.compiler.is_compiling():
        return True
    tensor, first = torch.Tensor, next(iter(tensors.values()))
    if not isinstance(first, tensor):
        return False
    records = torch.is_grad_enabled()
    if not (options.get("score_mod") is options.get("mask_mod") is None) and records:
        return True  # the function may capture the only tensor that needs a gradient
    for x in tensors.values():
        is_plain = type(x) is tensor or type(x) is torch.nn.Parameter
        if (records and x.requires_grad) if is_plain else isinstance(x, tensor):
            return True
    state = torch._C
    has_mode = state._len_torch_dispatch_stack() or state._is_torch_function_mode_enabled()
    return bool(has_mode or first.is_meta or state._are_functorch_transforms_active())


def outside_any_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that `torch.compile` must not trace, so that a call of it breaks any graph.

    The break must come in the caller's frame. Dynamo would skip this one if it held no tensor, and
    then trace the function.
    """
    if not is_imported("torch"):
        return function
    import torch

    if not torch.compiler.is_compiling():
        return function
    from .operators import call_untraced

    return partial(call_untraced, function)


def detached(array: Any) -> Any:
    return array.detach() if getattr(array, "requires_grad", False) else array
