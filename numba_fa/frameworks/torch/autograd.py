"""Gradients of eager calls, through plain `autograd.Function`s, which cost less than operators."""

from typing import Any

import torch

from ...arrays.library import Seed
from ...arrays.torch import has_dispatch_mode
from ...engine.program import run
from ...spec.call import Call, backward_of, for_training
from . import outside_any_graph
from .gradients import backward_tensors, gradients_by_input, merge_gradients, save_attention
from .stacked import stacked_gradients

_PLAIN = torch.Tensor, torch.nn.Parameter


def is_intercepted(arrays: dict[str, Any]) -> bool:
    """Return whether a mode, a subclass or the meta device must see the call as an operator."""
    for x in arrays.values():
        if x.is_meta if type(x) in _PLAIN else type(x) is not Seed:
            return True
    return has_dispatch_mode()


def call_with_autograd(call: Call, wanted: tuple[str, ...]) -> Any:
    """Run a call of attention or a merge, and record it for gradients by the `wanted` inputs."""
    spec, tensors, scalars = call
    if spec.operation == "merge":
        return _Merge.apply(call, *tensors.values())
    return _record_attention(Call(for_training(spec, wanted), tensors, scalars), *tensors.values())


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> Any:
        out, lse = run(call)
        save_attention(ctx, call.tensors, out, lse)
        ctx.spec, ctx.scalars = call.spec, call.scalars
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Any, dlse: Any) -> Any:
        return outside_any_graph(_backward)(ctx, dout, dlse)  # compiled autograd would trace it


# This skips the wrapper in Python, which only serves `torch.func`. Its transforms never come here.
_record_attention = super(torch.autograd.Function, _Attention).apply


def _backward(ctx: Any, dout: Any, dlse: Any) -> tuple[Any, ...]:
    how = ctx.spec, dlse is not None, torch.are_deterministic_algorithms_enabled()
    tensors = backward_tensors(ctx, dout, dlse)
    # With create_graph, the operator is there to refuse a second derivative.
    if torch.is_grad_enabled() or is_intercepted(tensors):
        from .operators import call_opaque_operator

        spec = backward_of(*how)
        made = call_opaque_operator(Call(spec, tensors, ctx.scalars))
        return None, *gradients_by_input(ctx, spec.results, made)
    given = stacked_gradients(tensors["k"])
    spec = backward_of(*how, (*given,))
    made = run(Call(spec, tensors | given, ctx.scalars))
    return None, *gradients_by_input(ctx, (*given, *spec.results), (*given.values(), *made))


class _Merge(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Call, *parts: Any) -> Any:
        ctx.heads_first = call.spec.heads_first
        ctx.save_for_backward(*parts)
        return tuple(run(call))

    @staticmethod
    def backward(ctx: Any, dout: Any, dlse: Any) -> Any:
        return None, *merge_gradients(ctx, dout, dlse)
