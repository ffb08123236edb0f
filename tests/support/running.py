"""Runs NumPy inputs on either back end."""

import ctypes
import gc

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import numba_fa
from numba_fa._work import Launch, Work


def skip_unless_gpu_runs(kernel):
    from numba_fa.runtime._driver import describe_device

    gpu = describe_device(0)
    if not {"mma": gpu.capability >= (8, 0), "wgmma": gpu.capability == (9, 0)}.get(kernel, True):
        pytest.skip(f'"{kernel}" does not run on {gpu}')


def capture_into(graph, stream=None):
    """Strict about this thread alone. JAX, once used, spoils a global capture every 5 s."""
    import torch

    gc.collect()  # freeing an earlier test's graph would spoil this capture
    return torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")


class OnGpu:
    """A CuPy copy of a NumPy view and all that lies between its elements, aligned like it."""

    def __init__(self, host):
        cupy = pytest.importorskip("cupy")
        low, high = byte_bounds(host) if host.size else (host.ctypes.data,) * 2
        self._host = np.ctypeslib.as_array((ctypes.c_uint8 * (high - low)).from_address(low))
        self._keep = host
        buffer = cupy.empty(high - low + 16, np.uint8)
        self._bytes = buffer[low % 16 :][: high - low]
        self._bytes.set(self._host)
        self._origin = buffer.data + low % 16, low
        self._ndarray = cupy.ndarray
        self.array = self.view(host)

    def view(self, part):
        """The counterpart of any NumPy view of the same bytes."""
        start, low = self._origin
        return self._ndarray(part.shape, part.dtype, start + (part.ctypes.data - low), part.strides)

    def copy_back(self):
        self._host[:] = self._bytes.get()


class Capturing:
    """The mod that `make(*arrays)` returns, once the arrays are on the device that runs it."""

    def __init__(self, make, *arrays):
        self.make, self.arrays = make, arrays
        self.on_host = make(*arrays)


def to_backend(backend, x):
    """An argument as `backend` needs it. A GPU gets the same strides and alignment."""
    if isinstance(x, Capturing):
        return x.make(*to_backend(backend, x.arrays))
    if isinstance(x, list | tuple):
        return type(x)(to_backend(backend, item) for item in x)
    if isinstance(x, dict):
        return {name: to_backend(backend, item) for name, item in x.items()}
    return OnGpu(x).array if backend == "cuda" and isinstance(x, np.ndarray) else x


def to_host(x):
    if isinstance(x, tuple):
        return tuple(map(to_host, x))
    return x if isinstance(x, np.ndarray) else x.get()


def attend(backend, q, k, v, **options):
    """`attention` with NumPy arrays in and out."""
    return _call(numba_fa.attention, backend, (q, k, v), options)


def attend_varlen(backend, *arrays, **options):
    return _call(numba_fa.attention_varlen, backend, arrays, options)


def attend_with_kvcache(backend, **arguments):
    return _call(numba_fa.attention_with_kvcache, backend, (), arguments)


def differentiate(backend, *arrays, **options):
    return _call(numba_fa.attention_backward, backend, arrays, options)


def merge(backend, outs, lses, **options):
    return _call(numba_fa.merge_attention, backend, (outs, lses), options)


def _call(function, backend, arrays, options):
    if backend == "simulator":
        return function(
            *to_backend(backend, arrays), **to_backend(backend, options), backend=backend
        )
    skip_unless_gpu_runs(getattr(options.get("config"), "kernel", None))
    # What a call may write goes there and back with its whole buffer, so stray writes show.
    buffers, written = {}, {}
    for name in "out", "k_cache", "v_cache":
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

    def fetch(x):
        return options["out"] if x is written.get("out") else x.get()

    return tuple(map(fetch, results)) if isinstance(results, tuple) else fetch(results)


def run_kernel(backend, kernel, config, arguments, arrays, blocks=1):
    """Run any kernel on contiguous NumPy arrays, in place. Its pointers are numbers of `arrays`."""
    work = Work(
        (Launch(kernel, config, arguments, blocks),), tuple(range(x.nbytes) for x in arrays)
    )
    if backend == "simulator":
        from numba_fa.simulator._backend import prepare

        prepare(work)([x.ctypes.data for x in arrays], 0)
        return

    from numba_fa.runtime import _backend, _compile, _modules

    def compile_afresh(*args):  # the cache's key does not cover the sources of tests
        return _compile.compile_cubin(*args).cubin

    copies = [OnGpu(x) for x in arrays]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_modules, "get_cubin", compile_afresh)
        _backend.prepare(work, 0)([copy.array.data.ptr for copy in copies], 0)
    for copy in copies:
        copy.copy_back()
