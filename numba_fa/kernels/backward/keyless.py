"""Keeps the queries that see no key out of dK and dV.

Padding may hold NaN, and a weight of 0 would not hide that in a product of tiles.
"""

from typing import Any

from ...language.arithmetic import MINUS_INFINITY, int32, unroll
from ...language.declarations import device
from ...language.threads import any_lane, sync_warp, thread_index
from ...spec.backward import BackwardSpecialisation
from .notes import SHIFT, Block, stat_at


@device
def clear_keyless_queries(
    config: BackwardSpecialisation, block: Block, q_tile: Any, dout_tile: Any
) -> bool:
    """Zero the rows of Q and dO of the queries that see no key.

    Return whether there were any. If so, all warps must then meet at a barrier.
    """
    if not (config.transposed and config.hides_whole_rows and block.is_rare):
        return False
    has_any = False
    for first in unroll(range(0, config.block_k, 32)):
        has_any |= _is_keyless(config, block, first + thread_index() % 32)
    if not any_lane(has_any):
        return False
    for first in range(0, config.block_k, 32 * config.all_warps):
        if _is_keyless(config, block, first + thread_index()):
            q_tile.clear_row(first + thread_index())
            dout_tile.clear_row(first + thread_index())
    sync_warp()  # this tells the compiler that the lanes reconverge after the stores
    return True


@device
def _is_keyless(config: BackwardSpecialisation, block: Block, query: int) -> bool:
    shift = stat_at(config, block.stats, min(int32(query), int32(config.block_k - 1)), SHIFT)[0]
    return (query < config.block_k) & (shift == MINUS_INFINITY)
