"""Builds a warp's products with tiles of fp8, which it widens after `ldmatrix`.

`ldmatrix` moves pairs of bytes, so a lane gets other columns than `mma` expects of it. Both
products take the columns in the order that they come in, and never move them between lanes.
"""

import numpy as np

from ...language.arithmetic import ZERO, int32, unroll
from ...language.declarations import device
from ...language.memory import load_vector, ptr, registers, reinterpret
from ...language.threads import from_lane, thread_index
from ...language.types import Registers
from ...ptx.ampere import ldmatrix, ldmatrix_transposed
from ...spec.ampere import AmpereSpecialisation
from ..common.conversion import widen_pair
from ..common.fragments import first_row_of_warp, row_of
from ..common.shared_tiles import SharedTile


@device
def add_float8_product_transposed(
    config: AmpereSpecialisation, c: Registers, q: SharedTile, k: SharedTile
) -> None:
    """Add q @ k.T to the fragments `c`. A lane has four neighbouring columns of both."""
    lane, operand = thread_index() % 32, config.operand
    a = registers((config.m_tiles, 4), np.uint32(0))
    raw, b = registers((config.pv_steps, 2, 2), np.uint32(0)), registers((2,), np.uint32(0))
    lane_row = first_row_of_warp(config, thread_index() // 32) + row_of(0, 0)
    for step in unroll(range(config.qk_steps)):
        for i in unroll(range(2 * config.m_tiles)):
            m, r = i // 2, i % 2
            chunk = q.at(8 * i, 2 * step, lane_row, lane % 4 // 2)
            a[m, r], a[m, 2 + r] = load_vector(ptr(reinterpret(chunk, np.uint32), lane % 2 * 2), 2)
        for n in unroll(range(config.key_tiles)):
            if step % 2 == 0 and n % 2 == 0:  # one load serves two steps and two tiles
                row = k.at(8 * n, step, lane % 8 + lane // 16 * 8, lane // 8 % 2)
                ldmatrix(ptr(raw, n // 2), row)
            word = raw[n // 2, n % 2, step % 2]
            b[0], b[1] = widen_pair(operand, word, 0, 1), widen_pair(operand, word, 2, 3)
            for m in unroll(range(config.m_tiles)):
                operand.mma(ptr(c, m, n), ptr(a, m), ptr(b))


@device
def add_float8_product(
    config: AmpereSpecialisation, c: Registers, p: Registers, v: SharedTile
) -> None:
    """Add p @ v to `c`. Of each two tiles, one gets the even columns and one the odd ones."""
    lane, operand = thread_index() % 32, config.operand
    a = registers((config.m_tiles, 4), np.uint32(0))
    raw, b = registers((2, 2), np.uint32(0)), registers((2,), np.uint32(0))
    for step in unroll(range(config.pv_steps)):
        for m in unroll(range(config.m_tiles)):
            for i in unroll(range(4)):
                n, r = 2 * step + i // 2, i % 2
                a[m, i] = operand.pack(p[m, n, r, 0], p[m, n, r, 1])
        for n in unroll(range(config.out_tiles)):
            if n % 4 == 0:
                ldmatrix_transposed(ptr(raw), v.at(16 * step, n // 2, lane % 16, lane // 16))
            for half in unroll(range(2)):
                b[half] = widen_pair(operand, raw[n // 2 % 2, half], n % 2, n % 2 + 2)
            for m in unroll(range(config.m_tiles)):
                operand.mma(ptr(c, m, n), ptr(a, m), ptr(b))


@device
def restore_columns(c: Registers) -> None:
    """Bring the sums of `add_float8_product` into the usual layout of fragments."""
    lane, mixed = thread_index() % 32, registers((2, 2), ZERO)
    for m in unroll(range(c.shape[0])):
        for n in unroll(range(0, c.shape[1], 2)):
            for r in unroll(range(2)):
                for i in unroll(range(4)):
                    mixed[i // 2, i % 2] = c[m, n + i // 2, r, i % 2]
                for i in unroll(range(4)):
                    half, j = i // 2, i % 2
                    owner = int32(lane // 4 * 4 + 2 * half + lane % 4 // 2)
                    first, second = from_lane(mixed[j, 0], owner), from_lane(mixed[j, 1], owner)
                    c[m, n + half, r, j] = second if lane % 2 else first
