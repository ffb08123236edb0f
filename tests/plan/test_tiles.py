"""A call gets smaller tiles where the usual ones would be mostly empty, or too few for the GPU."""

from functools import partial

import numpy as np
import pytest

import numba_fa
from numba_fa import KernelConfig

from ..gpus import GPUS
from ..support import (
    bfloat16,
    check_attention,
    check_gradients,
    check_varlen,
    random_qkv,
    random_varlen,
    skip_unless_gpu_runs,
)
from ..support.planning import launches_of


def config_of(q, k, **options):
    launches = launches_of(partial(numba_fa.attention, q, k, k, **options), GPUS["sm_90"])
    (config,) = (x.config for x in launches if x.kernel.__name__ == "attention_forward")
    return config


def tiles_of(q, k, **options):
    config = config_of(q, k, **options)
    return config.block_q, config.block_k


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "dim", "causal", "tiles"),
    [
        (16, 4096, 4096, 128, False, (128, 128)),
        (16, 4096, 40, 128, False, (128, 64)),
        (8, 2000, 40, 32, False, (128, 64)),
        (1, 40, 40, 128, False, (128, 128)),  # nothing is to gain
        (16, 2048, 2048, 64, True, (256, 64)),
        (1, 2048, 2048, 64, True, (128, 128)),
        (1, 3072, 3072, 64, True, (192, 128)),
    ],
)
def test_the_sizes_select_the_tiles(batch, queries, keys, dim, causal, tiles):
    q, k = (np.empty((batch, tokens, 16, dim), bfloat16) for tokens in (queries, keys))
    assert tiles_of(q, k, causal=causal) == tiles


@pytest.mark.parametrize("causal", [False, True])
def test_a_mask_mod_on_narrow_heads_gets_tiles_that_skip_more(causal):
    q = np.empty((16, 4096, 16, 64), bfloat16)
    assert tiles_of(q, q, causal=causal, mask_mod=lambda b, h, i, j: i - j < 100) == (128, 128)


@pytest.mark.gpu
def test_causal_narrow_heads_in_tiles_of_192_queries():
    skip_unless_gpu_runs("wgmma")
    q, k, v = random_qkv(3070, 3070, heads=16, dim=64)
    assert tiles_of(q, k, causal=True) == (192, 128)
    check_attention("cuda", q, k, v, causal=True)


def test_a_gain_of_a_microsecond_is_not_worth_a_compile():
    short, long = (np.empty((*x, 32), bfloat16) for x in ((1, 64, 1), (3, 1001, 5)))
    assert config_of(short, short) == config_of(long, long)


def test_a_config_keeps_its_tiles():
    q, k = (np.empty((16, tokens, 16, 128), bfloat16) for tokens in (4096, 40))
    assert tiles_of(q, k, config=KernelConfig(block_k=128)) == (128, 128)


@pytest.mark.gpu
def test_many_queries_on_few_keys():
    skip_unless_gpu_runs("wgmma")
    q, k, v = random_qkv(2000, 40, batch=4, heads=32, dim=32)
    assert tiles_of(q, k) == (128, 64)
    check_attention("cuda", q, k, v)


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((16, 49, 8, 32), "mma"),
        ((16, 65, 8, 32), "wgmma"),
        ((16, 49, 8, 128), "wgmma"),
        ((2, 49, 8, 32), "wgmma"),
    ],
)
def test_many_short_sequences_of_narrow_heads_take_mma(shape, kernel):
    q, lse = np.empty(shape, bfloat16), np.empty(np.take(shape, [0, 2, 1]), np.float32)
    forward = partial(numba_fa.attention, q, q, q)
    for call in forward, partial(numba_fa.attention_backward, q, q, q, q, q, lse):
        assert launches_of(call, GPUS["sm_90"])[-1].config.kernel == kernel


@pytest.mark.gpu
def test_a_long_sequence_among_many_short_ones():
    lengths = np.random.default_rng(0).integers(0, 40, 300)
    lengths[140] = 700
    q, k, v, *starts = random_varlen(lengths, lengths, heads=2, dim=32)
    check_varlen("cuda", q, k, v, *starts, causal=True)
    check_gradients("cuda", q, k, v, cu_seqlens_q=starts[0], cu_seqlens_k=starts[1], causal=True)


def test_causal_tasks_that_fit_in_pairs_are_not_split():
    q = np.empty((10, 2387, 1, 128), bfloat16)
    assert not config_of(q, q, causal=True).splits_keys


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "options", "expected"),
    [
        (2379, 2379, 8, {}, "pairs"),  # the partial results would cost more than the idle blocks
        (8581, 8581, 1, {"causal": True}, "splits"),
        (4456, 5176, 2, {"causal": True}, "splits"),
        (3513, 3513, 4, {"causal": True}, "pairs"),  # each block has one task at most
        (2198, 2198, 8, {"causal": True}, "counter"),
        (7079, 8164, 8, {"causal": True}, "counter"),
        (1024, 32768, 56, {"causal": True}, "pairs"),  # its tasks are all about as long
        (6148, 6148, 4, {"window": (2900, 0)}, "counter"),
        (8668, 8668, 3, {"window": (1178, 0)}, "pairs"),
    ],
)
def test_how_few_tasks_fill_the_gpu(queries, keys, heads, options, expected):
    q, k = (np.empty((1, tokens, heads, 128), bfloat16) for tokens in (queries, keys))
    config = config_of(q, k, **options)
    assert config.splits_keys == (expected == "splits")
    assert config.has_uneven_tasks == (expected == "counter")


def test_causal_tasks_are_split_if_the_longest_would_end_last():
    q = np.empty((2, 8192, 1, 256), bfloat16)
    assert config_of(q, q, causal=True).splits_keys
    assert not config_of(q, q).splits_keys


def test_odd_sections_leave_no_block_without_a_task():
    q, k = np.empty((6, 668, 4, 256), bfloat16), np.empty((6, 12789, 2, 256), bfloat16)
    (launch,) = launches_of(partial(numba_fa.attention, q, k, k, causal=True), GPUS["sm_90"])
    assert launch.params.params.schedule.tasks() == launch.blocks
    assert launch.params.scheduler.rounds == 1


@pytest.mark.parametrize(("dim", "has_counter"), [(128, False), (256, True)])
def test_short_causal_pairs_must_fit_in_l2(dim, has_counter):
    q = np.empty((44, 413, 12, dim), bfloat16)
    assert config_of(q, q, causal=True).has_uneven_tasks == has_counter


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "kv_heads"),
    [(1, 2900, 2900, 1, 1), (6, 668, 5000, 4, 2), (12, 300, 300, 12, 12)],
)
def test_each_way_to_fill_the_gpu_with_causal_tasks(batch, queries, keys, heads, kv_heads):
    arrays = random_qkv(queries, keys, batch=batch, heads=heads, kv_heads=kv_heads, dim=256)
    check_attention("cuda", *arrays, causal=True)


@pytest.mark.parametrize(
    ("batch", "tokens", "dim", "options", "adds_dq"),
    [
        (16, 1024, 128, {}, False),
        (16, 2048, 128, {}, True),
        (16, 1024, 64, {}, True),
        (1, 1024, 128, {}, True),
        (16, 1024, 128, {"dropout": 0.1, "seed": 0}, True),
    ],
)
def test_the_sizes_decide_whether_dq_is_added_up(batch, tokens, dim, options, adds_dq):
    q, lse = np.empty((batch, tokens, 16, dim), bfloat16), np.empty((batch, 16, tokens), np.float32)
    call = partial(numba_fa.attention_backward, q, q, q, q, q, lse, causal=True, **options)
    assert (launches_of(call, GPUS["sm_90"])[-1].kernel.__name__ == "finish_dq") == adds_dq


@pytest.mark.parametrize(("tokens", "stages"), [(1024, 2), (4096, 1)])
def test_short_backward_tasks_load_the_next_keys_early(tokens, stages):
    q, lse = np.empty((8, tokens, 16, 128), bfloat16), np.empty((8, 16, tokens), np.float32)
    launches = launches_of(partial(numba_fa.attention_backward, q, q, q, q, q, lse), GPUS["sm_90"])
    assert launches[-2].config.q_stages == stages
