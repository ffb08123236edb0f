"""Computes the soft cap's tanh to float32's accuracy. `tanh.approx` would keep only 11 bits.

Most scores are far below their cap, and for those a short polynomial is enough.
"""

import numpy as np

from ...language.arithmetic import ONE, ZERO, exp2, fma, pinned, reciprocal, tanh, unroll
from ...language.declarations import device
from ...language.threads import any_lane
from ...language.types import Float32, Real, Registers
from ...spec.specialisation import Specialisation
from .fragments import index_of

# Below `_SMALL`, x + x^3 (c0 + c1 x^2 + ...) is a minimax fit with a relative error under 5e-9.
_SMALL = np.float32(0.6)
_C0, _C1, _C2, _C3, _C4 = np.array(
    [-0.333333, 0.13331924, -0.05378382, 0.020795932, -0.0058951075], np.float32
)
_TWO, _TWO_LOG2_E = np.float32(2), np.float32(2 / np.log(2))


@device
def replace_by_tanh(config: Specialisation, scores: Registers, factor: Real) -> None:
    """Replace each score s by tanh(s * factor). No result depends on the warp's other scores."""
    if config.is_float64:
        for i in unroll(range(scores.size)):
            scores[index_of(scores, i)] = tanh(scores[index_of(scores, i)] * factor)
    elif any_lane(not abs(_largest(scores) * factor) < _SMALL):
        for i in unroll(range(scores.size)):
            score = scores[index_of(scores, i)]
            small, large = _small_tanh(score, factor), _large_tanh(score * factor)
            scores[index_of(scores, i)] = small if abs(score * factor) < _SMALL else large
    else:
        for i in unroll(range(scores.size)):
            scores[index_of(scores, i)] = pinned(_small_tanh(scores[index_of(scores, i)], factor))


@device
def _largest(scores: Registers) -> Float32:
    left = right = ZERO
    for i in unroll(range(0, scores.size, 2)):
        left = max(left, abs(scores[index_of(scores, i)]))
        right = max(right, abs(scores[index_of(scores, i + 1)]))
    return max(left, right)


@device
def _small_tanh(score: Float32, factor: Float32) -> Float32:
    """Return tanh(score * factor). The leading term is not rounded before the sum is."""
    x = score * factor
    u = x * x
    return fma(score, factor, x * u * fma(fma(fma(fma(_C4, u, _C3), u, _C2), u, _C1), u, _C0))


@device
def _large_tanh(x: Float32) -> Float32:
    magnitude = fma(-_TWO, reciprocal(exp2(abs(x) * _TWO_LOG2_E) + ONE), ONE)
    return -magnitude if x < ZERO else magnitude
