"""The softmax scale, in the form that the kernels want."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..language.arithmetic import ONE
from ..language.declarations import struct
from ..language.types import Real, Registers
from .fragments import scale_row


@struct
class Scale(NamedTuple):
    """The softmax scales inside its exponentials. That needs a positive factor, which leaves the
    largest score the largest and -inf at -inf. Any other sign is applied to the scores first.
    """

    sign: Real  # 1, -1 or 0
    magnitude: Real  # |scale| log2(e)

    def apply_sign(self, scores: Registers) -> None:
        if self.sign != ONE:
            for m in range(scores.shape[0]):
                for r in range(2):
                    scale_row(scores, m, r, self.sign)


def split_scale(scale: float, real: Any) -> Scale:
    """On the host: `scale` for a kernel that computes in `real`."""
    magnitude, limits = abs(scale) * math.log2(math.e), np.finfo(real)
    if magnitude < float(limits.tiny):
        return Scale(0.0, 1.0)
    return Scale(math.copysign(1.0, scale), min(magnitude, float(limits.max)))
