"""Boolean masks and key ranges, in every kernel."""

import numpy as np
import pytest

import numba_fa

from ..support import (
    assert_accurate,
    assert_same_bits,
    attend,
    check_attention,
    int32,
    random_mask,
    random_qkv,
    small_config,
)


def test_rows_that_are_all_masked(backend, kernel):
    mask = np.ones((8, 8), bool)
    mask[4:] = False
    q, k, v = random_qkv(8, 8, dim=8)
    out, lse = check_attention(backend, q, k, v, mask=mask, config=small_config(kernel))
    assert not out[:, 4:].any()
    assert (lse[..., 4:] == -np.inf).all()


def test_a_masked_key_that_is_nan(backend, kernel):
    q, k, v = random_qkv(1, 2, dim=8)
    k[:, 1] = np.nan
    out = attend(backend, q, k, v, mask=np.array([True, False]), config=small_config(kernel))
    assert_same_bits(out, v[:, :1])


def test_a_mask_that_hides_everything(backend, kernel):
    q, k, v = random_qkv(20, 70, dim=8)
    options = {"mask": np.array(False), "return_lse": True, "config": small_config(kernel)}
    out, lse = attend(backend, q, k, v, out=np.ones_like(q), **options)
    assert not out.any()
    assert (lse == -np.inf).all()


MASKS = {
    "keys": lambda: random_mask(35),
    "queries": lambda: random_mask(19, 1),
    "heads": lambda: random_mask(2, 19, 35),
    "padding": lambda: random_mask(2, 1, 1, 35),
    "stride 0": lambda: np.broadcast_to(random_mask(2, 1, 19, 35), (2, 2, 19, 35)),
    "transposed": lambda: random_mask(35, 19, 2, 2).T,
    "reversed, with gaps": lambda: random_mask(2, 2, 19, 71)[::-1, :, ::-1, 1::2],
}


@pytest.mark.parametrize(
    ("kernel", "form"),
    [("simple", "transposed"), ("wgmma", "transposed"), *(("mma", x) for x in MASKS)],
)
def test_a_mask_broadcasts_and_has_any_strides(backend, kernel, form):
    q, k, v = random_qkv(19, 35, batch=2, heads=2, kv_heads=1, dim=8)
    check_attention(backend, q, k, v, mask=MASKS[form](), config=small_config(kernel))


def test_a_mask_for_one_head_with_two_axes(backend):
    q, k, v = random_qkv(19, 35, dim=8)
    mask = random_mask(1, 1, 19, 35)
    out = attend(backend, *(x[0, :, 0] for x in (q, k, v)), mask=mask, config=small_config("mma"))
    assert_accurate(out[None, :, None], q, k, v, mask=mask)


def test_single_pairs_at_the_corners_of_blocks_are_seen(backend, kernel):
    rows, keys = [0, 63, 64, 127, 128], [96, 31, 32, 95, 0]
    q, k, v = random_qkv(129, 97, dim=8)
    mask = np.zeros((129, 97), bool)
    mask[rows, keys] = True
    expected = np.zeros_like(q)
    expected[:, rows] = v[:, keys]
    out = attend(backend, q, k, v, mask=mask, config=small_config(kernel))
    np.testing.assert_array_equal(out, expected)


def test_nan_outside_the_key_range_is_not_seen(backend, kernel):
    key_range = int32([[0, 50], [0, 21], [19, 50], [16, 32], [20, 23], [7, 7], [50, 50]])
    q, k, v = random_qkv(18, 50, batch=len(key_range), dim=8)
    for b, (first, end) in enumerate(key_range):
        k[b, :first] = v[b, :first] = k[b, end:] = v[b, end:] = np.nan
    out, _ = check_attention(backend, q, k, v, key_range=key_range, config=small_config(kernel))
    assert not out[5:].any()


def test_a_key_range_does_not_move_the_diagonal(backend):
    q, k, v = random_qkv(20, 30, dim=8)
    options = {"key_range": int32([[13, 25]]), "causal": True, "config": small_config("mma")}
    _, lse = attend(backend, 0 * q, k, v, return_lse=True, **options)
    np.testing.assert_allclose(np.exp(lse[0, 0]), np.clip(np.arange(20) - 2, 0, 12), rtol=1e-5)


@pytest.mark.gpu
def test_a_mask_whose_offsets_pass_2_to_the_31(cupy, kernel):
    q, k, v = random_qkv(20, 40, batch=3, dim=8)
    mask = random_mask(3, 1, 20, 40)
    far_apart = cupy.zeros((3, 1, 20, 2**26), bool)[..., :40]
    far_apart[...] = cupy.asarray(mask)
    arrays = map(cupy.asarray, (q, k, v))
    out = numba_fa.attention(*arrays, mask=far_apart, config=small_config(kernel))
    assert_accurate(out.get(), q, k, v, mask=mask)
