"""Puts a function in the place of PyTorch's SDPA, inside PyTorch's dispatcher.

A kernel registered there gets every call, however the caller imported the function. Unlike a
`TorchFunctionMode`, it costs other operators nothing, and sees inside `nn.MultiheadAttention`.
"""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch

from ..arrays.torch import has_dispatch_mode, has_transform
from ..runtime.faults import EarlierCallError

_SDPA = torch.ops.aten.scaled_dot_product_attention.default

_lock = threading.Lock()
_active: list["SdpaPatch"] = []
_undo = ExitStack()


class SdpaPatch:
    """The context of `patch_sdpa`. Such contexts may nest, and each counts the calls inside it."""

    def __init__(self, attend: Callable[..., Any]) -> None:
        self._attend = attend
        self.numba_fa = 0
        self.reasons = Counter[str]()  # of the calls that stayed with PyTorch

    @property
    def pytorch(self) -> int:
        return self.reasons.total()

    def __enter__(self) -> Self:
        with _lock:
            if not _active:
                _register(self._attend)
            _active.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            _active.remove(self)
            if not _active:
                _undo.close()

    def __repr__(self) -> str:
        return f"<{self.numba_fa} calls of SDPA ran in numba_fa, and {self.pytorch} in PyTorch>"


def _register(attend: Callable[..., Any]) -> None:
    def kernel(*arguments: Any, **keywords: Any) -> Any:
        if (reason := _why_not(arguments[0])) is None:
            try:
                out = attend(*arguments, **keywords)
            except EarlierCallError:
                raise
            except (TypeError, ValueError) as error:  # these come before anything is launched
                reason = str(error)
        with _lock:
            for patch in _active:
                patch.numba_fa += reason is None
                patch.reasons.update([reason] if reason else [])
        if reason is None:
            return out
        return _SDPA._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments, **keywords)

    library = torch.library.Library("aten", "IMPL")
    _undo.callback(library._destroy)
    device = "CUDA" if torch.cuda.is_available() else "CPU"
    for key in f"Autograd{device}", device:  # inference mode skips the first
        library.impl(_SDPA, kernel, key)

    # The fused path of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` goes around SDPA.
    _undo.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)


def _why_not(query: Any) -> str | None:
    """Say why a call is left to PyTorch before it is even tried."""
    # A trace would outlive the context, and PyTorch's caches on disk would not know of the patch.
    if torch._C._is_tracing() or (has_dispatch_mode() and type(query) is not torch.Tensor):
        return "the call is being traced"
    if has_transform():
        return "the call is under a torch.func transform, and may need a second derivative"
    flags = torch.backends.cuda
    if not any(
        x()
        for x in (flags.flash_sdp_enabled, flags.mem_efficient_sdp_enabled, flags.cudnn_sdp_enabled)
    ):
        return "sdpa_kernel asks for the math back end"
    return None
