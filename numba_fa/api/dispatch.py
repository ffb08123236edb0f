"""Hands a public function's arguments to PyTorch, to JAX, or straight to the engine."""

from typing import Any, Literal

from ..arrays.library import TracedError
from ..engine.call import make_call
from ..engine.program import run_arguments
from ..frameworks.torch import needs_pytorch
from ..spec.call import Operation

Axes = Literal["bshd", "bhsd"]
Backend = Literal["auto", "cuda", "simulator"]


def dispatch(
    operation: Operation, tensors: dict[str, Any], options: dict[str, Any], stream: Any
) -> Any:
    """Return the arrays that the call makes. A framework's attention always includes the lse."""
    if needs_pytorch(tensors, options):
        from ..frameworks.torch.dispatch import call_pytorch

        return call_pytorch(operation, tensors, options, stream)
    try:
        return run_arguments(operation, tensors, options, stream)
    except TracedError:  # this is found while reading the arrays, which is quicker than asking
        from ..frameworks.jax.calls import call_jax
    return call_jax(make_call(operation, tensors, options, stream), stream)
