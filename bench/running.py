"""Calls numba_fa with NumPy arrays on either back end, for the fuzzer and the tests."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from numba_fa.reference.inputs import Array

WRITTEN = "out", "k_cache", "v_cache"


class OnGpu:
    """A CuPy copy of a NumPy view, with the same alignment and the bytes between its elements."""

    def __init__(self, host: Array) -> None:
        import cupy

        low, high = byte_bounds(host) if host.size else (host.ctypes.data,) * 2
        self._host = np.ctypeslib.as_array((ctypes.c_uint8 * (high - low)).from_address(low))
        self._keep = host
        buffer = cupy.empty(high - low + 16, np.uint8)
        self._bytes = buffer[low % 16 :][: high - low]
        self._bytes.set(self._host)
        self._origin = buffer.data + low % 16, low
        self._ndarray = cupy.ndarray
        self.array = self.view(host)

    def view(self, part: Array) -> Any:
        """Return the GPU counterpart of any NumPy view of the same bytes."""
        start, low = self._origin
        return self._ndarray(part.shape, part.dtype, start + (part.ctypes.data - low), part.strides)

    def starts_with(self, part: Array) -> bool:
        """Return whether `part` is the first columns of the array, and not all of them."""
        whole = self._keep
        is_alike = (part.ctypes.data, part.strides) == (whole.ctypes.data, whole.strides)
        return is_alike and part.shape[:-1] == whole.shape[:-1] and part.shape < whole.shape

    def copy_back(self) -> None:
        self._host[:] = self._bytes.get()


class Capturing:
    """A mod that captures arrays. `make(*arrays)` builds it once they are on the right device."""

    def __init__(self, make: Callable[..., Any], *arrays: Array) -> None:
        self.make, self.arrays = make, arrays
        self.on_host = make(*arrays)


def to_backend(backend: str, x: Any, copies: list[OnGpu] | None = None) -> Any:
    """Return an argument as `backend` needs it. A GPU copy has the same strides and alignment.

    An array that is the first columns of an earlier one becomes a view of that one's copy.
    """
    copies = [] if copies is None else copies
    if isinstance(x, Capturing):
        return x.make(*to_backend(backend, x.arrays))
    if isinstance(x, list | tuple):
        return type(x)(to_backend(backend, item, copies) for item in x)
    if isinstance(x, dict):
        return {name: to_backend(backend, item, copies) for name, item in x.items()}
    if backend != "cuda" or not isinstance(x, np.ndarray):
        return x
    if earlier := next((copy for copy in copies if copy.starts_with(x)), None):
        return earlier.view(x)
    copies.append(OnGpu(x))
    return copies[-1].array


def on_host(options: dict[str, Any]) -> dict[str, Any]:
    return {name: x.on_host if isinstance(x, Capturing) else x for name, x in options.items()}


def call(
    function: Callable[..., Any], backend: str, arrays: Sequence[Any], options: dict[str, Any]
) -> Any:
    """Call a public function with NumPy arrays in and out."""
    if backend == "simulator":
        return function(
            *to_backend(backend, arrays), **to_backend(backend, options), backend=backend
        )
    # An array that the call may write is copied with its whole buffer, so stray writes show.
    buffers, written = {}, {}
    for name in WRITTEN:
        if isinstance(x := options.get(name), np.ndarray):
            owner = x.base if isinstance(x.base, np.ndarray) else x
            if id(owner) not in buffers:
                buffers[id(owner)] = OnGpu(owner)
            written[name] = buffers[id(owner)].view(x)
    others = {name: x for name, x in options.items() if name not in written}
    try:
        results = function(*to_backend(backend, arrays), **to_backend(backend, others), **written)
    finally:
        for buffer in buffers.values():
            buffer.copy_back()

    def fetch(x: Any) -> Any:
        return options["out"] if x is written.get("out") else x.get()

    return tuple(map(fetch, results)) if isinstance(results, tuple) else fetch(results)
