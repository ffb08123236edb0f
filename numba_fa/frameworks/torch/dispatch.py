"""Chooses between a plain launch, an `autograd.Function` and an operator."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ...arrays.library import Seed
from ...arrays.torch import has_tangent, has_transform, no_gradient, random_seed, refuse_transformed
from ...engine.call import check_differentiable, make_call
from ...engine.program import run
from ...spec.call import Operation, Spec
from ...spec.tensors import has_gradient
from . import outside_any_graph
from .autograd import call_with_autograd, is_intercepted
from .encoding import fits_a_graph, has_symbols, needing_gradients

Named = dict[str, Any]


def call_pytorch(operation: Operation, tensors: Named, options: Named, stream: Any) -> Any:
    # Only a tracer makes symbols, and it has a mode or tensors of its own.
    if not (torch.compiler.is_compiling() or (is_intercepted(tensors) and has_symbols(options))):
        return _call_eagerly(operation, tensors, options, stream)
    if stream is None and fits_a_graph(operation, tensors, options):
        from .operators import call_operator

        return call_operator(operation, tensors, options)  # the checks run inside it
    return outside_any_graph(_call_eagerly, operation, tensors, options, stream)


def _call_eagerly(operation: Operation, tensors: Named, options: Named, stream: Any) -> Any:
    call = make_call(operation, tensors, options, stream)
    spec, arrays, _ = call
    wanted = needing_gradients(arrays)
    refused = "stream" if stream is not None else "out" if "out" in spec.written else None
    has_operator = is_intercepted(arrays)
    if wanted and isinstance(arrays[spec.inputs[0]], torch.Tensor):
        if has_operator or has_transform() or forward_ad._current_level >= 0:
            _check_tensors(arrays)  # otherwise they are all plain
        _check_recordable(spec, wanted, refused)
    elif refused or not all(isinstance(x, (torch.Tensor, Seed)) for x in arrays.values()):
        return run(call, stream)  # no operator can take this, so it refuses to be traced

    if has_operator or (wanted and has_transform()):
        from .operators import call_opaque_operator, call_operator

        plain = {name: x.item() if isinstance(x, np.generic) else x for name, x in options.items()}
        if fits_a_graph(operation, tensors, plain):
            return call_operator(operation, tensors, plain)
        has_operator = True
    if type(seed := arrays.get("seed")) is Seed and seed.value is None:
        arrays["seed"] = random_seed(arrays["q"].device)  # the backward pass needs it too
    if has_operator:
        return call_opaque_operator(call)
    return call_with_autograd(call, wanted) if wanted else run(call)


def _check_tensors(arrays: Named) -> None:
    for name, array in arrays.items():
        if type(array) is Seed:
            continue
        if not isinstance(array, torch.Tensor):
            raise TypeError(
                f"{name} is a {type(array).__name__}, but autograd is recording this call; "
                "pass a tensor"
            )
        refuse_transformed(name, array)
        if has_tangent(array):
            raise no_gradient(name)


@lru_cache(maxsize=1024)
def _check_recordable(spec: Spec, wanted: tuple[str, ...], refused: str | None) -> None:
    for name in wanted:
        if not has_gradient(spec.operation, spec.inputs, name):
            raise no_gradient(name)
    if refused:
        raise ValueError(
            f"{refused} was given, but autograd is recording this call, and would not know of it; "
            "leave it out"
        )
    check_differentiable(spec)
