"""FlashAttention's backward pass with nothing but shared memory and shuffles. Read this one first.

The weights P were never stored, so each block of them is computed again from Q, K and the lse.
The kernel runs twice: once for dQ, and once *transposed* for dK and dV, as `tasks` explains.
The comments describe the first run. In names, `qk` is Q or K, and `ov` is dO or V.
"""

from ...language.memory import registers
from ...language.threads import block_index, shared_memory, sync_block, thread_index
from ...spec.simple import SimpleBackward
from ..backward.bases import ROW_WORDS
from ..backward.derivatives import Derivatives
from ..backward.keyless import clear_keyless_queries
from ..backward.params import BackwardParams
from ..backward.tasks import held_span, initial_gradient
from .plain_tiles import PlainTile, add_product, add_product_transposed, store_fragments


def attention_backward(config: SimpleBackward, params: BackwardParams) -> None:
    task = params.tasks.find(config, block_index())
    if task.first_query >= task.sequence.tokens:
        return
    span, walk = held_span(config, task), params.walk(config, task)
    warp_row = thread_index() // 32 * config.warp_rows
    first_row = task.first_query + warp_row

    held_qk = PlainTile(config.qk, shared_memory(config.real), config.block_q, config.head_dim)
    held_ov = PlainTile(config.ov, held_qk.end(), config.block_q, config.head_dim_v)
    streamed_qk = PlainTile(config.qk, held_ov.end(), config.block_k, config.head_dim)
    streamed_ov = PlainTile(config.ov, streamed_qk.end(), config.block_k, config.head_dim_v)
    d_qk = registers(
        (config.m_tiles, config.qk.out_tiles, 2, 2), config.total(initial_gradient(task))
    )
    d_ov = registers(
        (config.m_tiles, config.ov.out_tiles, 2, 2), config.total(initial_gradient(task))
    )
    derivatives = Derivatives(
        config,
        params,
        first_row,
        d_qk,
        d_ov,
        rows=registers((config.m_tiles, 2, ROW_WORDS), config.real(0)),
        cap_slopes=registers((config.m_tiles, config.key_tiles, 2, 2), config.real(0)),
        mod_slopes=registers((config.m_tiles, config.key_tiles, 2, 2), config.real(0)),
    )
    derivatives.begin(task)

    held_qk.load(params.held.qk.rows(config.element, span), task.first_query)
    held_ov.load(params.held.ov.rows(config.element, span), task.first_query)
    step = walk.first()
    while walk.has(step):
        streamed_qk.load(params.streamed.qk.rows(config.element, walk.span(step)), step.column)
        streamed_ov.load(params.streamed.ov.rows(config.element, walk.span(step)), step.column)
        sync_block()  # all four tiles have been written
        stats = params.stats_of(walk, step)
        block = derivatives.block(walk.task_at(step), step.column, stats, True)
        if clear_keyless_queries(config, block, streamed_qk, streamed_ov):
            sync_block()  # the cleared rows have been written
        p = registers((config.m_tiles, config.key_tiles, 2, 2), config.real(0))
        ds = registers((config.m_tiles, config.key_tiles, 2, 2), config.real(0))
        add_product_transposed(p, held_qk, warp_row, streamed_qk)  # S = Q K^T
        add_product_transposed(ds, held_ov, warp_row, streamed_ov)  # dP = dO V^T

        derivatives.recompute_weights(p, block)  # P = exp(S - lse)
        derivatives.differentiate(p, ds, block)  # dS = P (dP - delta)

        add_product(config.qk, d_qk, ds, streamed_qk)  # dQ += dS K
        if config.makes_d_ov:
            add_product(config.ov, d_ov, p, streamed_ov)  # dV += P^T dO, in the transposed pass
        sync_block()  # every warp has finished with the streamed tiles
        step = walk.after(step)

    derivatives.finish(task)
    if params.store_if_split(config, task, first_row, d_qk, d_ov):
        return
    store_fragments(config.qk, params.gradients.qk.rows(config.element, span), first_row, d_qk)
    if config.makes_d_ov:
        store_fragments(config.ov, params.gradients.ov.rows(config.element, span), first_row, d_ov)
