"""The softmax scale and the soft cap, in the form that the kernels want."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..config import Specialisation
from ..language.arithmetic import ONE, tanh, unroll
from ..language.declarations import struct
from ..language.types import Real, Registers
from .fragments import scale_row


@struct
class Scale(NamedTuple):
    """The softmax scales inside its exponentials. That needs a positive `magnitude`, which leaves
    the largest score the largest and -inf at -inf. The rest is done to the scores first.
    """

    factor: Real  # the scale's sign: 1, -1 or 0. With a soft cap, scale / cap.
    magnitude: Real  # |scale| log2(e). With a soft cap, cap log2(e).

    def prepare(self, config: Specialisation, scores: Registers) -> None:
        if config.softcapped:
            for m in unroll(range(scores.shape[0])):
                for n in unroll(range(scores.shape[1])):
                    for r in range(2):
                        scores[m, n, r, 0] = tanh(scores[m, n, r, 0] * self.factor)
                        scores[m, n, r, 1] = tanh(scores[m, n, r, 1] * self.factor)
        elif self.factor != ONE:
            for m in range(scores.shape[0]):
                for r in range(2):
                    scale_row(scores, m, r, self.factor)


def split_scale(scale: float, softcap: float | None, real: Any) -> Scale:
    """On the host: `scale` and `softcap` for a kernel that computes in `real`."""
    tiny, largest = float(np.finfo(real).tiny), float(np.finfo(real).max)
    magnitude = (softcap or abs(scale)) * math.log2(math.e)
    if magnitude < tiny:
        return Scale(0.0, 1.0)
    factor = min(abs(scale) / softcap, largest) if softcap else 1.0
    return Scale(math.copysign(factor, scale), min(magnitude, largest))
