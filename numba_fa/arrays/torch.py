"""The adapter for PyTorch tensors, on a GPU or on the host."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _TorchDispatchModeKey
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad

from ..spec.layout import HOST, Description, Layout
from .library import Job, Library, Seed

_count_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
has_transform = torch._C._are_functorch_transforms_active
_TRACING_MODES = tuple(_TorchDispatchModeKey.__members__.values())  # fake, proxy and functional

_NO_OPERATOR = (
    "a call is a PyTorch operator only if all its arrays are tensors, and neither out nor stream "
    "is given"
)


def random_seed(device: Any) -> Any:
    """Draw a seed from the device's generator, so that it follows `torch.manual_seed`."""
    return torch.randint(2**63 - 1, (1,), device=device)


def has_tangent(tensor: Any) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def no_gradient(name: str) -> ValueError:
    return ValueError(
        f"{name} needs a gradient, which numba_fa has only for q, k, v, bias, sinks and captured "
        "tensors of attention and attention_varlen, and for merge_attention, in reverse mode and "
        f"on PyTorch tensors alone; call it under torch.no_grad(), or pass {name}.detach()"
    )


def refuse_transformed(name: str, tensor: Any) -> None:
    if not torch.compiler.is_compiling() and is_functorch_wrapped_tensor(tensor):
        raise TypeError(
            f"{name} is under a torch.func transform, where all arrays must be tensors, and out, "
            "stream and appending are refused; make the call outside"
        ) from None


def _has_pre_dispatch_mode() -> bool:
    """Detect a pre-dispatch tracer. It also has a function mode, which is quicker to test first."""
    return torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)


def has_dispatch_mode() -> bool:
    return _count_modes() > 0 or (_has_function_mode() and _has_pre_dispatch_mode())


def _refuse_dispatching_subclass(name: str, tensor: Any) -> None:
    """Refuse a tensor whose memory need not hold its values, unless it has passed the call on."""
    dispatches = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if dispatches and not torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, which has its own __torch_dispatch__, and "
            f"{_NO_OPERATOR}; pass a plain tensor"
        )


@lru_cache(maxsize=256)
def _empty_arguments(shape: tuple[int, ...], dtype: str) -> tuple[Any, ...]:
    """Return the shape, strides and dtype that `torch.empty` would give a tensor."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return shape, tuple(strides[::-1]), getattr(torch, dtype)


class Torch(Library):
    has_current_stream = True
    is_graph_aware = True

    def describe(self, array: Any, name: str, stream: int) -> tuple[int, Description, Any]:
        if (array.requires_grad and torch.is_grad_enabled()) or (
            forward_ad._current_level >= 0 and has_tangent(array)  # the level is quicker to test
        ):
            refuse_transformed(name, array)
            raise no_gradient(name)
        if type(array) is not Tensor:
            _refuse_dispatching_subclass(name, array)
        try:
            address, shape, strides = array.data_ptr(), array.shape, array.stride()
        except RuntimeError as error:
            refuse_transformed(name, array)
            raise TypeError(
                f"{name} has no strided memory ({error}); pass a dense tensor"
            ) from None
        if not (array.is_cuda or array.is_cpu):
            raise TypeError(f"{name} is on {array.device}; move it to a CUDA device or the CPU")
        if array.is_neg():
            raise TypeError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
        if not address and array.numel():
            refuse_transformed(name, array)
            raise TypeError(
                f"{name} is a {type(array).__name__} with no memory; pass a dense tensor"
            )
        description = shape, strides, False, array.dtype, array.get_device(), address % 16
        return address, description, array

    def as_foreign(self, array: Any) -> Library:
        self.check_call({}, None)
        return self

    def check_call(self, arrays: Mapping[str, Any], stream: Any) -> None:
        """Refuse to be traced: a trace would allocate the results, but not run the kernels."""
        if torch._C._is_tracing():
            raise ValueError("the call is being traced, and torch.jit.trace cannot record numba_fa")
        if (_has_function_mode() and _has_pre_dispatch_mode()) or (
            _count_modes() and any(map(torch._C._get_dispatch_mode, _TRACING_MODES))
        ):
            raise ValueError(
                "the call is under make_fx, torch.export or a FakeTensorMode, and "
                f"{_NO_OPERATOR}; make this call outside"
            )

    def empty(self, like: Any, layout: Layout) -> tuple[Any, int]:
        tensor = like.new_empty(layout.shape, dtype=getattr(torch, layout.dtype))
        try:
            return tensor, tensor.data_ptr()
        except RuntimeError:  # a transform wraps new tensors even where the inputs are constants
            refuse_transformed("the call", tensor)
            raise

    def run(self, job: Job, arrays: Sequence[Any], addresses: list[int], stream: int) -> list[Any]:
        """Where it can, this allocates as inductor's code does, without PyTorch's dispatcher."""
        device = arrays[0].get_device()
        is_current = device == HOST or device == torch._C._cuda_getDevice()
        if not is_current or type(arrays[0]) is not Tensor or has_transform():
            return super().run(job, arrays, addresses, stream)
        allocate, made = _empty_strided_cpu if device == HOST else _empty_strided_cuda, []
        for layout in job.new_arrays:
            made.append(tensor := allocate(*_empty_arguments(layout.shape, layout.dtype)))
            addresses.append(tensor.data_ptr())
        job.run(addresses, stream)
        return made

    def seed(self, like: Any, seed: Seed, device: int, stream: int) -> Any:
        if seed.value is None:
            return random_seed(like.device)
        return super().seed(like, seed, device, stream)

    def stream_of(self, array: Any) -> int | None:
        # The public way builds a Stream object, and takes as long as the launch itself.
        return torch._C._cuda_getCurrentRawStream(array.get_device()) if array.is_cuda else None

    def allocating_on(self, like: Any, stream: Any, handle: int) -> Any:
        if like.get_device() == HOST:
            return nullcontext()
        if handle == 0:
            return torch.cuda.stream(torch.cuda.default_stream(like.device))
        return torch.cuda.stream(torch.cuda.ExternalStream(handle, like.device))

    def note_written(self, array: Any) -> None:
        if not array.is_inference():  # so that autograd notices if it saved the old values
            torch.autograd.graph.increment_version(array)
