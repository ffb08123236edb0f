"""FlashAttention's forward pass on tensor cores, for sm_80 and later.

The algorithm is that of `forward_simple`. Here the products are `mma` instructions, and copies run
in the background: V arrives while S is computed, and the next K while P V is.
"""

import numpy as np

from ..config import Specialisation
from ..language.arithmetic import MINUS_INFINITY, ONE, ZERO, int32
from ..language.memory import registers
from ..language.threads import block_index, shared_memory, sync_block, thread_index
from ..ptx.ampere import cp_async_wait
from .mma_products import add_product, add_product_transposed
from .problem import Problem
from .shared_tiles import shared_tile
from .softmax import OnlineSoftmax


def attention_forward(config: Specialisation, problem: Problem) -> None:
    task = problem.schedule.task(config, block_index())
    q, k, v, out = problem.matrices(task)
    warp_row = thread_index() // 32 * config.warp_rows
    warp_query = task.first_query + warp_row
    key_end = problem.key_end(config, task.first_query, config.block_q)

    v_tile = shared_tile(config, shared_memory(np.uint16), config.block_k, config.head_dim_v)
    k_tile = shared_tile(config, v_tile.end(), config.block_k, config.head_dim)
    q_tile = shared_tile(config, k_tile.end(), config.block_q, config.head_dim)
    out_tile = shared_tile(config, v_tile.end(), config.block_q, config.head_dim_v)  # over K and Q
    acc = registers((config.m_tiles, config.out_tiles, 2, 2), ZERO)
    softmax = OnlineSoftmax(
        config,
        problem.scale.magnitude,
        row_max=registers((config.m_tiles, 2), MINUS_INFINITY),
        row_sum=registers((config.m_tiles, 2), ZERO),
        correction=registers((config.m_tiles, 2), ONE),
    )

    if key_end > 0:  # start no copy that nothing will wait for
        q_tile.start_load(q, task.first_query)
        k_tile.start_load(k, 0)
    for key in range(int32(0), key_end, int32(config.block_k)):
        cp_async_wait()
        sync_block()  # K has arrived, and every warp has finished with the old V
        v_tile.start_load(v, key)

        scores = registers((config.m_tiles, config.key_tiles, 2, 2), ZERO)
        add_product_transposed(config, scores, q_tile, warp_row, k_tile)  # S = Q K^T

        cp_async_wait()
        sync_block()  # V has arrived, and every warp has finished with Q and K
        if int32(key + config.block_k) < key_end:
            k_tile.start_load(k, key + config.block_k)

        problem.scale.apply_sign(scores)
        problem.mask.apply(config, scores, warp_query, key)
        if softmax.update_max(scores):  # m = max(m, rowmax(S))
            softmax.rescale(acc)  # O = exp(old m - m) O
        softmax.exponentiate(scores)  # P = exp(S - m), l += rowsum(P)
        add_product(config, acc, scores, v_tile)  # O += P V

    softmax.normalise(acc)  # O = O / l
    out_tile.write_fragments(warp_row, acc)
    out_tile.store_warp_rows(warp_row, out, warp_query)
    problem.lse.store(softmax, task, warp_query)
