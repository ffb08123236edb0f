"""What only the Hopper kernel has: persistent blocks, pipelines and warpgroups that take turns."""

import random
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numba_fa
from numba_fa import KernelConfig
from numba_fa.engine.program import forget_programs
from numba_fa.kernels.hopper import wgmma_products
from numba_fa.kernels.hopper.task_slots import TaskSlots
from numba_fa.language.threads import thread_index
from numba_fa.plan import estimates
from numba_fa.spec.gpu import ARCHITECTURES

from ..support import assert_accurate, assert_same_bits, attend, bfloat16, random_qkv, small_config
from ..support.planning import launches_of
from .cases import cases

pytestmark = pytest.mark.usefixtures("two_multiprocessors")


@pytest.mark.parametrize(
    ("block_q", "block_k", "dim", "dim_v", "heads", "causal"),
    [
        (128, 32, 16, 16, 3, False),
        (192, 48, 24, 8, 2, "top_left"),
        (256, 16, 16, 16, 2, True),
        (256, 32, 208, 8, 2, True),
        (192, 64, 136, 40, 2, True),
    ],
)
def test_pipelines_go_on_from_task_to_task(block_q, block_k, dim, dim_v, heads, causal):
    """Two tasks a head, of up to three steps, so that tasks begin at different stages."""
    sizes = {"heads": heads, "kv_heads": 1, "dim": dim, "dim_v": dim_v}
    q, k, v = random_qkv(block_q + 2 * block_k // 3, 2 * block_k + 7, **sizes)
    config = KernelConfig("wgmma", block_q=block_q, block_k=block_k)
    result = attend("simulator", q, k, v, causal=causal, return_lse=True, config=config)
    assert_accurate(result, q, k, v, causal=causal)


SHAPES = [
    (128, 32, 16, 16),
    (192, 48, 24, 8),
    (256, 16, 16, 16),
    (256, 32, 208, 8),
    (192, 64, 136, 40),
]


@cases(("block_q", "block_k", "dim", "dim_v"), SHAPES, not_simulated=SHAPES[1:])
def test_many_tasks_per_block(backend, block_q, block_k, dim, dim_v):
    @settings(max_examples=3 if backend == "simulator" else 25)
    @given(st.sampled_from([True, "top_left", False]), st.integers(0, 99))
    def check(causal, seed):
        rng = random.Random(seed)
        heads = 2 if backend == "simulator" else rng.randint(60, 200)
        queries, keys = rng.randint(1, 2 * block_q + 40), rng.randint(1, 6 * block_k)
        q, k, v = random_qkv(queries, keys, heads=heads, kv_heads=1, dim=dim, dim_v=dim_v)
        config = KernelConfig("wgmma", block_q=block_q, block_k=block_k)
        result = attend(backend, q, k, v, causal=causal, return_lse=True, config=config)
        assert_accurate(result, q, k, v, causal=causal)

    check()


@pytest.mark.parametrize(("block_q", "block_k"), [(128, 208), (128, 80), (192, 112), (256, 80)])
def test_tile_sizes(backend, block_q, block_k):
    q, k, v = random_qkv(block_q + 3, block_k + 9, dim=32, dim_v=24, dtype=bfloat16)
    config = KernelConfig("wgmma", block_q=block_q, block_k=block_k)
    assert_accurate(attend(backend, q, k, v, return_lse=True, config=config), q, k, v)


@pytest.mark.parametrize(("dim", "causal"), [(64, False), (64, True), (128, True), (256, True)])
def test_a_block_does_several_tasks_with_default_tiles(backend, dim, causal):
    heads, tokens = (140, 300) if backend == "cuda" else (3, 70)
    q, k, v = random_qkv(tokens, tokens + 70, heads=heads, kv_heads=1, dim=dim)
    out = attend(backend, q, k, v, causal=causal, config=KernelConfig("wgmma"))
    assert_accurate(out, q, k, v, causal=causal)


def simulate():
    q, k, v = random_qkv(128, 200)
    out = attend("simulator", q, k, v, config=small_config("wgmma"))
    return abs(out - numba_fa.reference.attention(q, k, v)).max()


def test_q_is_released_only_after_a_product_has_used_it(monkeypatch):
    """The simulator's `ldmatrix` is instant, so a wrong result would not show this."""
    events, release, wait = [], TaskSlots.release, wgmma_products.wgmma_wait

    def note(event):
        if thread_index() == 0:
            events.append(event)

    monkeypatch.setattr(wgmma_products, "wgmma_wait", lambda: (wait(), note("wait")))
    monkeypatch.setattr(TaskSlots, "release", lambda x: (note("release"), release(x)))
    assert simulate() < 0.01
    assert events.index("wait") < events.index("release")


@pytest.mark.parametrize("has_window", [False, True])
def test_a_counter_of_tasks_gives_the_same_bits_as_pairs(backend, monkeypatch, has_window):
    tokens, heads, dim, gpu = 4096, 33 if has_window else 11, 128, ARCHITECTURES["sm_90"]
    if backend == "simulator":
        tokens, heads, dim, gpu = 100, 5, 72, gpu._replace(multiprocessors=2)
        monkeypatch.setattr(estimates, "_LONG_CALL", 0)
        monkeypatch.setattr(estimates, "_FEWEST_TILES", 0)
    q, k, v = random_qkv(tokens, tokens, heads=heads, dim=dim)
    options = {"causal": True, "window": (tokens * 2 // 3, 0) if has_window else None}
    call = partial(numba_fa.attention, q, k, v, **options)
    config = launches_of(call, gpu)[-1].config
    assert config.has_uneven_tasks
    assert launches_of(partial(call, config=config.as_kernel_config()), gpu)[-1].config == config

    from_counter = attend(backend, q, k, v, **options)
    with monkeypatch.context() as patch:
        patch.setattr(estimates.Estimates, "balancing_pays", lambda *_: False)
        forget_programs()
        assert_same_bits(from_counter, attend(backend, q, k, v, **options))
    forget_programs()
