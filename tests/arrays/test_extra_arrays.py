"""Masks, lengths, caches and captured arrays come from any library, as q, k and v do."""

import numpy as np
import pytest

import numba_fa

from ..kernels.test_mods import from_a_closure
from ..support import (
    assert_accurate,
    assert_accurate_varlen,
    assert_accurate_with_kvcache,
    assert_same_bits,
    int32,
    random_cache,
    random_floats,
    random_mask,
    random_qkv,
    random_varlen,
    small_config,
    to_backend,
    to_host,
)

MMA = small_config("mma")


class Library:
    def __init__(self, request, name, backend):
        self.name, self.backend = name, backend
        self.module = request.getfixturevalue(name)

    def put(self, x):
        if self.name == "torch":
            return self.module.tensor(x, device="cuda" if self.backend == "cuda" else "cpu")
        if self.name == "jax":
            device = self.module.devices("gpu" if self.backend == "cuda" else "cpu")[0]
            return self.module.device_put(x, device)
        return self.module.asarray(x)

    def put_all(self, arrays):
        return {name: self.put(x) for name, x in arrays.items()}

    def get(self, x):
        assert isinstance(x, type(self.put(np.zeros(1, np.float32))))
        return (
            x.get() if self.name == "cupy" else np.asarray(x.cpu() if self.name == "torch" else x)
        )


@pytest.fixture(params=["torch", "jax", "cupy"])
def library(request, backend):
    if (request.param, backend) == ("cupy", "simulator"):
        pytest.skip("CuPy has no host arrays")
    return Library(request, request.param, backend)


@pytest.mark.parametrize("same_as_q", [True, False])
def test_every_array_of_attention(backend, library, same_as_q):
    q, k, v = random_qkv(19, 21, heads=2, dim=8)
    per_key = random_floats(21, seed=1)
    extras = {
        "key_range": int32([[2, 20]]),
        "mask": random_mask(19, 21),
        "bias": random_floats(2, 1, 21),
        "alibi_slopes": np.float32([0.1, 0.02]),
        "sinks": np.float32([1, -1]),
    }
    options = library.put_all(extras) | {"score_mod": from_a_closure(library.put(per_key))}
    if same_as_q:
        arrays, get = map(library.put, (q, k, v)), library.get
    else:
        arrays, get = to_backend(backend, (q, k, v)), to_host
    out = get(numba_fa.attention(*arrays, config=MMA, backend=backend, **options))
    assert_accurate(out, q, k, v, score_mod=from_a_closure(per_key), **extras)


def test_varlen(backend, library):
    arrays = random_varlen([20, 0, 3], [7, 2, 18])
    options = {"causal": True, "return_lse": True, "config": MMA, "backend": backend}
    results = numba_fa.attention_varlen(*map(library.put, arrays), **options)
    assert_accurate_varlen(tuple(map(library.get, results)), *arrays, causal=True)


def test_a_paged_cache(backend, library):
    host = random_cache(1, [20, 5], 32, new=0 if library.name == "jax" else 1, page_size=16)
    call = library.put_all(host)
    options = {"causal": True, "num_splits": 2, "config": MMA, "backend": backend}
    out = numba_fa.attention_with_kvcache(**call, **options)
    assert_accurate_with_kvcache(library.get(out), **host, causal=True)
    for name in "k_cache", "v_cache":
        assert_same_bits(library.get(call[name]), host[name])


def test_merge(backend, library):
    outs, lses = random_floats(2, 5, 8, dtype=np.float16), random_floats(2, 5)
    results = numba_fa.merge_attention(
        list(map(library.put, outs)), library.put(lses), backend=backend
    )
    for result, exact in zip(results, numba_fa.reference.merge_attention(outs, lses), strict=True):
        np.testing.assert_allclose(library.get(result), exact, atol=2e-3)


def test_appending_to_jax_arrays_is_refused(jax):
    call = jax.device_put(random_cache(1, [5], 16, new=1), jax.devices("cpu")[0])
    with pytest.raises((TypeError, ValueError), match="k_cache"):
        numba_fa.attention_with_kvcache(**call, backend="simulator")


def test_slopes_that_need_a_gradient_are_refused(torch):
    x, learned = torch.ones(3, 8), torch.ones(1, requires_grad=True)
    with pytest.raises(ValueError, match="needs a gradient"):
        numba_fa.attention(x, x, x, backend="simulator", alibi_slopes=learned)


def test_autograd_notices_an_append(torch):
    call = {name: torch.tensor(x) for name, x in random_cache(1, [5], 16, new=1).items()}
    loss = (call["v_cache"] * torch.ones(8, dtype=torch.float16, requires_grad=True)).sum()
    numba_fa.attention_with_kvcache(**call, config=MMA, backend="simulator")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mask", np.ones(3, bool)),
        ("key_range", int32([[0, 3]])),
        ("score_mod", from_a_closure(np.zeros(3, np.float32))),
    ],
)
def test_a_host_array_beside_device_arrays_is_refused(cupy, name, value):
    with pytest.raises(ValueError, match=name):
        numba_fa.attention(*map(cupy.asarray, random_qkv(3, 3)), **{name: value})
