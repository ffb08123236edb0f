"""The parts of a backward pass that the `autograd.Function`s and the operators share."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NoReturn

import torch

from ...arrays.torch import no_gradient
from ...engine.call import check_differentiable
from ...spec.call import Spec
from ...spec.tensors import has_gradient


@lru_cache(maxsize=1024)
def check_recordable(spec: Spec, wanted: tuple[str, ...], refused: str | None = None) -> None:
    for name in wanted:
        if not has_gradient(spec.operation, spec.inputs, name):
            raise no_gradient(name)
    if refused:
        raise ValueError(
            f"{refused} was given, but autograd is recording this call, and would not know of it; "
            "leave it out"
        )
    check_differentiable(spec, wanted)


def no_second_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("numba_fa's gradients have no gradient of their own; use no double backward")


def save_attention(ctx: Any, tensors: dict[str, Any], out: Any, lse: Any) -> None:
    # The seed is kept apart, since a checkpoint recomputes what is saved, and may draw another.
    ctx.names, ctx.seed = tuple(tensors), tensors.get("seed")
    saved = tensors if ctx.seed is None else tensors | {"seed": None}
    ctx.save_for_backward(*saved.values(), out, lse)
    ctx.set_materialize_grads(False)


def backward_tensors(ctx: Any, dout: Any, dlse: Any) -> dict[str, Any]:
    """Return the inputs of the backward pass, in the order that `backward_of` gives them."""
    *saved, out, lse = ctx.saved_tensors
    tensors = dict(zip(ctx.names, saved, strict=True))
    if ctx.seed is not None:
        tensors["seed"] = ctx.seed
    dout = torch.zeros_like(out) if dout is None else dout
    if out.dtype != saved[0].dtype:  # the kernels take both in q's dtype
        dout, out = dout.to(saved[0].dtype), out.to(saved[0].dtype)
    tensors |= {"dout": dout, "out": out, "lse": lse}
    return tensors if dlse is None else tensors | {"dlse": dlse}


def gradients_by_input(ctx: Any, names: Sequence[str], gradients: Sequence[Any]) -> list[Any]:
    by_name = dict(zip(names, gradients, strict=True))
    return [by_name.get(f"d{name}") for name in ctx.names]


def merge_gradients(ctx: Any, dout: Any, dlse: Any) -> list[Any]:
    """A merge is a softmax over the parts' lses, applied to their outputs."""
    parts = ctx.saved_tensors
    outs, lses = torch.stack(parts[: len(parts) // 2]), torch.stack(parts[len(parts) // 2 :])
    real = torch.promote_types(outs.dtype, torch.float32)

    def other_order(x: Any) -> Any:
        """Turn the axes of an lse into those of an output's rows, or back."""
        return x.mT if dout.ndim == 3 or (dout.ndim == 4 and not ctx.heads_first) else x

    is_empty = lses.isinf()  # such a part's output may hold anything
    weights = lses.to(real).masked_fill(is_empty, -torch.inf).softmax(0).masked_fill(is_empty, 0)
    dweights = other_order((outs.to(real) * dout.to(real)).sum(-1)).masked_fill(is_empty, 0)
    dlses = weights * (dweights - (weights * dweights).sum(0) + dlse)
    douts = other_order(weights)[..., None] * dout
    return [*douts.to(outs.dtype).unbind(), *dlses.float().unbind()]
