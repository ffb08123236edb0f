"""Says along which axes a call can be cut into parts that need nothing of one another."""

from collections.abc import Container

from ..spec.tensors import TENSORS, tensor_argument

BATCH, HEADS = "batch", "heads"

Roles = tuple[str | None, ...]
"""For each axis of an array, `BATCH`, `HEADS`, or None if every part needs all of it."""

_ROLES = {"batch": BATCH, "heads": HEADS, "heads_kv": HEADS}


def roles_of(name: str, shape: tuple[int, ...], heads_first: bool) -> Roles:
    """Return the roles of an input's or a result's axes. One of size 1 serves all parts."""
    argument = tensor_argument(name if name in TENSORS else name.removeprefix("d"))
    axes = argument.axes
    if argument.has_head_dim and len(shape) == 2:
        return None, None
    if argument.has_head_dim and len(shape) == 4 and heads_first:
        axes = axes[0], axes[2], axes[1], axes[3]
    pairs = zip(axes[::-1], shape[::-1], strict=False)
    roles = [None if size == 1 else _ROLES.get(str(axis)) for axis, size in pairs]
    return (None,) * (len(shape) - len(roles)) + tuple(roles[::-1])


def why_not_split(role: str | None, inputs: Container[str], has_functions: bool) -> str | None:
    """Return why a call cannot be cut along an axis of its first array, or None if it can."""
    if role is None:
        return "a call can be cut only by batch or by head"
    if has_functions or "block_summary" in inputs:
        return "score_mod, mask_mod and block_summary count batches and heads in the whole arrays"
    if role == BATCH and "block_table" in inputs:
        return "all sequences share a paged cache"
    return None
