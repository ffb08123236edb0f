"""Each library's arrays go in without a copy, and the result is of the same kind."""

import os
import subprocess
import sys

import numpy as np
import pytest

import numba_fa

from ..support import assert_accurate, bfloat16, random_qkv

DTYPES = [np.float16, bfloat16, np.float32]
gpu = pytest.mark.gpu


def to_torch(torch, x, backend):
    tensor = torch.from_numpy(x.astype(np.float32)).to(getattr(torch, x.dtype.name))
    return tensor.cuda() if backend == "cuda" else tensor


def from_torch(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return tensor.float().cpu().numpy().astype(bfloat16 if name == "bfloat16" else name)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyCudaArrayInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch(backend, torch, dtype):
    q, k, v = random_qkv(9, 12, heads=2, dtype=dtype)
    tensors = [to_torch(torch, x, backend).transpose(1, 2) for x in (q, k, v)]
    out, lse = numba_fa.attention(*tensors, layout="bhsd", return_lse=True, backend=backend)
    assert (type(out), out.device, lse.device) == (torch.Tensor, *[tensors[0].device] * 2)
    assert_accurate((from_torch(out.transpose(1, 2)), from_torch(lse)), q, k, v)


@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
def test_out_takes_no_part_in_autograd(backend, torch, name):
    q, k, v = random_qkv(3, 3)
    tensors = {
        n: to_torch(torch, x, backend) for n, x in {"q": q, "k": k, "v": v, "out": q}.items()
    }
    tensors[name] = torch.nn.Parameter(tensors[name])
    refusal = r"out needs a gradient.*torch\.no_grad" if name == "out" else "out was given"
    with pytest.raises(ValueError, match=refusal):
        numba_fa.attention(**tensors, backend=backend)
    with torch.no_grad():
        assert_accurate(from_torch(numba_fa.attention(**tensors, backend=backend)), q, k, v)


def test_a_tensor_with_a_tangent_is_refused(torch):
    x = torch.zeros(3, 8)
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(ValueError, match="k needs a gradient"),
    ):
        numba_fa.attention(x, torch.autograd.forward_ad.make_dual(x, x), x, backend="simulator")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_tracing_is_refused(torch):
    with pytest.raises(ValueError, match="being traced"):
        torch.jit.trace(
            lambda x: numba_fa.attention(x, x, x, backend="simulator"), torch.ones(3, 8)
        )


@pytest.mark.compiler
def test_numbas_simulated_device_arrays():
    program = """
import numba_fa, numpy
from numba import cuda
x = cuda.to_device(numpy.full((3, 8), 7, numpy.float32))
print(numba_fa.attention(x, x, x).copy_to_host().mean())
"""
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    assert float(subprocess.check_output([sys.executable, "-c", program], env=environment)) == 7


@gpu
def test_numbas_managed_arrays_are_device_arrays():
    from numba import cuda

    q, k, v = random_qkv(9, 12)
    managed = cuda.managed_array(k.shape, k.dtype)
    managed[...] = k
    out = numba_fa.attention(cuda.to_device(q), managed, cuda.to_device(v))
    assert_accurate(out.copy_to_host(), q, k, v)


def test_autograd_notices_a_write_to_out(torch):
    x, out, weight = torch.ones(3, 8), torch.ones(3, 8), torch.ones(3, 8, requires_grad=True)
    loss = (out * weight).sum()
    numba_fa.attention(x, x, x, out=out, backend="simulator")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_without_plain_memory_are_refused(torch):
    x = torch.ones(3, 8)
    for odd in x.to_sparse(), x.to("meta"), torch.complex(x, x).conj().imag:
        with pytest.raises(TypeError, match=r"^k (is|has)"):
            numba_fa.attention(x, odd, x, backend="simulator")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("keys", "dim"), [(12, 16), (12, 5), (0, 16)])
def test_jax(backend, jax, dtype, keys, dim):
    device = jax.devices("gpu" if backend == "cuda" else "cpu")[0]
    q, k, v = random_qkv(9, keys, dim=dim, dtype=dtype)
    results = numba_fa.attention(
        *jax.device_put([q, k, v], device), return_lse=True, backend=backend
    )
    assert all(isinstance(x, jax.Array) and x.devices() == {device} for x in results)
    assert_accurate(tuple(map(np.asarray, results)), q, k, v)


def test_what_jax_cannot_do_is_refused(jax):
    x = jax.numpy.zeros((3, 8))
    with pytest.raises(TypeError, match="q is being traced"):
        jax.jit(numba_fa.autotune)(x, x, x)
    with pytest.raises(ValueError, match="out was given"):
        numba_fa.attention(x, x, x, out=x + 1)
    with pytest.raises(ValueError, match="stream was given"):
        numba_fa.attention(x, x, x, stream=0)
    with pytest.raises(TypeError, match="convert k"):
        numba_fa.attention(x, np.asarray(x), x)


@gpu
@pytest.mark.parametrize("dtype", [*DTYPES, np.float64])
def test_cupy(cupy, dtype):
    q, k, v = random_qkv(9, 12, heads=2, dtype=dtype)
    out = numba_fa.attention(*map(cupy.asarray, (q, k, v)))
    assert type(out) is cupy.ndarray
    assert_accurate(out.get(), q, k, v)


@gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("queries", "dim"), [(9, 16), (9, 5), (0, 16)])
def test_numba(dtype, queries, dim):
    from numba import cuda

    q, k, v = random_qkv(queries, 12, dim=dim, dtype=dtype)
    bits = f"u{q.itemsize}"  # Numba holds bfloat16, but cannot copy it
    arrays = [cuda.to_device(x.view(bits)).view(dtype) for x in (q, k, v)]
    out, lse = numba_fa.attention(*arrays, return_lse=True)
    assert out.dtype == dtype
    assert_accurate((out.view(bits).copy_to_host().view(dtype), lse.copy_to_host()), q, k, v)


@gpu
@pytest.mark.parametrize("wrapper", [OnlyDLPack, OnlyCudaArrayInterface])
def test_device_protocols(cupy, wrapper):
    q, k, v = random_qkv(9, 12, heads=2)
    arrays = [wrapper(cupy.asarray(x.swapaxes(1, 2).copy()).swapaxes(1, 2)) for x in (q, k, v)]
    assert_accurate(numba_fa.attention(*arrays).get(), q, k, v)
    out = cupy.zeros(q.shape, q.dtype)
    numba_fa.attention(*arrays, out=wrapper(out))
    assert_accurate(out.get(), q, k, v)


def test_dlpack_on_the_host():
    q, k, v = random_qkv(9, 12)
    assert_accurate(numba_fa.attention(*map(OnlyDLPack, (q, k, v)), backend="simulator"), q, k, v)


@gpu
def test_libraries_mix_in_bfloat16(cupy, torch, jax):
    q, k, v = random_qkv(9, 12, dtype=bfloat16)
    out = numba_fa.attention(to_torch(torch, q, "cuda"), cupy.asarray(k), jax.numpy.asarray(v))
    assert_accurate(from_torch(out), q, k, v)


@gpu
def test_host_and_device_arrays_do_not_mix(cupy):
    q, k, v = random_qkv(3, 3)
    with pytest.raises(ValueError, match="q is on GPU 0, k is on the host"):
        numba_fa.attention(cupy.asarray(q), k, cupy.asarray(v))


@gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_only_the_results_are_allocated(request, library):
    module = request.getfixturevalue(library)
    inputs = random_qkv(128, 128, heads=4, dim=64, dtype=bfloat16)
    if library == "cupy":
        arrays, pool = list(map(module.asarray, inputs)), module.cuda.MemoryPool()
        with module.cuda.using_allocator(pool.malloc):
            results = numba_fa.attention(*arrays, return_lse=True)
        allocated = pool.total_bytes()
    else:
        arrays = [to_torch(module, x, "cuda") for x in inputs]
        before = module.cuda.memory_stats()["requested_bytes.all.allocated"]
        results = numba_fa.attention(*arrays, return_lse=True)
        allocated = module.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    assert allocated == sum(x.nbytes for x in results)
