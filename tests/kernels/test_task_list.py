"""How calls are cut into tasks, on the host and on the device. No attention kernel runs here."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numba_fa
from numba_fa.kernels.common.task_list import ENTRIES, SPLIT_ENTRIES
from numba_fa.language.memory import Pointer
from numba_fa.simulator.memory import GlobalMemory

from ..gpus import GPUS
from ..support import bfloat16, int32, run_kernel
from ..support.planning import plan_of

H100, HEADS, KV_HEADS = GPUS["sm_90"], 32, 8


def described(*shape, dtype=bfloat16):
    """An array of any size that takes no memory."""
    return np.lib.stride_tricks.as_strided(np.empty(8, dtype), shape, _strides(shape, dtype))


def _strides(shape, dtype):
    return np.cumprod([np.dtype(dtype).itemsize, *shape[:0:-1]])[::-1]


def plan_step(queries, capacity=2**17, **options):
    cache = described(len(queries), capacity, KV_HEADS, 128)
    call = partial(
        numba_fa.attention_with_kvcache,
        described(sum(queries), HEADS, 128),
        cache,
        cache,
        cache_seqlens=int32(queries),
        cu_seqlens_q=int32([0, *queries]),
        causal=True,
        **options,
    )
    return plan_of(call, H100)


def list_of(backend, queries, lengths, **options):
    """Run only the first kernel. Return its entries and splits, the config, and the room."""
    (listing, attention, *_), scratch = plan_step(queries, **options)
    params = listing.params
    arrays = [np.zeros(2, np.int32) for _ in range(params.tasks.words + 3)]
    arrays[3:5] = int32(lengths), np.cumsum([0, *queries], dtype=np.int32)
    for number, size in enumerate(scratch[:2], params.tasks.words):
        arrays[number] = np.zeros(size // 4, np.int32)
    run_kernel(backend, listing.kernel, listing.config, params, arrays)

    words = arrays[params.tasks.words]
    memory = GlobalMemory.at("the list", words.ctypes.data, range(words.nbytes), None)
    tasks = params.tasks._replace(words=Pointer(memory, words.ctypes.data, words.dtype))
    records = [tasks.record(b) for b in range(len(queries))]
    splits = np.array([x.splits if x.tiles else 1 for x in records])
    entries = [tasks.entry(i) for i in range(tasks.total(ENTRIES))]
    to_merge = [tasks.split_entry(i) for i in range(tasks.total(SPLIT_ENTRIES))]
    rows = np.minimum(np.array(queries) * (HEADS // KV_HEADS), attention.config.block_q)
    for b, record in enumerate(records):  # the merge gets an entry for each tile of partial results
        count = record.tiles * -(-rows[b] * splits[b] // attention.config.block_q) * (splits[b] > 1)
        assert sorted(piece for batch, piece in to_merge if batch == b) == list(range(count))
    assert len(entries) <= tasks.most_entries

    end = 0  # the sequences' partial results must not overlap
    for first, b in sorted((records[b].first_partial, b) for b in np.flatnonzero(splits > 1)):
        assert first == end
        end += queries[b] * HEADS * splits[b]
    assert end * 132 * 4 <= scratch[2]
    return entries, splits, attention.config, params.room


def time_over_even_share(entries, splits, lengths, room):
    """Give each task to the block that is free first, as the GPU does."""
    blocks = np.zeros(room)
    for batch, _ in entries:
        for _ in range(KV_HEADS):
            blocks[blocks.argmin()] += lengths[batch] / splits[batch]
    return blocks.max() / blocks.mean()


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, 1, 5, 33, 700]), st.sampled_from([0, 40, 3000, 2**17])),
        min_size=1,
        max_size=150,
    ).filter(lambda x: any(queries for queries, _ in x)),
)
def test_each_split_of_each_tile_is_listed_once_and_fits_the_scratch(sequences):
    queries, lengths = zip(*sequences, strict=True)
    entries, splits, config, _ = list_of("simulator", queries, lengths)
    tiles = -(-np.array(queries) * (HEADS // KV_HEADS) // config.block_q)
    expected = [(b, piece) for b, n in enumerate(tiles * splits) for piece in range(n)]
    assert sorted(entries) == expected


LOG_NORMAL = np.random.default_rng(0).lognormal(9, 1, 64).clip(0, 2**17).astype(int)


@pytest.mark.parametrize(
    ("queries", "lengths"),
    [
        ([32], [2**17]),
        ([32] * 4, [50_000] * 4),
        ([32] * 3, [100_000, 3000, 20_000]),
        ([32] * 64, LOG_NORMAL),
        ([1] * 100 + [1024], [2000] * 99 + [2**17, 4096]),
    ],
    ids=["one", "equal", "few", "log-normal", "mixed"],
)
def test_uneven_lengths_become_even_shares(backend, queries, lengths):
    entries, splits, _, room = list_of(backend, queries, lengths)
    assert time_over_even_share(entries, splits, lengths, room) < 1.25  # whole splits allow no less


def test_more_sequences_than_the_kernel_has_threads(backend):
    queries, lengths = [1, 0, 2] * 400, [50] * 1199 + [2**17]
    entries, splits, _, _ = list_of(backend, queries, lengths)
    assert splits[-1] > 1
    expected = [(b, piece) for b in np.flatnonzero(queries) for piece in range(splits[b])]
    assert sorted(entries) == expected


def test_a_chunk_and_single_tokens_of_one_length_alternate(backend):
    entries, *_ = list_of(backend, [1] * 32 + [1024], [3500] * 32 + [4000])
    assert [batch == 32 for batch, _ in entries] == [True, False] * 32


def test_a_prompt_among_many_single_tokens_takes_little_scratch():
    _, scratch = plan_step([8192] + [1] * 255)
    assert sum(scratch) < 8447 * HEADS * 128 * 2 / 2  # half the size of q
    *_, partials = plan_step([1] * 4, capacity=1024)[1]
    assert partials == 4 * HEADS * (1024 // 128) * 132 * 4  # a split has at least 128 keys


def test_single_tokens_take_the_decoding_kernel_and_a_prompt_the_other():
    def kernel(*queries, **options):
        return plan_step(queries, **options)[0][1].config.kernel

    assert kernel(1, 1, 1) == kernel(4, 4, 1) == "mma"
    assert kernel(1, 1, 200) == kernel(1, batch_invariant=True) == "wgmma"


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "shares", "merges"),
    [(1, 64, 50_000, True, True), (64, 32, 1000, True, False), (4, 4096, 4096, False, False)],
)
def test_a_dense_call_packs_heads_and_splits_keys_where_that_pays(
    batch, queries, keys, shares, merges
):
    q, k = described(batch, queries, HEADS, 128), described(batch, keys, KV_HEADS, 128)
    launches, _ = plan_of(partial(numba_fa.attention, q, k, k, causal=True), H100)
    assert (launches[0].config.kernel, launches[0].config.packs_heads) == ("wgmma", shares)
    assert len(launches) == 1 + merges


def test_a_full_tile_on_few_keys_is_split_only_if_half_the_gpu_would_idle(backend):
    def splits(sequences):
        return set(list_of(backend, [32] * sequences, [1600] * sequences)[1])

    assert splits(4) == {3}
    assert splits(9) == {1}


def kernel_names(call):
    return [launch.kernel.__name__ for launch in plan_of(call, H100)[0]]


@pytest.mark.parametrize(
    ("tokens", "left", "counts"), [(8192, 900, True), (1024, 900, True), (1024, 100, False)]
)
def test_a_long_or_uneven_call_with_a_window_counts_its_tasks(tokens, left, counts):
    q = described(1, tokens, 32, 128)
    call = partial(numba_fa.attention, q, q, q, causal=True, window=(left, 0))
    assert kernel_names(call) == ["copy_rows"] * counts + ["attention_forward"]


def test_no_launch_clears_the_backward_passes_counter(adds_dq):
    q, lse = described(16, 1024, 16, 128), described(16, 16, 1024, dtype=np.float32)
    call = partial(numba_fa.attention_backward, q, q, q, q, q, lse, causal=True)
    assert kernel_names(call) == ["prepare", *["attention_backward"] * 2, "finish_dq"]
