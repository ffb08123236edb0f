"""A table's gradient is summed by diagonals only if all scores of a diagonal add to it alike."""

import numpy as np
import pytest

from numba_fa.mods.derivatives import gradients_of
from numba_fa.mods.functions import capture

TABLE = np.zeros((2, 64), np.float32)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda s, b, h, i, j: s + TABLE[h, i - j], True),
        (lambda s, b, h, i, j: s + TABLE[b, min(abs(j + 1 - i) // 4, 9)], True),
        (lambda s, b, h, i, j: s + TABLE[h, 0] * (-i + j), True),
        (lambda s, b, h, i, j: s + TABLE[h, i - j] if i >= j else s, True),
        (lambda s, b, h, i, j: s * i + TABLE[h, 0], True),
        (lambda s, b, h, i, j: s + TABLE[h, j], False),
        (lambda s, b, h, i, j: s + TABLE[h, i + j], False),
        (lambda s, b, h, i, j: s + TABLE[h, i // 8 - j // 8], False),
        (lambda s, b, h, i, j: s + TABLE[h, i - j] * j, False),
        (lambda s, b, h, i, j: s + TABLE[h, i - j] if j > 3 else s, False),
        (lambda s, b, h, i, j: s + TABLE[h, i - j] if s > 0 else s, False),
        (lambda s, b, h, i, j: s * TABLE[h, i - j], False),
        (lambda s, b, h, i, j: np.tanh(s + TABLE[h, i - j]), False),
    ],
)
def test_which_gradients_are_alike_along_diagonals(function, expected):
    snapshot, _ = capture(function, "score_mod", (*"sbhij",))
    specialised = snapshot.specialise((("float32", 2),), np.float32, np.float32)
    assert gradients_of(specialised, (0,), "float32")[1] == expected
