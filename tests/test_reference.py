import math

import numpy as np
import pytest

from numba_fa import reference

from .support import random_qkv


def test_a_case_worked_by_hand():
    q, k, v = [[math.log(3)]], [[0.0], [1.0]], [[4.0, 0.0], [8.0, 1.0]]
    out, lse = reference.attention(q, k, v, return_lse=True)
    np.testing.assert_allclose(out, [[7.0, 0.75]])  # the weights are 1/4 and 3/4
    np.testing.assert_allclose(lse, [math.log(4)])


@pytest.mark.parametrize("causal", [False, "top_left"])
def test_equals_pytorch(torch, causal):
    q, k, v = (
        x.swapaxes(1, 2)
        for x in random_qkv(7, 11, batch=2, heads=6, kv_heads=2, dim_v=5, dtype=float)
    )
    expected = torch.nn.functional.scaled_dot_product_attention(
        *map(torch.from_numpy, (q, k, v)), is_causal=bool(causal), scale=0.3, enable_gqa=True
    )
    out = reference.attention(q, k, v, causal=causal, scale=0.3, layout="bhsd")
    np.testing.assert_allclose(out, expected.numpy(), atol=1e-14)


def test_refuses_arrays_that_would_only_broadcast():
    q, k, v = random_qkv(3, 3, batch=2)
    with pytest.raises(ValueError, match="do not belong together"):
        reference.attention(q, k[:1], v[:1])


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"window": (2, 0)}, ["01110", "00111"]),
        ({"window": (0, 1)}, ["00011", "00001"]),
        ({"window": (1, None)}, ["00111", "00011"]),
        ({"window": (None, 0)}, ["11110", "11111"]),
        ({"window": (0, 3), "causal": "top_left"}, ["10000", "01000"]),
    ],
)
def test_a_window_is_measured_from_the_diagonal(options, seen):
    weights = reference.attention(np.zeros((2, 1)), np.zeros((5, 1)), np.eye(5), **options)
    assert ["".join(str(int(x > 0)) for x in row) for row in weights] == seen


def test_a_soft_cap_worked_by_hand():
    q, k, v = [[1e6]], [[0.0], [1.0]], [[4.0], [8.0]]
    np.testing.assert_allclose(reference.attention(q, k, v, softcap=math.log(3)), [[7.0]])
