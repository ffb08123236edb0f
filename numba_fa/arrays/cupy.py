"""The adapter for CuPy arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import cupy
from cupy.cuda import get_current_stream
from cupy.cuda.runtime import getDevice

from ..spec.layout import Description, Layout, numpy_dtype
from .library import Library

_dtype = cache(numpy_dtype)


class CuPy(Library):
    has_current_stream = True

    def describe(self, array: Any, name: str, stream: int) -> tuple[int, Description, Any]:
        data = array.data
        description = array.shape, array.strides, True, array.dtype, data.device_id, data.ptr % 16
        return data.ptr, description, array

    def empty(self, like: Any, layout: Layout) -> tuple[Any, int]:
        if getDevice() != layout.device:
            with cupy.cuda.Device(layout.device):
                return self.empty(like, layout)
        array = cupy.ndarray(layout.shape, _dtype(layout.dtype))
        return array, array.data.ptr

    def stream_of(self, array: Any) -> int:
        return int(get_current_stream(array.data.device_id).ptr)

    def allocating_on(self, like: Any, stream: Any, handle: int) -> Any:
        return on_stream(like.data.device_id, handle)


@contextmanager
def on_stream(device: int, handle: int) -> Iterator[None]:
    """Make a stream current for CuPy, and let CuPy allocate while another library captures it."""
    from ..runtime.driver import relaxed_capture

    foreign = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    with cupy.cuda.Device(device), cupy.cuda.Stream.from_external(foreign), relaxed_capture():
        yield
