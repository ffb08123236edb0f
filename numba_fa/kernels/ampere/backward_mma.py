"""FlashAttention's backward pass on tensor cores, for sm_80 and later.

The algorithm is that of `backward_simple`. Here the next step's tiles arrive during this step's
products, and a transposed pass may add up dQ as well. The comments describe such a pass.
"""

import numpy as np

from ...language.arithmetic import ZERO
from ...language.memory import registers
from ...language.threads import block_index, sync_block, thread_index
from ...spec.ampere import AmpereBackward
from ..backward.bases import ROW_WORDS
from ..backward.derivatives import Derivatives
from ..backward.keyless import clear_keyless_queries
from ..backward.params import BackwardParams
from ..backward.tasks import held_span, initial_gradient
from ..common.fragments import first_row_of_warp
from .backward_tiles import lay_out_tiles
from .mma_dq import add_dq
from .mma_products import add_product, add_product_transposed, query_operand
from .staged_store import put_fragments, store_output


def attention_backward(config: AmpereBackward, params: BackwardParams) -> None:
    if config.gated and params.gate.is_shut():
        return
    task = params.tasks.find(config, block_index())
    if task.first_query >= task.sequence.tokens:
        return
    span, walk = held_span(config, task), params.walk(config, task)
    warp_row = first_row_of_warp(config, thread_index() // 32)
    first_row = task.first_query + warp_row

    held, stages = lay_out_tiles(config, params, walk)
    qk_slots = registers((config.m_tiles, 2, 2), np.uint32(0))
    held_qk = query_operand(config.qk, held.qk, warp_row, qk_slots)
    ov_slots = registers((config.m_tiles, 2, 2), np.uint32(0))
    held_ov = query_operand(config.ov, held.ov, warp_row, ov_slots)
    d_qk = registers((config.m_tiles, config.qk.out_tiles, 2, 2), initial_gradient(task))
    d_ov = registers((config.m_tiles, config.ov.out_tiles, 2, 2), initial_gradient(task))
    derivatives = Derivatives(
        config,
        params,
        first_row,
        d_qk,
        d_ov,
        rows=registers((config.m_tiles, 2, ROW_WORDS), ZERO),
        cap_slopes=registers((config.m_tiles, config.key_tiles, 2, 2), ZERO),
        mod_slopes=registers((config.m_tiles, config.key_tiles, 2, 2), ZERO),
    )

    step, stage, may_be_rare = walk.first(), 0, params.may_be_rare(config)
    following = stages.begin(held, step)
    derivatives.begin(task)
    while walk.has(step):
        streamed = stages.tiles(stage)
        block = derivatives.block(walk.task_at(step), step.column, stages.stats(stage), may_be_rare)
        if clear_keyless_queries(config, block, streamed.qk, streamed.ov):
            sync_block()  # the cleared rows have been written
        p = registers((config.m_tiles, config.key_tiles, 2, 2), ZERO)
        ds = registers((config.m_tiles, config.key_tiles, 2, 2), ZERO)
        add_product_transposed(config.qk, p, held_qk, streamed.qk)  # S^T = K Q^T
        derivatives.recompute_weights(p, block)  # P = exp(S - lse)
        if config.makes_d_qk:
            add_product_transposed(config.ov, ds, held_ov, streamed.ov)  # dP^T = V dO^T
        derivatives.differentiate(p, ds, block)  # dS = P (dP - delta)

        if config.adds_dq:
            put_fragments(stages.shared_ds(stage), warp_row, ds)
        if config.makes_d_ov:
            add_product(config.ov, d_ov, p, streamed.ov)  # dV += P^T dO
        if config.makes_d_qk:
            add_product(config.qk, d_qk, ds, streamed.qk)  # dK += dS^T Q
        held.qk.wait()  # the next stage has arrived, this one is free, and dS has been written
        after_that = walk.after(following)
        stages.start_load(stage, after_that)
        if config.adds_dq:  # dQ += dS K
            add_dq(config, params, stages.shared_ds(stage), held.qk, params.padded_row(walk, step))
        step, following, stage = following, after_that, stage ^ 1

    derivatives.finish(task)
    if config.adds_dq:
        held.qk.wait()  # every warp has finished with K
    if params.store_if_split(config, task, first_row, d_qk, d_ov):
        return
    if config.makes_d_qk:
        out = params.gradients.qk.rows(config.element, span)
        store_output(config.qk, out, first_row, d_qk, held.qk, warp_row)
    if config.makes_d_ov:
        out = params.gradients.ov.rows(config.element, span)
        store_output(config.ov, out, first_row, d_ov, held.ov, warp_row)
