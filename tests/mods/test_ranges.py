"""A kernel leaves out the check of an index only where the sizes show that it cannot fail."""

import random
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import numba_fa

from ..gpus import GPUS
from ..support.planning import launches_of

TABLE, IDS = np.zeros(12, np.float32), np.zeros(8, np.int32)
Q, K = np.zeros((2, 5, 3, 8), np.float16), np.zeros((2, 8, 3, 8), np.float16)


def is_unchecked(index, table=TABLE, **options):
    def score_mod(s, b, h, i, j):
        return s + table[index(b, h, i, j)]

    call = partial(numba_fa.attention, Q, K, K, score_mod=score_mod, **options)
    function = launches_of(call, GPUS["sm_90"])[-1].config.score_mod
    return function.arrays.index(("float32", table.ndim)) in function.unchecked


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (lambda b, h, i, j: i - j + 7, True),
        (lambda b, h, i, j: i - j + 8, False),
        (lambda b, h, i, j: i - j + 6, False),
        (lambda b, h, i, j: abs(i - j) + 2 * h, True),
        (lambda b, h, i, j: (i * 1000 + j) % 12, True),
        (lambda b, h, i, j: j * 2**30 // 2**30, False),
        (lambda b, h, i, j: IDS[j], False),
        (lambda b, h, i, j: min(max(IDS[j], 0), 11), True),
        (lambda b, h, i, j: len(IDS) + i - b, False),
        (lambda b, h, i, j: len(IDS) + h + b, True),
        (lambda b, h, i, j: 12 if j > 6 else 0, False),
        (lambda b, h, i, j: 12 if j in {6, 7} else 0, False),
        (lambda b, h, i, j: (0,)[1] + 12 if j > 6 else 0, False),
    ],
)
def test_which_indices_are_proved(index, expected):
    assert is_unchecked(index) == expected


@pytest.mark.parametrize("step", [2, -1])
def test_an_array_whose_rows_are_not_contiguous_keeps_its_checks(step):
    assert not is_unchecked(lambda b, h, i, j: j, np.zeros(24, np.float32)[::step])


def test_lengths_on_the_device_prove_nothing():
    assert not is_unchecked(lambda b, h, i, j: j, key_range=np.array([[0, 8], [0, 8]]))


def test_a_proved_index_is_in_range_for_every_score():
    draw, proved = random.Random(0), 0
    forms = "{}+{}", "{}-{}", "{}*{}", "{}//{}", "{}%{}", "min({},{})", "max({},{})", "abs({}-{})"

    def expression(depth):
        if not depth:
            return draw.choice([*"bhij", "2", "3", "(-2)", "7"])
        return f"({draw.choice(forms).format(expression(depth - 1), expression(depth - 1))})"

    for _ in range(150):
        index = eval(f"lambda b, h, i, j: {expression(2)}")
        if is_unchecked(index):
            proved += 1
            for at in np.ndindex(2, 3, 5, 8):
                with suppress(ZeroDivisionError):  # a kernel still checks for that
                    assert 0 <= index(*at) < len(TABLE)
    assert proved > 30


def test_a_clamped_tensor_of_32_bits_is_proved():
    torch = pytest.importorskip("torch")
    q, table, ids = map(torch.from_numpy, (K, TABLE, IDS))

    def score_mod(s, b, h, i, j):
        return s + table[ids[j].clamp(0, 11)]

    call = partial(numba_fa.attention, q, q, q, score_mod=score_mod)
    assert launches_of(call, GPUS["sm_90"])[-1].config.score_mod.unchecked == (0, 1)
