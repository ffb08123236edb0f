"""Calls under `torch.func`'s transforms: `vmap`, `grad`, `vjp`, `jacrev` and their nestings.

PyTorch takes the transforms off one at a time, and each applies this function again inside.
"""

from dataclasses import dataclass
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from ...arrays.library import Seed
from ...engine.program import run
from ...plan.operations import check_call
from ...spec.call import Call, Spec, backward_of, for_training
from ...spec.layout import HOST, Layout, layout_of
from ...spec.scalars import Scalars
from ..folding import fold
from .autograd import is_intercepted
from .gradients import (
    backward_tensors,
    check_recordable,
    gradients_by_input,
    merge_gradients,
    no_second_derivative,
    save_attention,
)


@dataclass(frozen=True)
class _Static:
    """A `Call` without its tensors. PyTorch would take a tuple apart at every transform."""

    spec: Spec
    scalars: Scalars


def call_transformed(call: Call) -> Any:
    spec, tensors, scalars = call
    if type(seed := tensors.get("seed")) is Seed:
        signed = (cast(int, seed.value) + 2**63) % 2**64 - 2**63
        tensors = tensors | {"seed": torch.full((1,), signed, device=tensors["q"].device)}
    spec = for_training(spec) if spec.operation == "forward" else spec
    return _apply(spec, scalars, *tensors.values())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _apply(spec: Spec, scalars: Scalars, *tensors: Any) -> Any:
    return _Transformed.apply(_Static(spec, scalars), *tensors)


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(static: _Static, *tensors: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(static.spec.inputs, tensors, strict=True))
        call = Call(static.spec, named, static.scalars)
        if is_intercepted(call.tensors):
            from .operators import call_opaque_operator

            return tuple(call_opaque_operator(call))
        return tuple(run(call))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        static, *tensors = inputs
        ctx.spec, ctx.scalars = spec, _ = static.spec, static.scalars
        if spec.operation == "merge":
            ctx.heads_first = spec.heads_first
            ctx.save_for_backward(*tensors)
        elif spec.operation == "forward":
            save_attention(ctx, dict(zip(spec.inputs, tensors, strict=True)), *output)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if ctx.spec.operation == "merge":
            return None, *merge_gradients(ctx, *gradients)
        if ctx.spec.operation != "forward":
            no_second_derivative()
        needs = zip(ctx.spec.inputs, ctx.needs_input_grad[1:], strict=True)
        wanted = tuple(name for name, is_needed in needs if is_needed)
        check_recordable(ctx.spec, wanted)
        tensors = backward_tensors(ctx, *gradients)
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        spec = backward_of(for_training(ctx.spec, wanted), "dlse" in tensors, is_deterministic)
        made = _apply(spec, ctx.scalars, *tensors.values())
        return None, *gradients_by_input(ctx, spec.results, made)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise TypeError("numba_fa has no forward mode; use torch.func.grad, vjp or jacrev")

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], static: _Static, *tensors: Tensor) -> Any:
        """Map a call: in one launch if it can be folded, and otherwise in a loop."""
        spec, scalars, size = static.spec, static.scalars, info.batch_size
        mapped, shared = {}, {}
        for name, x, axis in zip(spec.inputs, tensors, axes[1:], strict=True):
            if axis is None:
                shared[name] = x
            else:
                mapped[name] = x.movedim(axis, 0)

        # Errors name the shapes of one entry, which are those that the caller sees.
        entry = [_layout((shared | mapped)[name], name in mapped) for name in spec.inputs]
        layouts = check_call(spec, scalars, entry).layouts[len(entry) :]
        if not size:
            results = [tensors[0].new_empty(0, dtype=getattr(torch, x.dtype)) for x in layouts]
        elif folded := fold(spec, mapped, shared, torch.broadcast_to):
            results = _apply(folded[0], scalars, *folded[1])
        else:
            parts = zip(*(x.unbind() for x in mapped.values()), strict=True)
            entries = (shared | dict(zip(mapped, each, strict=True)) for each in parts)
            made = [_apply(spec, scalars, *map(each.get, spec.inputs)) for each in entries]
            results = [torch.stack(x) for x in zip(*made, strict=True)]
        shaped = [x.reshape(size, *one.shape) for x, one in zip(results, layouts, strict=True)]
        return tuple(shaped), (0,) * len(shaped)


def _layout(x: Tensor, is_mapped: bool) -> Layout:
    return layout_of((x.shape[is_mapped:], x.stride()[is_mapped:], False, x.dtype, HOST, 0))
