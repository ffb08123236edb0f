"""Builds a warp's matrix products from `mma`, over the 16x16 blocks of `operands`."""

import numpy as np

from ...language.arithmetic import unroll
from ...language.declarations import device
from ...language.memory import ptr, registers
from ...language.threads import thread_index
from ...language.types import Registers
from ...spec.ampere import AmpereSpecialisation
from ..common.fragments import first_column_of_warp
from ..common.shared_tiles import SharedTile
from .float8_products import add_float8_product, add_float8_product_transposed
from .operands import Operand
from .split_products import add_split_product, add_split_product_transposed


@device
def query_operand(
    config: AmpereSpecialisation, tile: SharedTile, first_row: int, slots: Registers
) -> Operand:
    """Return the warp's rows of Q, as the left operand of every product with K."""
    lane = thread_index() % 32
    shape = config.q_batch, config.qk_steps, config.m_tiles
    row = first_row + lane % 16
    return Operand(config, tile, slots, *shape, False, config.keeps_q, row, lane // 16)


@device
def add_product_transposed(
    config: AmpereSpecialisation, c: Registers, a: Operand, k: SharedTile
) -> None:
    """Add a @ k.T to the fragments `c`."""
    if config.splits_operands:
        return add_split_product_transposed(config, c, a, k)
    if k.element.is_float8:
        return add_float8_product_transposed(config, c, a.tile, k)
    lane, slots = thread_index() % 32, registers((config.k_slots, 2, 2), np.uint32(0))
    shape = config.k_batch, config.qk_steps, config.pv_steps
    b = Operand(config, k, slots, *shape, False, False, lane % 8 + lane // 16 * 8, lane // 8 % 2)
    for step in unroll(range(b.steps)):
        a.prepare(step, 0)
        for n in unroll(range(b.across)):
            left, right = b.halves(step, n)
            for m in range(c.shape[0]):
                a_block = a.block(step, m)
                k.element.mma(ptr(c, m, 2 * n), a_block, left)
                k.element.mma(ptr(c, m, 2 * n + 1), a_block, right)


@device
def add_product(config: AmpereSpecialisation, c: Registers, p: Registers, v: SharedTile) -> None:
    """Add p @ v to the fragments `c`. `p` is held as fragments too."""
    if config.splits_columns:
        v = v.from_column(first_column_of_warp(config))
    if config.splits_operands:
        return add_split_product(config, c, p, v)
    if config.kv_element.is_float8:
        return add_float8_product(config, c, p, v)
    lane, slots = thread_index() % 32, registers((config.v_slots, 2, 2), np.uint32(0))
    shape = config.v_batch, config.pv_steps, config.out_tiles // 2
    b = Operand(config, v, slots, *shape, True, False, lane % 16, lane // 16)
    a = registers((config.m_tiles, 4), np.uint32(0))
    for step in unroll(range(b.steps)):
        # Two neighbouring tiles of p, once rounded, are laid out as mma's left operand.
        for m in range(c.shape[0]):
            for i in range(4):
                n, r = 2 * step + i // 2, i % 2
                a[m, i] = v.element.pack(p[m, n, r, 0], p[m, n, r, 1])
        for n in unroll(range(b.across)):
            left, right = b.halves(step, n)
            for m in range(c.shape[0]):
                a_block = ptr(a, m)
                v.element.mma(ptr(c, m, 2 * n), a_block, left)
                v.element.mma(ptr(c, m, 2 * n + 1), a_block, right)
