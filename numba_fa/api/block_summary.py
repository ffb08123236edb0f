"""`numba_fa.block_summary`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..arrays.operands import shape_of
from ..engine.call import SummarisedFunction, is_float64
from ..engine.captures import capture_function
from ..frameworks.torch import detached, outside_any_graph
from .dispatch import Axes, Backend, dispatch

MaskMod = Callable[[int, int, int, int], Any]


@dataclass(frozen=True, eq=False)
class BlockSummary:
    """A snapshot of a mask, and in which blocks of the scores it hides everything, or nothing.

    `numba_fa.block_summary` makes one. Later writes to `mask`, or to an array that `mask_mod`
    reads, do not change it.
    """

    mask: Any = field(repr=False)
    mask_mod: MaskMod | None
    _tensors: dict[str, Any] = field(repr=False)  # the summary's words, and the copies
    _options: dict[str, Any] = field(repr=False)  # what a call is checked against


def block_summary(
    q: Any,
    k: Any,
    *,
    mask: Any = None,
    mask_mod: MaskMod | None = None,
    layout: Axes = "bshd",
    stream: Any = None,
    backend: Backend = "auto",
) -> BlockSummary:
    """Find once which blocks a mask hides, for all the calls of `attention` that share it.

    The arguments are those of `attention`. Of q and k, only the shapes and the device matter.
    """
    if mask is None and mask_mod is None:
        raise ValueError("mask and mask_mod are both None; pass one of them, or both")
    tensors = {"q": detached(q), "k": detached(k)} | ({} if mask is None else {"mask": mask})
    options = {"layout": layout, "mask_mod": mask_mod, "backend": backend}
    results = dispatch("summary", tensors, options, stream)

    q_shape, k_shape, axis = shape_of(q, stream), shape_of(k, stream), 2 if layout == "bhsd" else 1
    if len(q_shape) == 2:
        checks: dict[str, Any] = {"summary_shape": (1, 1, q_shape[0], k_shape[0])}
    else:
        checks = {"summary_shape": (q_shape[0], q_shape[3 - axis], q_shape[axis], k_shape[axis])}
    names = ["block_summary", *list(tensors)[2:]]
    if mask_mod is not None:
        function = outside_any_graph(_summarised_function)(mask_mod, q, stream)
        checks |= {"mask_mod": mask_mod, "summarised_function": function}
        names += function.arrays
    return BlockSummary(mask, mask_mod, dict(zip(names, results, strict=True)), checks)


def _summarised_function(mask_mod: MaskMod, q: Any, stream: Any) -> SummarisedFunction:
    snapshot, arrays = capture_function("mask_mod", mask_mod, q)
    shapes = tuple((name, shape_of(array, stream)) for name, array in arrays.items())
    return SummarisedFunction(snapshot, is_float64(q, stream), arrays, shapes)


def add_summary(tensors: dict[str, Any], options: dict[str, Any], summary: Any) -> None:
    """Put a summary's own mask and arrays in the place of those that a call was given."""
    if not isinstance(summary, BlockSummary):
        raise TypeError(
            f"block_summary is a {type(summary).__name__}; pass what numba_fa.block_summary returns"
        )
    for name, given in ("mask", tensors.pop("mask", None)), ("mask_mod", options.get("mask_mod")):
        if given is not None and given is not getattr(summary, name):
            raise ValueError(
                f"{name} is not the one that block_summary was made of; leave it out, since a "
                "summary brings its own"
            )
    tensors.update(summary._tensors)
    options.update(summary._options)
