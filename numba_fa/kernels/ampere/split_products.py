"""Builds a warp's products of float32 matrices from `mma`s on their bfloat16 terms.

The tensor cores round each sum toward zero. To keep that from adding up, the small products get an
accumulator of their own, and each step's result joins the running sum by an ordinary addition.
"""

import numpy as np

from ...language.arithmetic import ZERO, unroll
from ...language.declarations import device
from ...language.memory import ptr, registers
from ...language.threads import thread_index
from ...language.types import Registers
from ...ptx.ampere import ldmatrix, ldmatrix_transposed
from ...spec.ampere import AmpereSpecialisation
from ..common.conversion import split_pair, terms_of
from ..common.fragments import add_to
from ..common.shared_tiles import SharedTile
from .operands import Operand


@device
def add_split_product_transposed(
    config: AmpereSpecialisation, c: Registers, q: Operand, k: SharedTile
) -> None:
    """Add q @ k.T to the fragments `c`, which must be zeros."""
    lane, small = thread_index() % 32, registers((config.m_tiles, config.key_tiles, 2, 2), ZERO)
    a = registers((config.m_tiles, config.terms, 4), np.uint32(0))
    b = registers((config.terms, 2, 2), np.uint32(0))
    for step in unroll(range(config.qk_steps)):
        for m in unroll(range(config.m_tiles)):
            for term in unroll(range(config.terms)):
                row = q.tile.term(term).at(16 * m, 2 * step, q.lane_row, q.lane_chunk)
                ldmatrix(ptr(a, m, term), row)
        for n in unroll(range(config.pv_steps)):
            for term in unroll(range(config.terms)):
                row = k.term(term).at(16 * n, 2 * step, lane % 8 + lane // 16 * 8, lane // 8 % 2)
                ldmatrix(ptr(b, term), row)
            _multiply_terms(config, c, small, 2 * n, a, 0, b)
    add_to(c, small)


@device
def add_split_product(
    config: AmpereSpecialisation, c: Registers, p: Registers, v: SharedTile
) -> None:
    """Add p @ v to the fragments `c`."""
    lane, b = thread_index() % 32, registers((config.terms, 2, 2), np.uint32(0))
    a = registers((config.m_tiles, config.weight_blocks, 4), np.uint32(0))
    for m in unroll(range(config.m_tiles)):
        for i in unroll(range(2 * config.key_tiles)):
            terms = split_pair(p[m, i // 2, i % 2, 0], p[m, i // 2, i % 2, 1])
            for term in unroll(range(config.terms)):
                a[m, i // 4 * config.terms + term, i % 4] = terms[term]
    for n in unroll(range(0, config.out_tiles, 2)):
        large = registers((config.m_tiles, 2, 2, 2), ZERO)
        small = registers((config.m_tiles, 2, 2, 2), ZERO)
        for step in unroll(range(config.pv_steps)):
            for term in unroll(range(config.terms)):
                row = v.term(term).at(16 * step, n, lane % 16, lane // 16)
                ldmatrix_transposed(ptr(b, term), row)
            _multiply_terms(config, large, small, 0, a, step * config.terms, b)
        for m in unroll(range(config.m_tiles)):
            for i in unroll(range(8)):
                half, r, j = i // 4, i // 2 % 2, i % 2
                c[m, n + half, r, j] += large[m, half, r, j] + small[m, half, r, j]


@device
def _multiply_terms(
    config: AmpereSpecialisation,
    large: Registers,
    small: Registers,
    n: int,
    a: Registers,
    first_term: int,
    b: Registers,
) -> None:
    """Add the product of two 16x16 blocks to tiles `n` and `n + 1` of the two accumulators."""
    for product in unroll(range(config.term_products)):
        left, right = terms_of(config, product)
        for m in unroll(range(config.m_tiles)):
            for half in unroll(range(2)):
                c = ptr(small, m, n + half) if left or right else ptr(large, m, n + half)
                config.operand.mma(c, ptr(a, m, first_term + left), ptr(b, right, half))
