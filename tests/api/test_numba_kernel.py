import numpy as np
import pytest

import numba_fa
from numba_fa import KernelConfig

from ..support import assert_accurate, random_qkv


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*Grid size")
def test_launch_and_inspect(kernel):
    from numba import cuda

    q, k, v = random_qkv(100, 150, heads=2, dim=128)  # "mma" needs more than 48 KB for this
    arrays = [cuda.to_device(x) for x in (q, k, v)]
    made = numba_fa.numba_kernel(*arrays, causal=True, return_lse=True, config=KernelConfig(kernel))

    stream = cuda.stream()
    made.dispatcher[made.blocks, made.threads, stream, made.shared_bytes](*made.arguments)
    stream.synchronize()

    assert_accurate((made.out.copy_to_host(), made.lse.copy_to_host()), q, k, v, causal=True)
    assert isinstance(made.dispatcher, cuda.dispatcher.CUDADispatcher)
    assert made.dispatcher.py_func.__name__ == "attention_forward"
    assert 0 < made.dispatcher.get_regs_per_thread() <= 255
    assert made.config.kernel == kernel
    again = numba_fa.numba_kernel(*arrays, causal=True, out=made.out, config=made.config)
    assert again.dispatcher is made.dispatcher
    assert (again.out, again.lse) == (made.out, None)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*Grid size")
def test_takes_masks_and_functions(cupy):
    host = random_qkv(3, 700, heads=2)
    shown, table = np.arange(700) % 300 < 40, np.float32([1, -2])
    arrays, on_gpu = [cupy.asarray(x) for x in host], cupy.asarray(table)
    made = numba_fa.numba_kernel(
        *arrays,
        block_summary=numba_fa.block_summary(*arrays[:2], mask=cupy.asarray(shown)),
        score_mod=lambda s, b, h, i, j: s * on_gpu[h],
    )
    made.dispatcher[made.blocks, made.threads, 0, made.shared_bytes](*made.arguments)
    assert_accurate(made.out.get(), *host, mask=shown, score_mod=lambda s, b, h, i, j: s * table[h])


@pytest.mark.gpu
def test_a_long_call_with_a_window_is_one_launch(cupy):
    q = cupy.zeros((1, 8192, 32, 128), np.float16)
    assert numba_fa.numba_kernel(q, q, q, causal=True, window=(2048, 0)).out.shape == q.shape


@pytest.mark.gpu
def test_refuses_arrays_that_need_a_copy(cupy):
    x = cupy.zeros((1, 4, 1, 32), np.float16)[..., ::2]
    with pytest.raises(ValueError, match="in place"):
        numba_fa.numba_kernel(x, x, x)


def test_refuses_host_arrays():
    with pytest.raises(TypeError, match="on a GPU"):
        numba_fa.numba_kernel(*random_qkv(3, 3))
