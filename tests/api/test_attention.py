"""Layouts, the choice of a back end, and when a copy is made."""

import inspect
import warnings
from functools import partial

import numpy as np
import pytest

import numba_fa
from numba_fa import KernelConfig
from numba_fa.engine import backends
from numba_fa.engine.program import forget_programs
from numba_fa.runtime.availability import why_no_gpu

from ..gpus import GPUS
from ..support import assert_accurate, assert_same_bits, attend, random_qkv, small_config
from ..support.planning import plan_of


def test_heads_first(backend, kernel):
    q, k, v = random_qkv(5, 7, batch=2, heads=4, kv_heads=2, dim_v=8)
    options = {"causal": True, "return_lse": True, "config": small_config(kernel)}
    swapped = (np.ascontiguousarray(x.swapaxes(1, 2)) for x in (q, k, v))
    out, lse = attend(backend, *swapped, layout="bhsd", **options)
    assert out.flags.c_contiguous
    assert_accurate((out.swapaxes(1, 2), lse), q, k, v, causal=True)


def test_one_head_as_a_matrix(backend):
    q, k, v = random_qkv(5, 7, dim_v=8)
    out, lse = attend(backend, q[0, :, 0], k[0, :, 0], v[0, :, 0], return_lse=True)
    assert (out.shape, lse.shape) == ((5, 8), (5,))
    assert_accurate((out[None, :, None], lse[None, None]), q, k, v)


def test_inputs_are_not_changed(kernel):
    inputs = random_qkv(5, 7, dim=12)
    copies = [x.copy() for x in inputs]
    attend("simulator", *inputs, scale=-1, config=small_config(kernel))
    for x, copy in zip(inputs, copies, strict=True):
        assert_same_bits(x, copy)


def plan(q, k, v, kernel):
    call = partial(numba_fa.attention, q, k, v, return_lse=True, config=KernelConfig(kernel))
    return plan_of(call, GPUS["sm_90"])


def kernel_chosen(q, k, v):
    launches, _ = plan(q, k, v, None)
    (kernel,) = (x.config.kernel for x in launches if hasattr(x.config, "kernel"))
    return kernel


def copies_made(q, k, v, kernel):
    launches, scratch = plan(q, k, v, kernel)
    assert len(launches) == 1 + len(scratch)
    return len(scratch)


@pytest.mark.parametrize("dim", range(8, 257, 8))
def test_whole_chunks_are_read_in_place(kernel, dim):
    fused = np.zeros((2, 9, 3, 4, dim), np.float16)
    heads_first = np.zeros((2, 4, 9, dim), np.float16).swapaxes(1, 2)
    assert copies_made(fused[:, :, 0], heads_first, heads_first, kernel) == 0


def test_only_what_cannot_be_read_in_place_is_copied():
    x = np.zeros((2, 9, 4, 32), np.float16)
    good = x[..., :16]
    assert copies_made(x[..., 1:17], good, good, "mma") == 1
    assert copies_made(x[..., 1:17], good, good, "simple") == 0
    assert copies_made(good, x[..., ::2], good, "simple") == 1
    assert copies_made(good, good, x[..., :12], "mma") == 2  # V and the output


def test_what_the_tma_cannot_read_goes_to_mma_without_a_copy():
    x = np.zeros((2, 19, 4, 32), np.float16)
    assert kernel_chosen(x, x, x) == "wgmma"
    assert kernel_chosen(x, x, x[..., :12]) == "wgmma"  # copied either way
    for odd in x[:, ::-1], np.broadcast_to(x[:1], x.shape):
        assert kernel_chosen(x, odd, x) == "mma"
        assert (copies_made(x, odd, x, None), copies_made(x, odd, x, "wgmma")) == (0, 1)


@pytest.fixture
def cudasim(monkeypatch):
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    monkeypatch.setattr(backends, "_warned", [])
    forget_programs()


@pytest.mark.filterwarnings("ignore:numba_fa is running in its CPU simulator")
def test_auto_takes_many_small_heads_of_float32(cudasim):
    x = np.zeros((4, 32, 8, 16), np.float32)
    [launch], _ = plan_of(lambda backend: numba_fa.attention(x, x, x), GPUS["sm_90"])
    assert launch.config.kernel == "simple"


def test_auto_warns_once_that_it_simulates(cudasim):
    q, k, v = random_qkv(3, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        numba_fa.attention(q, k, v, backend="simulator")
        assert not caught
        for _ in range(2):
            assert_accurate(numba_fa.attention(q, k, v), q, k, v)
    (warning,) = caught
    assert "simulator" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (np.float16, (1, 4096, 8, 64)),
        (np.float32, (1, 512, 4, 64)),
        (np.float64, (1, 512, 1, 64)),
        (np.float16, (50_000, 1, 1, 1)),
    ],
)
def test_auto_refuses_to_simulate_for_long(cudasim, dtype, shape):
    x = np.zeros(shape, dtype)
    with pytest.raises(ValueError, match=r'simulates at most.*backend="simulator"'):
        numba_fa.attention(x, x, x)


def test_cuda_without_a_gpu_says_why():
    if why_no_gpu() is None:
        pytest.skip("needs a machine without a GPU")
    with pytest.raises(RuntimeError, match=r"cannot use a GPU: .*(driver|GPU|pip install)"):
        numba_fa.attention(*random_qkv(3, 3), backend="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [16, 5])
def test_host_arrays_go_to_the_gpu_and_back(dim):
    q, k, v = random_qkv(300, 4000, batch=2, heads=8, dim=dim)  # too large for the simulator
    assert_accurate(numba_fa.attention(q, k[:, ::-1], v[:, ::-1], return_lse=True), q, k, v)
    room = np.ones((2, 300, 8, 2 * dim), np.float16)
    numba_fa.attention(q, k, v, out=room[..., ::2])
    assert_accurate(room[..., ::2], q, k, v)
    assert (room[..., 1::2] == 1).all()
    assert not numba_fa.attention(q, k[:, :0], v[:, :0]).any()


@pytest.mark.gpu
def test_device_arrays_can_be_simulated(cupy):
    q, k, v = random_qkv(9, 20, dim=12)
    options = {"backend": "simulator", "config": small_config("mma")}
    out = numba_fa.attention(*(cupy.asarray(x)[:, ::-1] for x in (q, k, v)), **options)
    assert_same_bits(out.get(), numba_fa.attention(*(x[:, ::-1] for x in (q, k, v)), **options))


@pytest.mark.parametrize(
    "function", [numba_fa.attention, numba_fa.attention_varlen, numba_fa.attention_with_kvcache]
)
def test_every_keyword_is_looked_at(function):
    q, one, both = np.ones((1, 1, 1, 8), np.float16), np.ones(1, np.int32), np.arange(2)
    valid = {"q": q, "k": q, "v": q, "k_cache": +q, "v_cache": +q, "cache_seqlens": 0 * one}
    if function is numba_fa.attention_varlen:
        valid = dict.fromkeys("qkv", q[0]) | {"cu_seqlens_q": both, "cu_seqlens_k": both}
    valid["dropout"] = 0.5  # without which there is no use for a seed
    names = inspect.signature(function).parameters
    valid = {name: valid[name] for name in names if name in valid} | {"backend": "simulator"}
    function(**valid)
    for name in names:
        with pytest.raises((TypeError, ValueError), match=name):
            function(**valid | {name: object()})
