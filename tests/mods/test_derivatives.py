"""A plain `score_mod` differentiates itself, to what finite differences give."""

import math
import sys

import numpy as np
import pytest

import numba_fa
from numba_fa.mods.derivatives import derivative_of

from .test_functions_compiled import opcodes
from .user_probe import configure, in_python, run

UNARY = (
    *(math.sqrt, math.cbrt, math.exp, math.exp2, math.expm1, math.log, math.log2, math.log10),
    *(math.log1p, math.sin, np.cos, math.tan, math.asin, np.arccos, math.atan, math.sinh),
)
TABLE, GAIN = np.linspace(1, 2, 8), 1.5
GAINS = (1, *np.linspace(1, 2, 39))


def smooth(score, batch, head, q, k):
    x, y = 0.5 + 0.1 * score, 2 + 0.2 * score
    if k < 16:
        for i, function in enumerate(UNARY):
            if i == k:
                return function(x)
    return (
        math.cosh(x) * math.tanh(y) + math.asinh(x) * math.acosh(y) + math.atanh(x),
        math.erf(x) - math.erfc(y) + math.atan2(x, y) + math.hypot(x, y),
        x**y + 2**x + x**-2 + math.pow(y, 0.5) + np.square(x) + math.log(x, y),
        y % x + math.fmod(y, x) + divmod(y, x)[1] + y // x + int(3 * y) * x + np.floor(y),
        abs(score) + math.copysign(x, score) + -x + (+y) + math.radians(x) + math.degrees(y),
        min(score, 0.1, x) + max((score, -x)) + np.minimum(x, 0.5) + np.fmax(score, q),
        np.clip(score, -0.5, a_max=x) + np.where(score > 0, x, y * y) + np.float64(x) / y,
        score * TABLE[q] * GAIN / len(TABLE) + TABLE[-1] + sum((x, y)) * isinstance(x, float),
    )[k % 8]


def numerically(function, step=1e-6):
    def at(shift):
        return in_python(lambda score, *place: function(score + shift, *place))

    return (at(step) - at(-step)) / (2 * step)


def test_every_rule_agrees_with_finite_differences():
    found = run("simulator", smooth, real=np.float64, change=derivative_of)
    np.testing.assert_allclose(found, numerically(smooth), rtol=1e-6, atol=1e-7)


def branches(score, batch, head, q, k):
    if k < len(TABLE) and TABLE[k] > 1.5:
        score *= score * TABLE[k]
    for i in range(2):
        score = math.tanh(score) if score > 0.2 * i else 2 * score
    return score * (1, 0.5, 3)[q % 3] / GAINS[k % 40] + (0.1, 0.2)[-(k % 2)]


def test_branches_loops_and_tuples(backend):
    found = run(backend, branches, change=derivative_of)
    np.testing.assert_allclose(found, numerically(branches), rtol=1e-4, atol=1e-5)


@pytest.mark.compiler
def test_the_derivative_of_a_sum_costs_nothing():
    def added(score, batch, head, q, k):
        return score + (TABLE[q - k] if q > k else -GAIN * k)

    found = opcodes(configure(added, change=derivative_of)[0])
    assert found == opcodes(configure(lambda s, b, h, q, k: TABLE.ndim * 1.0 or GAIN)[0])


@pytest.mark.compiler
def test_derivatives_compile_and_stay_in_float32():
    assert opcodes(configure(branches, change=derivative_of)[0])["MUFU.EX2"]

    def unary(score, batch, head, q, k):
        return (
            math.erf(score) ** GAIN
            + min(abs(score), k) / math.sqrt(score)
            + (score * TABLE[k] if k < len(TABLE) else np.tanh(score))
        )

    found = opcodes(configure(unary, change=derivative_of)[0])
    assert not any(name.startswith(("DADD", "DMUL", "DFMA")) for name in found)


def gradients(score_mod, **options):
    dout, q, k, v = np.random.default_rng(0).standard_normal((4, 1, 5, 2, 4))
    options |= {"score_mod": score_mod, "backend": "simulator"}
    out, lse = numba_fa.attention(q, k, v, return_lse=True, **options)
    return np.array(numba_fa.attention_backward(dout, q, k, v, out, lse, **options))


def test_attention_backward_needs_no_derivative_but_uses_a_given_one():
    def capped(score, b, h, i, j):
        return GAIN * math.tanh(score / GAIN)

    by_hand = gradients(capped, score_mod_derivative=lambda s, *_: 1 - math.tanh(s / GAIN) ** 2)
    np.testing.assert_allclose(gradients(capped), by_hand, rtol=1e-12)
    assert not gradients(capped, score_mod_derivative=lambda *_: 0.0)[:2].any()


def loops(score, b, h, i, j):
    for _ in range(i):
        score = math.sin(score)
    return score


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (loops, r"loop whose length.*score_mod_derivative\n.*\n *for _ in range"),
        (lambda s, b, h, i, j: math.lgamma(s * s + 1), r"lgamma has no derivative.*\n.*test_deriv"),
    ],
)
def test_what_cannot_be_differentiated_names_its_line(function, message):
    with pytest.raises(TypeError, match=message):
        gradients(function)


def test_tracing_neither_prints_nor_stops(capsys, monkeypatch):
    def noisy(score, b, h, i, j):
        print(score)
        breakpoint()
        return 3 * score

    monkeypatch.setattr(sys, "breakpointhook", lambda: pytest.fail("it stopped"))
    assert (run("simulator", noisy, change=derivative_of) == 3).all()
    assert not capsys.readouterr().out
