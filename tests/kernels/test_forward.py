"""Every kernel against the reference."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import numba_fa
from numba_fa import KernelConfig

from ..support import assert_accurate, assert_same_bits, attend, bfloat16, random_qkv, small_config
from .cases import cases

KERNEL_DTYPES = [
    ("wgmma", np.float16),
    ("wgmma", bfloat16),
    ("mma", np.float16),
    ("mma", bfloat16),
    ("simple", np.float16),
    ("simple", bfloat16),
    ("simple", np.float32),
    ("simple", np.float64),
]
CAUSAL = st.sampled_from([False, True, "top_left"])


@st.composite
def scattered(draw, array):
    """The same values in a view with any order of axes, gaps, direction and offset. NaN between."""
    style = draw(st.sampled_from(["contiguous", "whole rows", "anything"]))
    if style == "contiguous":
        return array
    if style == "whole rows":
        order, last_step, offset = [*draw(st.permutations(range(3))), 3], 1, 0
    else:
        order = draw(st.permutations(range(4)))
        last_step, offset = draw(st.sampled_from([1, 2, -1])), draw(st.integers(0, 15))
    steps = [*(draw(st.sampled_from([1, 2, -1])) for _ in range(3)), last_step]
    room = [abs(steps[axis]) * array.shape[axis] + (8 if axis == 3 else 1) for axis in order]
    raw = np.full(np.prod(room) * array.itemsize + 16, 0xFF, np.uint8)
    buffer = np.ndarray(room, array.dtype, raw, offset).transpose(np.argsort(order))
    inside = buffer[tuple(slice(abs(step) * n) for step, n in zip(steps, array.shape, strict=True))]
    view = inside[tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    return view


WHOLE_CHUNKS = [(*pair, 16, 16) for pair in KERNEL_DTYPES]
ODD_DIMS = [(*pair, 5, 27) for pair in KERNEL_DTYPES]


@cases(
    ("kernel", "dtype", "dim", "dim_v"),
    WHOLE_CHUNKS + ODD_DIMS,
    not_simulated=WHOLE_CHUNKS[::2] + ODD_DIMS[1::2],  # each kernel still gets both
)
def test_any_shape_and_strides(backend, kernel, dtype, dim, dim_v):
    @seed(f"{kernel} {dtype.__name__} {dim}")  # or all would get the same few examples
    @settings(max_examples=4 if backend == "simulator" else 60)
    @given(st.data())
    def check(data):
        longest = 36 if backend == "simulator" else 300
        kv_heads = data.draw(st.integers(1, 2))
        q, k, v = random_qkv(
            data.draw(st.integers(1, longest)),
            data.draw(st.integers(1, longest)),
            batch=data.draw(st.integers(1, 2)),
            heads=kv_heads * data.draw(st.integers(1, 2)),
            kv_heads=kv_heads,
            dim=dim,
            dim_v=dim_v,
            dtype=dtype,
            seed=data.draw(st.integers(0, 999)),
        )
        scale = data.draw(st.sampled_from([None, 1.0, -0.4]))
        options = {"causal": data.draw(CAUSAL), "scale": scale}
        views = [data.draw(scattered(x)) for x in (q, k, v)]
        out = data.draw(st.none() | scattered(np.full((*q.shape[:3], dim_v), np.nan, dtype)))
        config = small_config(kernel)
        result = attend(backend, *views, out=out, return_lse=True, config=config, **options)
        assert_accurate(result, q, k, v, **options)

    check()


@cases(
    ("dim", "dim_v"),
    [
        *((dim, dim) for dim in (1, 64, 80, 96, 100, 128, 160, 256)),
        *[(8, 256), (40, 72), (192, 128), (255, 3)],
    ],
    not_simulated=[(64, 64), (96, 96), (128, 128), (160, 160)],  # the others have their tiles
)
def test_head_dims_with_default_tiles(backend, kernel, dim, dim_v):
    slow = (backend, kernel) == ("simulator", "simple")
    queries, keys = (5, 9) if slow else (70, 133) if backend == "simulator" else (333, 777)
    if (backend, kernel) == ("simulator", "mma") and 64 < max(dim, dim_v) <= 192:
        keys = 69  # its blocks are shorter there
    q, k, v = random_qkv(queries, keys, dim=dim, dim_v=dim_v, dtype=bfloat16)
    result = attend(backend, q, k, v, causal=True, return_lse=True, config=KernelConfig(kernel))
    assert_accurate(result, q, k, v, causal=True)


@pytest.mark.parametrize("kernel", ["simple", "mma"])
@pytest.mark.parametrize(
    "tiles",
    [(16, 16, 1), (48, 32, 3), (64, 48, 2), (128, 16, 8), (256, 32, 8), (96, 128, 6)],
    ids=str,
)
def test_tile_sizes(backend, kernel, tiles):
    config = KernelConfig(kernel, **dict(zip(("block_q", "block_k", "warps"), tiles, strict=True)))
    dim, dim_v = (64, 24) if kernel == "mma" else (8, 8) if backend == "simulator" else (24, 24)
    q, k, v = random_qkv(tiles[0] + 3, tiles[1] + 9, dim=dim, dim_v=dim_v)
    assert_accurate(attend(backend, q, k, v, return_lse=True, config=config), q, k, v)


@pytest.mark.parametrize("name", ["smollm2_gqa", "vit"])
def test_real_activations(backend, kernel, name):
    data = np.load(Path(__file__).parent.parent / "data" / f"{name}.npz")
    q, k, v = data["q"], data["k"], data["v"]
    if backend == "simulator":  # one head's last queries, which see the most keys
        head = {"simple": 0, "mma": 1, "wgmma": -1}[kernel]
        kv_head = head * k.shape[2] // q.shape[2]
        q, k, v = q[:, :, [head]], k[:, :, [kv_head]], v[:, :, [kv_head]]
        q = q[:, -16 if kernel == "simple" else -70 :]
    config = KernelConfig(kernel, block_q=16 if q.shape[1] == 16 else None)
    options = {"causal": bool(data["causal"]), "scale": float(data["scale"])}
    result = attend(backend, q, k, v, return_lse=True, config=config, **options)
    assert_accurate(result, q, k, v, **options)


@cases(
    ("scale", "causal"),
    product([0.0, -0.0, -3.0, 1e-30, 1e-300, 50.0, 1e6, np.float32(0.5), 2], [False, True]),
    not_simulated=[(1e-30, False), (50.0, False), (0.5, False), (2, False)],
)
def test_any_finite_scale(backend, kernel, scale, causal):
    q, k, v = random_qkv(20, 21 if backend == "simulator" else 37, dtype=bfloat16)
    options = {"scale": scale, "causal": causal}
    result = attend(backend, q, k, v, return_lse=True, config=small_config(kernel), **options)
    assert_accurate(result, q, k, v, **options)


def test_a_scale_past_float32_picks_the_best_key(backend, kernel):
    q, k, v = random_qkv(20, 37)
    out = attend(backend, q, k, v, scale=1e300, config=small_config(kernel))
    best = (q[0, :, 0].astype(float) @ k[0, :, 0].astype(float).T).argmax(axis=1)
    assert_same_bits(out, v[:, best])


@pytest.mark.parametrize("growth", [3, 30, 3000, -3000])
def test_scores_that_keep_growing_or_shrinking(backend, kernel, growth):
    keys = 70 if backend == "simulator" else 150
    q, k, v = random_qkv(9, keys, dtype=bfloat16)
    q[..., 0], k[0, :, 0, 0] = 4, np.linspace(-growth, growth, keys)
    assert_accurate(attend(backend, q, k, v, return_lse=True, config=small_config(kernel)), q, k, v)


@pytest.mark.parametrize("causal", [False, True])
def test_memory_past_the_ends_is_neither_used_nor_written(backend, kernel, causal):
    q, k, v = random_qkv(19, 21, batch=2, dim=24)

    def surrounded(x):
        room = np.full((2, x.shape[1] + 40, 1, 64), np.nan, x.dtype)
        room[:, : x.shape[1], :, :24] = x
        return room[:, : x.shape[1], :, :24]

    out = surrounded(np.zeros_like(q))
    views = map(surrounded, (q, k, v))
    attend(backend, *views, out=out, causal=causal, config=small_config(kernel))
    assert_accurate(out, q, k, v, causal=causal)
    assert np.isnan(out.base).sum() == out.base.size - out.size


def test_keys_broadcast_over_the_batch(backend, kernel):
    q, k, v = random_qkv(5, 20, batch=2, heads=2)
    k, v = (np.broadcast_to(x[:1, :, :1], x.shape) for x in (k, v))
    assert_accurate(attend(backend, q, k, v, config=small_config(kernel)), q, k, v)


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "dtype"), KERNEL_DTYPES)
@pytest.mark.parametrize("causal", [False, True])
def test_long_sums_of_values_that_do_not_cancel(kernel, dtype, causal):
    q, k, v = random_qkv(300, 20_001, heads=2, dim=128, dtype=dtype)
    v = (v.astype(float) / 16 + 1.5).astype(dtype)
    result = attend("cuda", q, k, v, causal=causal, return_lse=True, config=KernelConfig(kernel))
    assert_accurate(result, q, k, v, causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_a_full_gpu_gives_the_same_right_bits_every_time(cupy, kernel, dim, causal):
    q, k, v = random_qkv(515, 643, batch=5, heads=12, kv_heads=4, dim=dim, dtype=bfloat16)
    options = {"causal": causal, "config": KernelConfig(kernel)}
    first = attend("cuda", q, k, v, **options)
    assert_accurate(first, q, k, v, causal=causal)
    inputs, expected = [cupy.asarray(x) for x in (q, k, v)], cupy.asarray(first.view(np.uint16))
    for _ in range(200):
        assert (numba_fa.attention(*inputs, **options).view(np.uint16) == expected).all()
