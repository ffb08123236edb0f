"""Chooses between a plain launch, an `autograd.Function` and an operator."""

from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ...arrays.library import Seed
from ...arrays.torch import has_tangent, has_transform, no_gradient, random_seed, refuse_transformed
from ...engine.call import make_call
from ...engine.program import run
from ...spec.call import Call, Operation
from . import is_dtensor, outside_any_graph
from .autograd import call_with_autograd, is_intercepted
from .encoding import fits_a_graph, has_symbols, needing_gradients
from .gradients import check_recordable

Named = dict[str, Any]


def call_pytorch(operation: Operation, tensors: Named, options: Named, stream: Any) -> Any:
    is_compiling = torch.compiler.is_compiling()
    is_unusual = is_compiling or is_intercepted(tensors)
    if is_unusual and any(is_dtensor(x) for x in tensors.values()):
        from .dtensors import call_on_shards

        return call_on_shards(call_pytorch, operation, tensors, options, stream)
    # Only a tracer makes symbols, and it has a mode or tensors of its own.
    if not (is_compiling or (is_unusual and has_symbols(options))):
        return _call_eagerly(operation, tensors, options, stream)
    if stream is None and not has_transform() and fits_a_graph(operation, tensors, options):
        from .operators import call_operator

        return call_operator(operation, tensors, options)  # the checks run inside it
    return outside_any_graph(_call_eagerly)(operation, tensors, options, stream)


def _call_eagerly(operation: Operation, tensors: Named, options: Named, stream: Any) -> Any:
    call = make_call(operation, tensors, options, stream)
    spec, arrays, _ = call
    if has_transform() and stream is None and not spec.written and _are_tensors(arrays):
        from .transforms import call_transformed

        return call_transformed(_with_seed(call))
    wanted = needing_gradients(arrays)
    refused = "stream" if stream is not None else "out" if "out" in spec.written else None
    has_operator = is_intercepted(arrays)
    if wanted and isinstance(arrays[spec.inputs[0]], torch.Tensor):
        if has_operator or has_transform() or forward_ad._current_level >= 0:
            _check_tensors(arrays)  # otherwise they are all plain
        check_recordable(spec, wanted, refused)
    elif refused or not _are_tensors(arrays):
        return run(call, stream)  # no operator can take this, so it refuses to be traced

    if has_operator:
        from .operators import call_opaque_operator, call_operator

        plain = {name: x.item() if isinstance(x, np.generic) else x for name, x in options.items()}
        if fits_a_graph(operation, tensors, plain):
            return call_operator(operation, tensors, plain)
        return call_opaque_operator(_with_seed(call))
    return call_with_autograd(_with_seed(call), wanted) if wanted else run(call)


def _are_tensors(arrays: Named) -> bool:
    return all(isinstance(x, (torch.Tensor, Seed)) for x in arrays.values())


def _with_seed(call: Call) -> Call:
    """Draw any new seed here, since the backward pass needs it too."""
    if type(seed := call.tensors.get("seed")) is Seed and seed.value is None:
        call.tensors["seed"] = random_seed(call.tensors["q"].device)
    return call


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
