"""With few tiles of keys or a large GQA group, several thread blocks share the queries of each."""

from functools import partial

import numpy as np
import pytest

import numba_fa
from numba_fa.engine.program import forget_programs
from numba_fa.plan import key_gradients

from ...gpus import GPUS
from ...support import (
    assert_same_bits,
    bfloat16,
    check_gradients,
    int32,
    random_mask,
    random_qkv,
    random_varlen,
    small_config,
)
from ...support.planning import launches_of


@pytest.fixture
def splits_eagerly(monkeypatch):
    monkeypatch.setattr(key_gradients, "_FINISH_TIME", 0)
    monkeypatch.setattr(key_gradients, "_PARTS_TIME", 0)
    monkeypatch.setattr(key_gradients, "_MOST_SPLITS", 4)
    forget_programs()
    yield
    forget_programs()


def launches(q, k, **options):
    lse = np.zeros(q.shape[:-1], np.float32).swapaxes(-1, -2)
    call = partial(numba_fa.attention_backward, q, q, k, k, q, lse, **options)
    return launches_of(call, GPUS["sm_90"])


def splits_of(q, k, **options):
    finishes = [x for x in launches(q, k, **options) if "key" in x.kernel.__name__]
    return finishes[0].params.splits if finishes else 1


@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "kv_heads", "splits"),
    [(1, 8192, 32, 1, 8), (1, 4096, 32, 4, 4), (1, 2048, 7, 1, 14), (16, 2048, 32, 8, 1)],
)
def test_a_causal_call_is_split_until_it_fills_the_gpu(batch, tokens, heads, kv_heads, splits):
    q, k = (np.empty((batch, tokens, n, 128), bfloat16) for n in (heads, kv_heads))
    assert splits_of(q, k, causal=True) == splits


@pytest.mark.parametrize(
    ("queries", "keys", "group", "options", "splits"),
    [
        (4096, 4096, 4, {"causal": True}, 1),
        (4096, 4096, 7, {"causal": True}, 2),
        (4096, 4096, 8, {"causal": True}, 2),
        (4096, 4096, 16, {"causal": True}, 4),
        (4096, 4096, 8, {}, 1),
        (4096, 4096, 8, {"causal": True, "deterministic": True}, 1),
        (4096, 4096, 8, {"window": (1024, 0)}, 1),
        (4096, 4096, 16, {"window": (1024, 0)}, 2),
        (1024, 16384, 8, {"causal": True}, 1),  # the parts would be larger than dQ's sums
    ],
)
def test_a_full_gpu_splits_only_groups_that_would_drift_apart(
    queries, keys, group, options, splits
):
    q, k = (np.empty((4, n, 8 * x, 128), bfloat16) for n, x in ((queries, group), (keys, 1)))
    assert splits_of(q, k, **options) == splits


@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "kv_heads", "section"),
    [
        (4, 4096, 16, 16, 4),  # these fit in L2
        (4, 4096, 64, 8, 4),  # and no more do if the groups are split
        (4, 4359, 2, 2, 8),  # in sections of 3, the last long tasks would start too late
    ],
)
def test_the_heads_of_a_section(batch, tokens, heads, kv_heads, section):
    q, k = (np.empty((batch, tokens, n, 128), bfloat16) for n in (heads, kv_heads))
    passes = [x for x in launches(q, k, causal=True) if x.kernel.__name__ == "attention_backward"]
    assert passes[-1].params.params.tasks.schedule.section_heads == section


@pytest.mark.parametrize(
    ("tokens", "sequences", "group", "splits"),
    [
        (3000, 10, 4, 8),
        (3000, 10, 7, 14),
        (200_000, 100, 4, 1),
        (200_000, 100, 7, 2),  # this one fills the GPU, but its group would drift apart
    ],
)
def test_a_small_packed_batch_is_split_for_its_longest_sequence(tokens, sequences, group, splits):
    q, k = (np.empty((tokens, heads, 128), bfloat16) for heads in (group, 1))
    starts = int32(np.linspace(0, tokens, sequences + 1))
    assert splits_of(q, k, cu_seqlens_q=starts, cu_seqlens_k=starts, causal=True) == splits


@pytest.mark.usefixtures("splits_eagerly")
def test_dense_with_a_key_range(backend, how):
    q, k, v = random_qkv(64, 21, batch=2, heads=4, kv_heads=1, dim=8)
    q = q if how["config"].block_k is None else q[:, :16]
    options = how | {"key_range": int32([[3, 20], [0, 9]])}
    assert splits_of(q, k, **options) > 1
    check_gradients(backend, q, k, v, **options)


def test_many_queries_on_few_keys_are_split_without_a_group():
    q, k = (np.empty((2, tokens, 2, 64), bfloat16) for tokens in (30_000, 300))
    assert splits_of(q, k) == 11


@pytest.mark.usefixtures("splits_eagerly")
@pytest.mark.parametrize(
    "options", [{"dropout": 0.2, "seed": 1}, {"window": (150, 0)}], ids=["dropout", "window"]
)
def test_blocks_take_turns_at_the_steps(backend, how, options):
    tokens = (300, 280) if how["config"].block_k is None else (70, 60)
    q, k, v = random_qkv(*tokens, dim=8)
    options = how | options | {"causal": "top_left"}
    assert splits_of(q, k, **options) > 1
    check_gradients(backend, q, k, v, **options)


@pytest.mark.usefixtures("splits_eagerly")
def test_a_mask_is_split_by_heads_alone(backend, how):
    q, k, v = random_qkv(130, 9, heads=2, kv_heads=1, dim=8)
    options = how | {"mask": random_mask(1, 2, 130, 9)}
    assert splits_of(q, k, **options) == 2
    check_gradients(backend, q, k, v, **options)


@pytest.mark.usefixtures("splits_eagerly", "two_multiprocessors")
def test_packed_passes_share_one_counter_of_tasks(backend, how):
    *arrays, q_starts, k_starts = random_varlen([130, 5, 9], [9, 4, 12], dim=8)
    check_gradients(backend, *arrays, cu_seqlens_q=q_starts, cu_seqlens_k=k_starts, **how)


@pytest.mark.usefixtures("splits_eagerly")
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_packed_with_padding_and_odd_widths(backend, dtype):
    sizes = {"heads": 6, "kv_heads": 2, "dim": 5, "dim_v": 11, "dtype": dtype}
    *arrays, q_starts, k_starts = random_varlen([30, 0, 20], [9, 4, 12], spare=2, **sizes)
    config = small_config("simple" if dtype == np.float64 else "mma")
    check_gradients(backend, *arrays, cu_seqlens_q=q_starts, cu_seqlens_k=k_starts, config=config)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_one_key_head_at_a_real_size(adds_dq, kernel, dim):
    arrays = random_qkv(700, 700, heads=8, kv_heads=1, dim=dim, dtype=bfloat16)
    options = {"causal": True, "config": numba_fa.KernelConfig(kernel)}
    assert splits_of(*arrays[:2], **options) > 1
    first, second = (check_gradients("cuda", *arrays, **options) for _ in range(2))
    assert_same_bits(first[1], second[1])
    assert_same_bits(first[2], second[2])
