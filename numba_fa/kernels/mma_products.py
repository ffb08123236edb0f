"""A warp's matrix products, built from `ldmatrix` and `mma`.

Both walk over 16x16 blocks. One `ldmatrix` brings a block into registers. There it is either one
left operand of `mma` or two right operands.
"""

import numpy as np

from ..config import Specialisation
from ..language.arithmetic import unroll
from ..language.declarations import device
from ..language.memory import ptr, registers
from ..language.threads import thread_index
from ..language.types import Registers
from ..ptx.ampere import ldmatrix, ldmatrix_transposed
from .shared_tiles import SharedTile


@device
def add_product_transposed(
    config: Specialisation, c: Registers, a: SharedTile, first_row: int, b: SharedTile
) -> None:
    """c += a[first_row:] @ b.T, for fragments c."""
    lane = thread_index() % 32
    a_row, a_chunk = first_row + lane % 16, lane // 16
    b_row, b_chunk = lane % 8 + lane // 16 * 8, lane // 8 % 2
    a_blocks = registers((config.m_tiles, 4), np.uint32(0))
    b_block = registers((2, 2), np.uint32(0))
    for k in unroll(range(0, a.chunks, 2)):
        for m in range(c.shape[0]):
            ldmatrix(ptr(a_blocks, m), a.at(16 * m, k, a_row, a_chunk))
        for n in range(0, c.shape[1], 2):
            ldmatrix(ptr(b_block), b.at(8 * n, k, b_row, b_chunk))
            _add_block_products(config, c, n, a_blocks, b_block)


@device
def add_product(config: Specialisation, c: Registers, a: Registers, b: SharedTile) -> None:
    """c += a @ b, for fragments c and a."""
    lane = thread_index() % 32
    a_blocks = registers((config.m_tiles, 4), np.uint32(0))
    b_block = registers((2, 2), np.uint32(0))
    for k in unroll(range(0, a.shape[1], 2)):
        # Two neighbouring tiles of a, once rounded, are laid out as mma's left operand.
        for m in range(c.shape[0]):
            for i in range(4):
                n, r = k + i // 2, i % 2
                a_blocks[m, i] = config.pack(a[m, n, r, 0], a[m, n, r, 1])
        for n in unroll(range(0, c.shape[1], 2)):
            ldmatrix_transposed(ptr(b_block), b.at(8 * k, n, lane % 16, lane // 16))
            _add_block_products(config, c, n, a_blocks, b_block)


@device
def _add_block_products(
    config: Specialisation, c: Registers, n: int, a_blocks: Registers, b_block: Registers
) -> None:
    """One block of b feeds column tiles n and n + 1 of every row tile."""
    for m in range(c.shape[0]):
        config.mma(ptr(c, m, n), ptr(a_blocks, m), ptr(b_block, 0))
        config.mma(ptr(c, m, n + 1), ptr(a_blocks, m), ptr(b_block, 1))
