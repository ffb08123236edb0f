"""Hidden blocks cost nothing, masks are read in place, and block summaries can be used again."""

import numpy as np
import pytest

import numba_fa
from numba_fa import KernelConfig, learn

from ..support import (
    assert_accurate,
    attend,
    attend_with_kvcache,
    check_gradients,
    int32,
    random_cache,
    random_floats,
    random_mask,
    random_qkv,
    skip_unless_gpu_runs,
    small_config,
    to_backend,
    to_host,
)


def counted(*arrays, **options):
    with learn.simulation() as counts:
        attend("simulator", *arrays, **options)
    return counts


def products(counts):
    """Without tensor cores, each product reads its factors from shared memory."""
    return counts.tensor_instructions or counts.shared_passes


def one_block(batch, head, q_index, k_index):
    return 96 <= k_index < 128


ONE_BLOCK = np.arange(192) // 32 == 3
HIDERS = {"mask": ONE_BLOCK, "mask_mod": one_block}


def test_blocks_outside_the_key_range_are_neither_loaded_nor_multiplied(kernel):
    def count(keys, first):
        options = {"key_range": int32([[first, first + 32]]), "config": small_config(kernel)}
        counts = counted(*random_qkv(20, keys, dim=8), **options)
        return counts.bytes_read, products(counts)

    assert count(200, 128) == count(32, 0)
    # So many keys could be split, so all the blocks that might be needed read a list of tasks.
    bytes_read, multiplied = count(100_000, 64_000)
    assert multiplied == count(4000, 0)[1]
    assert bytes_read < 100_000 * 8 * 2 / 10  # a tenth of K


def test_a_caches_capacity_costs_nothing(kernel):
    def count(capacity):
        call = random_cache(1, [20], capacity)
        with learn.simulation() as counts:
            attend_with_kvcache("simulator", **call, num_splits=1, config=small_config(kernel))
        return counts.bytes_read, products(counts)

    assert count(100_000) == count(32)


@pytest.mark.parametrize("name", HIDERS)
def test_hidden_blocks_are_not_multiplied(kernel, name):
    q, k, v = random_qkv(20, 192, dim=8)
    summary = numba_fa.block_summary(q, k, backend="simulator", **{name: HIDERS[name]})
    sparse = counted(q, k, v, block_summary=summary, config=small_config(kernel))
    half_the_keys = counted(q, k[:, :96], v[:, :96], config=small_config(kernel))
    assert 0 < products(sparse) < products(half_the_keys) * 2 / 3


@pytest.mark.parametrize("name", HIDERS)
def test_hidden_blocks_are_skipped_without_a_summary_too(backend, kernel, name):
    """A weight of 0 would not stop these NaNs."""
    q, k, v = random_qkv(20, 192, dim=8)
    v[:, ~ONE_BLOCK] = np.nan
    out = attend(backend, q, k, v, config=small_config(kernel), **{name: HIDERS[name]})
    assert_accurate(out, q, k[:, ONE_BLOCK], v[:, ONE_BLOCK])


@pytest.mark.parametrize("name", HIDERS)
def test_one_summary_serves_every_layer_kernel_and_layout(backend, kernel, name):
    hider = {name: to_backend(backend, HIDERS[name])}
    q, k, _ = (x.swapaxes(1, 2) for x in random_qkv(20, 192, heads=2, dim=8))
    where = {"layout": "bhsd", "backend": backend}
    summary = numba_fa.block_summary(*to_backend(backend, (q, k)), **where, **hider)
    for seed, again in enumerate([{}, hider]):
        q, k, v = random_qkv(20, 192, heads=2, dim=8, seed=seed)
        options = {"block_summary": summary, "config": small_config(kernel), "backend": backend}
        out = numba_fa.attention(*to_backend(backend, (q, k, v)), **options, **again)
        assert_accurate(to_host(out), q, k, v, mask=ONE_BLOCK)


def reading(table):
    return lambda batch, head, q_index, k_index: table[q_index, k_index]


@pytest.mark.parametrize("name", HIDERS)
@pytest.mark.parametrize("rows", [20, 1], ids=["transposed", "broadcast"])
def test_a_summary_is_a_snapshot(backend, kernel, name, rows):
    q, k, v = random_qkv(20, 96, dim=8)
    shown = random_mask(96, rows)
    shown[:32], shown[32:64] = True, False
    written = to_backend(backend, shown.copy())
    library = np if backend == "simulator" else pytest.importorskip("cupy")
    table = library.broadcast_to(written.T, (20, 96))
    hider = {name: table if name == "mask" else reading(table)}
    arrays = to_backend(backend, (q, k, v))
    summary = numba_fa.block_summary(*arrays[:2], **hider, backend=backend)
    written[...] = ~written
    options = {"block_summary": summary, "config": small_config(kernel), "backend": backend}
    assert_accurate(to_host(numba_fa.attention(*arrays, **options)), q, k, v, mask=shown.T)


def test_a_summary_copies_every_kind_of_array(backend):
    def make(length, ids, nothing):
        return lambda b, h, i, j: j < length[()] + len(nothing) and ids[h, j] > 0

    q, k, v = random_qkv(3, 200, heads=2, dim=8)
    host = np.array(150), random_floats(2, 200)[:, ::-1], np.zeros((0, 3), np.int16)
    length, ids, nothing = to_backend(backend, tuple(x.copy(order="K") for x in host))
    arrays = to_backend(backend, (q, k, v))
    summary = numba_fa.block_summary(
        *arrays[:2], mask_mod=make(length, ids, nothing), backend=backend
    )
    length[...] = ids[...] = 0
    out = numba_fa.attention(
        *arrays, block_summary=summary, config=small_config("mma"), backend=backend
    )
    assert_accurate(to_host(out), q, k, v, mask_mod=make(*host))


@pytest.mark.parametrize("name", HIDERS)
def test_a_summary_does_not_copy_repeats(name):
    q, k, _ = random_qkv(64, 64, dim=8)
    table = np.broadcast_to(random_mask(64), (64, 64))
    with learn.simulation() as counts:
        hider = {name: table if name == "mask" else reading(table)}
        numba_fa.block_summary(q, k, **hider, backend="simulator")
    assert 0 < counts.bytes_written < table.size / 16


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_masks_and_biases_are_not_copied(name):
    q, k, v = random_qkv(64, 64, dim=8)
    x = (random_mask if name == "mask" else random_floats)(64, 128)[:, ::2].T
    plain = counted(q, k, v, config=small_config("mma"))
    extra = counted(q, k, v, config=small_config("mma"), **{name: x}).bytes_written
    assert extra - plain.bytes_written < x.size / 16


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mask", "bias"])
def test_nothing_as_large_as_the_scores_is_allocated(cupy, name):
    q, k, v = map(cupy.asarray, random_qkv(2048, 2048, heads=4, dim=8))
    x = (random_mask if name == "mask" else random_floats)(2048, 2048).T

    def allocated(out, **options):
        pool = cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(pool.malloc):
            numba_fa.attention(q, k, v, out=out, config=small_config("mma"), **options)
        return pool.total_bytes()

    out = cupy.empty_like(q)
    plain = allocated(out)  # the partial results of split keys
    assert plain < 16 * q.nbytes
    assert allocated(out, **{name: to_backend("cuda", x)}) - plain < x.size / 16


def islands(keys):
    """The second head sees only the middle one."""
    mask = np.zeros((2, keys), bool)
    mask[0, :9] = mask[:, keys // 2 : keys // 2 + 40] = mask[0, -5:] = True
    return mask


@pytest.mark.usefixtures("two_multiprocessors")
def test_a_long_gap_is_skipped_at_once(backend):
    q, k, v = random_qkv(1, 12_000, heads=2, dim=8)
    mask = islands(12_000)[:, None]
    for kernel in "mma", "simple":
        out = attend(backend, q, k, v, mask=mask, config=small_config(kernel))
        assert_accurate(out, q, k, v, mask=mask)


@pytest.mark.usefixtures("two_multiprocessors")
def test_a_gap_costs_the_same_at_any_length():
    def bytes_read(keys):
        q, k, v = random_qkv(1, keys, dim=8)
        summary = numba_fa.block_summary(q, k, mask=islands(keys)[0], backend="simulator")
        return counted(q, k, v, block_summary=summary, config=small_config("mma")).bytes_read

    assert bytes_read(10 * 1024) == bytes_read(20 * 1024)


@pytest.mark.usefixtures("two_multiprocessors")
@pytest.mark.parametrize("options", [{}, {"window": (70, 30), "deterministic": True}], ids=str)
def test_every_step_follows_the_producers_search(backend, options):
    """Each head has its own blocks, some of them whole, and one head's keys are all hidden."""
    if backend == "cuda":
        skip_unless_gpu_runs("wgmma")
    q, k, v = random_qkv(130, 160, heads=3, kv_heads=1, dim=8)
    mask = np.zeros((3, 130, 160), bool)
    mask[0, :, 32:64], mask[0, 64:, 128:], mask[2] = True, random_mask(66, 32), np.tri(130, 160)
    forward = {name: x for name, x in options.items() if name != "deterministic"}
    config = small_config("wgmma")
    out = attend(backend, q, k, v, mask=mask, **forward, config=config)
    assert_accurate(out, q, k, v, mask=mask, **forward)
    check_gradients(
        backend, q, k, v, mask=mask, **options, config=KernelConfig("wgmma", block_k=64)
    )


def test_a_summary_of_an_array_that_is_broadcast_along_its_rows(backend):
    q, k, v = random_qkv(20, 64, dim=8)
    shown = np.arange(20)[:, None] % 2 == 0
    library = np if backend == "simulator" else pytest.importorskip("cupy")
    mask_mod = reading(library.broadcast_to(to_backend(backend, shown), (20, 64)))
    arrays = to_backend(backend, (q, k, v))
    summary = numba_fa.block_summary(*arrays[:2], mask_mod=mask_mod, backend=backend)
    options = {"block_summary": summary, "config": small_config("mma"), "backend": backend}
    assert_accurate(to_host(numba_fa.attention(*arrays, **options)), q, k, v, mask=shown)
