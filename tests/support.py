"""Inputs, a way to run them on either back end, and the accuracy rule."""

import ctypes

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import numba_fa
from numba_fa import KernelConfig, reference
from numba_fa._work import Launch, Work

bfloat16 = ml_dtypes.bfloat16


def random_qkv(
    queries, keys, *, batch=1, heads=1, kv_heads=None, dim=16, dim_v=None, dtype=np.float16, seed=0
):
    rng = np.random.default_rng(seed)
    kv_heads, dim_v = kv_heads or heads, dim_v or dim
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, dim_v)
    return [rng.standard_normal((batch, *shape)).astype(dtype) for shape in shapes]


def small_config(kernel):
    """Tiles so small that a problem which the simulator finishes quickly still takes several."""
    if kernel == "wgmma":
        return KernelConfig(kernel, block_q=128, block_k=16)
    return KernelConfig(kernel, block_q=32, block_k=16, warps=2)


def skip_unless_gpu_runs(kernel):
    from numba_fa.runtime._driver import describe_device

    gpu = describe_device(0)
    if not {"mma": gpu.capability >= (8, 0), "wgmma": gpu.capability == (9, 0)}.get(kernel, True):
        pytest.skip(f'"{kernel}" does not run on {gpu}')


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
        first = buffer.data + (low % 16 + host.ctypes.data - low)
        self.array = cupy.ndarray(host.shape, host.dtype, first, host.strides)

    def copy_back(self):
        self._host[:] = self._bytes.get()


def attend(backend, q, k, v, *, out=None, **options):
    """`attention` with NumPy arrays in and out. A GPU gets the same strides and alignment."""
    if backend == "simulator":
        return numba_fa.attention(q, k, v, out=out, backend=backend, **options)
    skip_unless_gpu_runs(getattr(options.get("config"), "kernel", None))
    inputs = [OnGpu(x).array for x in (q, k, v)]
    target = None if out is None else OnGpu(out)
    results = numba_fa.attention(*inputs, out=target and target.array, **options)
    results = list(results) if options.get("return_lse") else [results]
    if target:
        target.copy_back()
    results = [out if target and x is target.array else x.get() for x in results]
    return tuple(results) if options.get("return_lse") else results[0]


def run_kernel(backend, kernel, config, arguments, arrays, blocks=1):
    """Run any kernel on contiguous NumPy arrays, in place. Its pointers are numbers of `arrays`."""
    work = Work(
        (Launch(kernel, config, arguments, blocks),), tuple(range(x.nbytes) for x in arrays)
    )
    if backend == "simulator":
        from numba_fa.simulator._backend import prepare

        prepare(work)([x.ctypes.data for x in arrays], 0)
        return

    from numba_fa.runtime import _backend, _compile

    def compile_afresh(*args):  # the cache's key does not cover the sources of tests
        return _compile.compile_cubin(*args).cubin

    copies = [OnGpu(x) for x in arrays]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_backend, "get_cubin", compile_afresh)
        _backend.prepare(work, 0)([copy.array.data.ptr for copy in copies], 0)
    for copy in copies:
        copy.copy_back()


def textbook(q, k, v, scale=None, causal=False, window=None, softcap=None):
    """The plain formula, each step rounded to the inputs' dtype."""
    dtype = q.dtype
    wide = np.float64 if dtype == np.float64 else np.float32

    def rounded(x):
        return x.astype(dtype).astype(wide)

    q, k, v = (x.astype(wide).swapaxes(1, 2) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    with np.errstate(all="ignore"):
        scores = rounded(rounded(q @ k.swapaxes(2, 3)) * wide(scale))
        if softcap:
            scores = rounded(rounded(np.tanh(scores / wide(softcap))) * wide(softcap))
        diagonal = 0 if causal == "top_left" else keys - queries
        left, right = (queries + keys if x is None else min(x, 2**20) for x in window or [None] * 2)
        visible = np.tri(queries, keys, diagonal + (0 if causal else right), bool)
        visible &= ~np.tri(queries, keys, diagonal - left - 1, bool)
        scores = np.where(visible, scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        weights = rounded(np.nan_to_num(weights / weights.sum(-1, keepdims=True)))
    return rounded(weights @ v).swapaxes(1, 2)


def assert_accurate(result, q, k, v, **options):
    """At most twice the textbook formula's error, plus one unit in the last place of max |v|."""
    out, lse = result if isinstance(result, tuple) else (result, None)
    exact, exact_lse = reference.attention(q, k, v, return_lse=True, **options)
    assert out.dtype == q.dtype
    assert out.shape == exact.shape
    largest_v = np.abs(v.astype(np.float64)).max(initial=1e-4)
    last_place = float(ml_dtypes.finfo(q.dtype).eps) * 2 ** np.floor(np.log2(largest_v))
    if (
        q.dtype == np.float64
    ):  # the reference is no better than the kernel, so the rule says nothing
        allowed = 1e-13 * largest_v
    else:
        allowed = 2 * np.abs(textbook(q, k, v, **options) - exact).max(initial=0) + last_place
    assert np.abs(out.astype(np.float64) - exact).max(initial=0) <= allowed
    if lse is not None:
        assert lse.dtype == np.float32
        assert lse.shape == exact_lse.shape
        np.testing.assert_allclose(lse, exact_lse, rtol=1e-5, atol=2e-5)


def assert_same_bits(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    assert a.tobytes() == b.tobytes()
