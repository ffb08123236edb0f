"""The soft cap's tanh, on both sides of where its formula changes."""

import numpy as np
import pytest

from ..support import assert_same_bits, attend, small_config

CAP = 32.0


def capped(backend, kernel, scores):
    """With a single key, a query's lse is its score."""
    q, k = np.zeros((1, len(scores), 1, 16), np.float16), np.zeros((1, 1, 1, 16), np.float16)
    q[0, :, 0, 0], k[..., 0] = scores, 1
    options = {"scale": 1.0, "softcap": CAP, "return_lse": True, "config": small_config(kernel)}
    return attend(backend, q, k, k, **options)[1].ravel()


@pytest.mark.parametrize("kernel", ["simple", "mma", "wgmma"])
def test_capped_scores_have_float32s_accuracy(backend, kernel):
    sizes = np.r_[np.geomspace(1e-3, 8, 16), np.linspace(8, 32, 72), np.geomspace(32, 60_000, 16)]
    scores = (sizes * np.resize([1, -1], len(sizes))).astype(np.float16)
    expected = CAP * np.tanh(scores.astype(np.float64) / CAP)
    np.testing.assert_allclose(capped(backend, kernel, scores), expected, rtol=2**-21)


@pytest.mark.parametrize("kernel", ["simple", "mma", "wgmma"])
def test_a_large_score_changes_no_bit_of_its_neighbours(backend, kernel):
    small = np.linspace(-19, 19, 15)
    assert_same_bits(*(capped(backend, kernel, [*small, last])[:-1] for last in (0, 500)))
