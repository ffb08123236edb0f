"""Splits the softmax scale and the soft cap into the factors that the kernels apply."""

import math
from typing import NamedTuple

import numpy as np

from ...language.arithmetic import ONE, ZERO
from ...language.declarations import struct
from ...language.types import Real, Registers
from ...spec.scalars import Scalars
from ...spec.specialisation import Specialisation
from .fragments import scale_rows
from .soft_cap import replace_by_tanh

LOG2_E = math.log2(math.e)
_TINY = np.finfo(np.float32).tiny


@struct
class Scale(NamedTuple):
    """The softmax multiplies by `magnitude` inside its exponentials.

    `magnitude` must be positive, so that the largest score stays the largest and -inf stays -inf.
    Whatever else the scale and the cap need is applied to the scores beforehand. With
    `scales_first`, everything is applied beforehand, and `magnitude` is just log2(e).
    """

    factor: Real  # this is the scale's sign (1, -1 or 0), or scale / cap with a soft cap
    magnitude: Real  # this is |scale| log2(e), or cap log2(e) with a soft cap
    cap: Real  # this is used only with a soft cap and `scales_first`
    per_logit: Real  # log2(e) / magnitude converts a logit to the units of the softmax's input

    def prepare(self, config: Specialisation, scores: Registers) -> None:
        self.apply_tanh(config, scores)
        self.apply_factor(config, scores)

    def apply_tanh(self, config: Specialisation, scores: Registers) -> None:
        """If there is a soft cap, replace each score s by tanh(s * factor)."""
        if config.softcapped:
            replace_by_tanh(config, scores, self.factor)

    def apply_factor(self, config: Specialisation, scores: Registers) -> None:
        """Multiply the scores by `outer_factor`, unless a bias does that as it is added."""
        if not config.bias:
            factor = self.outer_factor(config)
            if config.scales_first or (not config.softcapped and factor != ONE):
                scale_rows(scores, factor)

    def times(self, config: Specialisation, descale: Real) -> "Scale":
        """Return the scale for scores that must also be multiplied by `descale`."""
        factor, magnitude, cap, per_logit = self
        if config.softcapped or config.scales_first or config.adds_logits:
            return Scale(factor * descale, magnitude, cap, per_logit)
        magnitude *= abs(descale)
        if magnitude < _TINY:
            return Scale(ZERO, ONE, cap, per_logit)
        return Scale(-factor if descale < ZERO else factor, magnitude, cap, per_logit)

    def outer_factor(self, config: Specialisation) -> Real:
        """Return the part of the scale or the cap that `magnitude` leaves out."""
        return self.cap if config.softcapped else self.factor


def split_scale(config: Specialisation, scalars: Scalars, head_dim: int) -> Scale:
    """Return the `Scale` for a call. This runs on the host."""
    scale, softcap = scalars.softmax_scale(head_dim), scalars.softcap
    tiny, largest = float(np.finfo(config.real).tiny), float(np.finfo(config.real).max)
    inner = math.copysign(min(abs(scale) / (softcap or 1), largest), scale)
    magnitude = (softcap or abs(scale)) * LOG2_E
    # A sink or a slope is divided by the magnitude, and must stay in range.
    if config.scales_first or (config.adds_logits and not 2**-20 < magnitude < 2**20):
        return Scale(inner, LOG2_E, softcap or 0.0, 1.0)
    if magnitude < tiny:
        return Scale(0.0, 1.0, 0.0, LOG2_E)
    factor = inner if softcap else math.copysign(1.0, scale)
    return Scale(factor, min(magnitude, largest), 0.0, LOG2_E / magnitude)
