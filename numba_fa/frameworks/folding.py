"""Folds the axis that `vmap` maps into the batch, so that one launch does the work of a loop."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..engine.call import USER_FUNCTIONS
from ..spec.call import Spec
from ..spec.tensors import tensor_argument

_NEVER_COPIED = {"q", "k", "v", "k_cache", "v_cache"}
# Dropout depends on a sequence's place in the batch, and the other inputs cannot be stacked.
_UNFOLDABLE = {"seed", "cu_seqlens_q", "block_table", "block_summary"}


def fold(
    spec: Spec, mapped: dict[str, Any], shared: dict[str, Any], broadcast_to: Callable[..., Any]
) -> tuple[Spec, list[Any]] | None:
    """Return a spec and its arrays, whose results have the elements of the loop's, in their order.

    Return None if there is no such call, or if it would take copies of a large array.
    The `mapped` arrays have the mapped axis first.
    """
    if _tells_entries_apart(spec) or not _NEVER_COPIED.isdisjoint(shared):
        return None
    size = len(next(iter(mapped.values())))
    shapes = {name: x.shape[1:] for name, x in mapped.items()}
    shapes |= {name: x.shape for name, x in shared.items()}
    first = shapes[spec.inputs[0]]
    batch = first[0] if len(first) == 4 else 1

    arrays = []
    for name in spec.inputs:
        argument = tensor_argument(name)
        shape = (1,) * (len(argument.axes) - len(shapes[name])) + shapes[name]
        has_batch = argument.axes[:1] == ("batch",)
        serves_all = not has_batch or (argument.broadcasts and shape[0] == 1)
        if name in shared and serves_all and f"d{name}" not in spec.results:
            arrays.append(shared[name])
        elif has_batch and (not argument.broadcasts or (name in mapped and shape[0] == batch)):
            array = mapped[name].reshape(size, *shape) if name in mapped else shared[name]
            whole = broadcast_to(array, (size, batch, *shape[1:]))
            arrays.append(whole.reshape(size * batch, *shape[1:]))
        else:
            return None
    # Inputs of a single head have now gained a head axis in front of their tokens.
    return replace(spec, heads_first=True) if len(first) == 2 else spec, arrays


def _tells_entries_apart(spec: Spec) -> bool:
    """Return whether a sequence's result depends on its place in the batch, or on the others."""
    if spec.operation == "summary" or not _UNFOLDABLE.isdisjoint(spec.inputs):
        return True
    functions = {name: getattr(spec.features, name) for name in USER_FUNCTIONS}
    return any(x and x.uses(0 if name == "mask_mod" else 1) for name, x in functions.items())
