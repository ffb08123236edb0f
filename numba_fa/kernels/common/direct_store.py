"""Writes a warp's matrix to global memory as the lanes hold it, in pairs of values."""

import numpy as np

from ...language.arithmetic import int32, unroll
from ...language.declarations import device
from ...language.memory import reinterpret, store_vector
from ...language.types import Registers
from ...spec.specialisation import Specialisation
from .fragments import column_of, first_column_of_warp, row_of
from .matrices import Matrix


@device
def store_pairs(config: Specialisation, out: Matrix, first_row: int, x: Registers) -> None:
    """Round the warp's matrix `x`, and write the part that `out` has room for."""
    first_column = first_column_of_warp(config)
    for m in unroll(range(x.shape[0])):
        for r in unroll(range(2)):
            row = int32(first_row + row_of(m, r))
            for n in unroll(range(x.shape[1])):
                if row < out.rows and first_column + 8 * n < config.head_dim_v:
                    target = out.at(row, first_column + column_of(n, 0))
                    if out.element.is_operand:
                        pair = out.element.pack(x[m, n, r, 0], x[m, n, r, 1])
                        reinterpret(target, np.uint32)[0] = pair
                    else:
                        store_vector(target, (x[m, n, r, 0], x[m, n, r, 1]))
