"""Makes a compiled append write to the right place when the caches are views."""

from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._guards import TracingContext
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor


def guard_offsets(cache: Any) -> None:
    """Have Dynamo compile again if interleaved inputs that hold the cache move in their storage.

    PyTorch builds their offsets into the graph without a guard, so that the graph for one layer
    of a pool would write to that layer for every other.
    """

    def while_tracing(context: Any) -> None:
        fake = context.get_local("cache").as_fake()
        inputs = [
            x
            for x in TracingContext.get().fake_mode.shape_env.tracked_fakes
            if isinstance(x.fake, torch.Tensor)
            and torch._C._is_alias_of(x.fake, fake)
            and isinstance(x.fake.storage_offset(), int)
        ]
        for i in compute_overlapping_tensors([x.fake for x in inputs]):
            offset = TensorPropertySource(inputs[i].source, TensorProperty.STORAGE_OFFSET)
            install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))

    comptime(while_tracing)


def caches_of(written: list[Any], _: Any, k_view: list[int], v_view: list[int]) -> list[Any]:
    """Return the caches that a call appends to. `write_to_bases` makes the views."""
    return [_view_of(written[0], *k_view), _view_of(written[-1], *v_view)] if k_view else written


def _view_of(base: Any, negated_offset: int, *axes: int) -> Any:
    rank = len(axes) // 2
    return base.as_strided(axes[:rank], axes[rank:], base.storage_offset() - negated_offset)


def write_to_bases(mode: Any, operator: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    """Give a compiler the caches' bases to write to, and their places in those as numbers.

    PyTorch 2.8 to 2.13 rebuild a written view from its base, and can silently misplace it: a
    symbolic offset becomes 0, or the base's own offset counts twice.
    """
    *others, caches, _, k_view, _ = arguments
    if caches and not k_view and all(isinstance(x, FunctionalTensor) for x in caches):
        bases = [x if get_base(x) is None else get_base(x) for x in caches]
        # Negated, since Inductor takes a number that comes straight from storage_offset() for 0.
        views = [
            [base.storage_offset() - x.storage_offset(), *x.shape, *x.stride()]
            for x, base in zip(caches, bases, strict=True)
        ]
        bases = bases[:1] if bases[0] is bases[1] else bases
        if len({x.from_functional().untyped_storage() for x in bases}) < len(bases):
            # Inductor would copy the second of two inputs in one storage, but not one that
            # another operator has written to.
            with mode:
                _prepare_cache(bases[1:], bases[1:])
        arguments = (*others, bases, bases, *views)
    return mode.__torch_dispatch__(operator, types, arguments, keywords)


def refill_copies(written: list[torch.Tensor], originals: list[torch.Tensor]) -> None:
    """Where a compiler has a copy written in a base's place, it may have copied the wrong part."""
    for tensor, original in zip(written, originals, strict=False):
        if tensor.data_ptr() != original.data_ptr():
            tensor.copy_(original)


_prepare_cache = torch.library.custom_op(
    "numba_fa::prepare_cache", refill_copies, mutates_args=["written"]
)
