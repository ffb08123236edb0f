"""Computes the soft cap's tanh to float32's accuracy. `tanh.approx` would keep only 11 bits.

Most scores are far below their cap, and for those a short rational function is enough.
"""

import numpy as np

from ...language.arithmetic import ONE, ZERO, exp2, fma, pinned, reciprocal, tanh, unroll
from ...language.declarations import device
from ...language.threads import any_lane
from ...language.types import Float32, Real, Registers
from ...spec.specialisation import Specialisation
from .fragments import index_of

# Below `_SMALL`, x (a + b v + c / v) with v = x^2 + d is a fit with a relative error under 2e-8.
# The last term is tanh's nearest pair of poles. Roundings raise the error to about 2^-22.
_SMALL = np.float32(0.75)
_A, _B, _C, _D = np.array([0.1945725, -0.0037564216, 2.0139759, 2.4720054], np.float32)
_TWO, _TWO_LOG2_E = np.float32(2), np.float32(2 / np.log(2))


@device
def replace_by_tanh(config: Specialisation, scores: Registers, factor: Real) -> None:
    """Replace each score s by tanh(s * factor). No result depends on the warp's other scores."""
    if config.is_float64:
        for i in unroll(range(scores.size)):
            scores[index_of(scores, i)] = tanh(scores[index_of(scores, i)] * factor)
    elif any_lane(not abs(_largest(scores) * factor) < _SMALL):
        for i in unroll(range(scores.size)):
            x = scores[index_of(scores, i)] * factor
            small, large = _small_tanh(x), _large_tanh(x)
            scores[index_of(scores, i)] = small if abs(x) < _SMALL else large
    else:
        for i in unroll(range(scores.size)):
            scores[index_of(scores, i)] = pinned(_small_tanh(scores[index_of(scores, i)] * factor))


@device
def _largest(scores: Registers) -> Float32:
    left = right = ZERO
    for i in unroll(range(0, scores.size, 2)):
        left = max(left, abs(scores[index_of(scores, i)]))
        right = max(right, abs(scores[index_of(scores, i + 1)]))
    return max(left, right)


@device
def _small_tanh(x: Float32) -> Float32:
    v = fma(x, x, _D)
    return x * fma(_C, reciprocal(v), fma(_B, v, _A))


@device
def _large_tanh(x: Float32) -> Float32:
    magnitude = fma(-_TWO, reciprocal(exp2(abs(x) * _TWO_LOG2_E) + ONE), ONE)
    return -magnitude if x < ZERO else magnitude
