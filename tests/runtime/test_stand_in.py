"""The whole way from a call with `backend="cuda"` to a stand-in driver, which needs no GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import numba_fa
from numba_fa.engine.call import make_call
from numba_fa.engine.program import run
from numba_fa.spec.call import for_training

from ..support import (
    Capturing,
    OnGpu,
    assert_accurate,
    assert_fault,
    attend_with_kvcache,
    bfloat16,
    check_attention,
    check_gradients,
    check_kvcache,
    check_varlen,
    int32,
    merge,
    random_cache,
    random_floats,
    random_mask,
    random_qkv,
    random_varlen,
    small_config,
    to_backend,
)
from ..support.stand_in_driver import on_stand_in

each_kernel = pytest.mark.parametrize("kernel", ["simple", "mma", "wgmma"])


def names(driver):
    return [launch.name for launch in driver.launches]


@on_stand_in
def test_a_latent_cache_stays_one_array_on_the_gpu(driver):
    call = random_cache(1, [3], 8, new=1, dim=264)
    call |= {"v_cache": call["k_cache"][..., :128], "v": call["k"][..., :128]}
    check_kvcache("cuda", **call, config=small_config("mma"))
    assert any(getattr(launch.config, "shares_kv", False) for launch in driver.launches)


@on_stand_in
def test_the_simulator_writes_back_device_arrays_that_share_memory(driver):
    q, k, v = random_qkv(1, 1, dim=8)
    pool = OnGpu(host := np.zeros((1, 4, 2, 1, 8), np.float16))
    caches = (pool.view(host[:, :, i]) for i in (0, 1))
    new = to_backend("cuda", {"k": k, "v": v, "cache_seqlens": int32([2])})
    numba_fa.attention_with_kvcache(to_backend("cuda", q), *caches, **new, backend="simulator")
    pool.copy_back()
    np.testing.assert_array_equal(host[:, 2], np.concatenate([k, v], 1))


@each_kernel
@on_stand_in
def test_forward(driver, kernel):
    q, k, v = random_qkv(20, 40, heads=2, kv_heads=1, dtype=bfloat16)
    check_attention("cuda", q, k, v, causal=True, config=small_config(kernel))
    assert [launch.config.kernel for launch in driver.launches] == [kernel]


@pytest.mark.parametrize("kernel", ["mma", "wgmma"])
@on_stand_in
def test_lengths_that_grow_and_come_back(driver, kernel):
    """Each call has new arrays at new addresses, and the first lengths count as decoding."""
    for seed, (queries, keys) in enumerate(
        [(1, 1), (16, 16), (17, 17), (33, 50), (17, 17), (1, 1)]
    ):
        q, k, v = random_qkv(queries, keys, dim=8, seed=seed)
        check_attention("cuda", q, k, v, causal=True, config=small_config(kernel))


@on_stand_in
def test_scalars_and_strides_that_change_between_like_calls(driver):
    q, k, v = random_qkv(17, 20, dim=8)
    options = {"scale": 0.3, "window": (5, 2), "softcap": 2.0, "config": small_config("mma")}
    for change in {}, {"scale": -0.2}, {"window": (9, 1)}, {"softcap": 0.5}:
        check_attention("cuda", q, k, v, **options | change)
    check_attention("cuda", q, k.repeat(2, axis=1)[:, ::2], v, **options)
    assert "copy_rows" not in names(driver)

    misaligned = np.pad(k, [(0, 0)] * 3 + [(1, 7)])[..., 1:9]
    check_attention("cuda", q, misaligned, v, **options)
    assert "copy_rows" in names(driver)


@on_stand_in
def test_arrays_and_floats_that_come_with_features(driver):
    q, k, v = random_qkv(17, 20, heads=2, dim=8)

    def scaled_by(factor):
        return lambda table: lambda score, batch, head, i, j: score * factor + table[j]

    for seed, factor in enumerate([0.5, -1.5]):
        features = {
            "mask": random_mask(17, 20, seed=seed),
            "bias": random_floats(2, 1, 20, seed=seed),
            "sinks": random_floats(2, seed=seed),
            "key_range": int32([[seed, 19]]),
            "score_mod": Capturing(scaled_by(factor), random_floats(20, seed=seed)),
            "dropout": 0.25,
            "seed": 2**40 + seed,
        }
        check_attention("cuda", q, k, v, config=small_config("mma"), **features)


@on_stand_in
def test_a_growing_cache_comes_to_be_split_and_merged(driver):
    for keys, merges in (255, False), (256, True), (257, True), (255, False):
        driver.launches.clear()
        check_attention("cuda", *random_qkv(1, keys, heads=2, kv_heads=1, dim=8, seed=keys))
        assert names(driver) == ["attention_forward", *["merge_splits"] * merges]
        assert driver.launches[-1].starts_early == merges


@each_kernel
@on_stand_in
def test_paged_append(driver, kernel):
    call = random_cache(2, [15, 20], 32, new=2, page_size=16)
    check_kvcache("cuda", **call, causal=True, num_splits=2, config=small_config(kernel))
    assert {"append_rows", "merge_splits"} <= set(names(driver))


@pytest.mark.parametrize("kernel", ["mma", "wgmma"])
@on_stand_in
def test_packed(driver, kernel):
    for lengths in ([5, 0, 18], [7, 3, 18]), ([9], [20]):
        arrays = random_varlen(*lengths, spare=2)
        check_varlen("cuda", *arrays, causal=True, config=small_config(kernel))


@each_kernel
@on_stand_in
def test_backward(driver, kernel):
    config = numba_fa.KernelConfig(kernel)
    for queries, keys in (9, 20), (18, 12):
        check_gradients("cuda", *random_qkv(queries, keys, dim=8), causal=True, config=config)


@on_stand_in
def test_backward_that_adds_up_dq(driver):
    q, k, v = random_qkv(9, 70, dim=32)
    config = numba_fa.KernelConfig("mma", block_q=32, block_k=32, warps=2)
    check_gradients("cuda", q, k, v, config=config)
    assert "finish_dq" in names(driver)


@on_stand_in
def test_merge(driver):
    q, k, v = random_qkv(3, 12, dim=8)
    parts = [check_attention("cuda", q, k[:, x], v[:, x]) for x in (slice(5), slice(5, 12))]
    assert_accurate(merge("cuda", *zip(*parts, strict=True)), q, k, v)


@on_stand_in
def test_host_arrays_go_to_the_gpu_and_back(driver):
    q, k, v = random_qkv(3, 12, dim=8)
    assert_accurate(numba_fa.attention(q, k[:, ::-1], v, backend="cuda"), q, k[:, ::-1], v)
    assert names(driver) == ["attention_forward"]


@on_stand_in
def test_a_bad_length_gives_nan_and_then_an_error(driver):
    call = random_cache(1, [5, 16], 16) | {"cache_seqlens": int32([5, 17])}
    out = attend_with_kvcache("cuda", **call)
    assert_fault("attention_with_kvcache", "cache_seqlens", 1)
    assert_accurate(out[:1], call["q"][:1], call["k_cache"][:1, :5], call["v_cache"][:1, :5])
    assert np.isnan(out[1]).all()


@pytest.mark.parametrize("kernel", ["mma", "wgmma"])
@on_stand_in
def test_two_threads_do_not_share_their_parameters(driver, kernel):
    """Both threads have packed their parameters before the driver reads those of either."""
    config, barrier = small_config(kernel), threading.Barrier(2, timeout=10)

    def meet():
        with suppress(threading.BrokenBarrierError):
            barrier.wait()

    def attend(inputs):
        return numba_fa.attention(*to_backend("cuda", inputs), config=config).get()

    driver.before_launch = meet
    with ThreadPoolExecutor(2) as threads:
        for lengths in (18, 18), (18, 21):
            calls = [random_qkv(17, keys, dim=8, seed=seed) for seed, keys in enumerate(lengths)]
            for inputs, out in zip(calls, threads.map(attend, calls), strict=True):
                assert_accurate(out, *inputs)


def assert_compiled_ahead(driver, step):
    """Check that `step` launches only kernels that earlier calls launched or gave to workers."""
    known = {(x.name, x.config) for x in driver.launches}
    known |= {(x.kernel.__name__, x.config) for x in driver.compiled_ahead}
    driver.launches.clear()
    step()
    assert driver.launches
    assert {(x.name, x.config) for x in driver.launches} <= known


@on_stand_in
def test_a_prompt_starts_the_compiles_for_all_of_its_generation(driver):
    def attend(queries, keys):
        check_attention(
            "cuda", *random_qkv(queries, keys, heads=2, kv_heads=1, dim=24), causal=True
        )

    attend(17, 17)
    assert_compiled_ahead(driver, lambda: (attend(1, 18), attend(1, 512)))
    assert "merge_splits" in names(driver)


@on_stand_in
def test_a_short_cache_starts_the_compiles_for_a_long_one(driver):
    check_kvcache("cuda", **random_cache(1, [5], 16, dim=40))
    assert_compiled_ahead(
        driver, lambda: check_kvcache("cuda", **random_cache(1, [5], 512, dim=40))
    )
    assert "merge_splits" in names(driver)


@on_stand_in
def test_a_forward_call_for_training_starts_the_compiles_of_its_gradients(driver):
    q, k, v = random_qkv(17, 17, dim=56)
    call = make_call("forward", dict(zip("qkv", to_backend("cuda", (q, k, v)), strict=True)), {})
    run(call._replace(spec=for_training(call.spec, ("q",))))  # as autograd does, on CUDA tensors
    assert_compiled_ahead(driver, lambda: check_gradients("cuda", q, k, v))
    assert "attention_backward" in names(driver)
