"""FlashAttention's backward pass for Hopper (sm_90).

The algorithm is that of `backward_mma`, arranged as in `forward_wgmma`. Blocks are persistent, one
thread loads with the TMA, and consumer warpgroups hold 64 rows each and take turns at the tensor
cores. The comments describe a transposed pass.
"""

from typing import NamedTuple

import numpy as np

from ...language.arithmetic import ZERO, int32
from ...language.declarations import device, struct
from ...language.memory import registers
from ...language.threads import from_lane, sync_warp, thread_index
from ...language.types import Registers
from ...ptx.wgmma import wgmma_wait, wgmma_wait_except_last
from ...spec.hopper import HopperBackward
from ..backward.bases import ROW_WORDS
from ..backward.derivatives import Derivatives
from ..backward.keyless import clear_keyless_queries
from ..backward.notes import Block
from ..backward.params import BackwardParams
from ..backward.tasks import held_span, initial_gradient
from ..common.fragments import round_to_operand
from ..common.overlap import follow_previous_kernel
from ..common.shuffled_store import store_rows
from ..common.task import Task
from .backward_pipelines import BackwardPipelines, open_pipelines
from .backward_producer import HopperBackwardParams, produce
from .ping_pong import PingPong
from .task_slots import NO_TASK
from .wgmma_products import pin_accumulator, pin_operand, start_output, start_shared_product


def attention_backward(config: HopperBackward, arguments: HopperBackwardParams) -> None:
    pipelines = open_pipelines(config, registers((3, 2), np.int32(0)))
    follow_previous_kernel()
    if config.gated and arguments.params.gate.is_shut():
        return
    # The shuffle tells the compiler that all lanes of a warp take the same branch.
    group = from_lane(int32(thread_index() // 128), 0)
    if group == config.groups:
        if config.moves_registers:
            config.decrease_registers()
        if config.converts or thread_index() % 128 == 0:
            produce(config, arguments, pipelines)
    else:
        if config.moves_registers:
            config.increase_registers()
        params, turns = arguments.params, PingPong(config, group)
        if config.shares_weights:
            if group == 0:
                _consume(config.dv_role, params, pipelines, turns, True)
            else:
                _consume(config.dk_role, params, pipelines, turns, True)
        # Each branch in a step costs a few percent, so the usual call gets a loop without them.
        elif config.follows_gate and not params.may_be_rare(config):
            _consume(config, params, pipelines, turns, False)
        else:
            _consume(config, params, pipelines, turns, True)


@device
def _consume(
    config: HopperBackward,
    params: BackwardParams,
    pipelines: BackwardPipelines,
    turns: PingPong,
    may_be_rare: bool,
) -> None:
    turns.begin()
    while True:
        task = pipelines.receive_task(params)
        if task.first_query == NO_TASK:
            break
        _differentiate(config, params, pipelines, turns, task, may_be_rare)
        sync_warp()  # this tells the compiler that the lanes reconverge after the stores
    turns.end()


@device
def _differentiate(
    config: HopperBackward,
    params: BackwardParams,
    pipelines: BackwardPipelines,
    turns: PingPong,
    task: Task,
    may_be_rare: bool,
) -> None:
    """Compute the gradients of one warpgroup's 64 rows of a task."""
    row_group = turns.group if config.row_groups > 1 else 0
    walk, held = params.walk(config, task), pipelines.held_tiles(row_group)
    first_row = int32(task.first_query + 64 * row_group + thread_index() // 32 % 4 * 16)
    sums = Accumulators(
        config,
        d_qk=registers((1, config.qk.out_tiles, 2, 2), initial_gradient(task)),
        d_ov=registers((1, config.ov.out_tiles, 2, 2), initial_gradient(task)),
        p=registers((config.weight_blocks, 4), np.uint32(0)),
        ds=registers((config.weight_blocks, 4), np.uint32(0)),
    )
    derivatives = Derivatives(
        config,
        params,
        first_row,
        sums.d_qk,
        sums.d_ov,
        rows=registers((1, 2, ROW_WORDS), ZERO),
        cap_slopes=registers((1, config.key_tiles, 2, 2), ZERO),
        mod_slopes=registers((1, config.key_tiles, 2, 2), ZERO),
    )
    derivatives.begin(task)
    sums.pin()  # otherwise the compiler may zero them while a product runs

    step = pipelines.first_step(walk)
    while walk.has(step):
        streamed, stats = pipelines.receive_step()
        following, is_partial = pipelines.announcement(step)
        block = derivatives.block(walk.task_at(step), step.column, stats, may_be_rare)
        if clear_keyless_queries(
            config, block, *pipelines.as_shared_tiles(streamed, config.block_k)
        ):
            pipelines.share_writes()
        p = registers((1, config.key_tiles, 2, 2), ZERO)
        ds = registers((1, config.key_tiles, 2, 2), ZERO)
        turns.take()
        if not config.receives_weights:
            start_shared_product(config.qk, p, held.qk, streamed.qk)  # S^T = K Q^T
        if config.makes_d_qk:
            start_shared_product(config.ov, ds, held.ov, streamed.ov)  # dP^T = V dO^T
        turns.pass_on()
        _find_weights(config, pipelines, derivatives, p, block, is_partial)  # P = exp(S - lse)
        if config.makes_d_qk:
            _wait_for(ds, False)
        derivatives.differentiate(p, ds, block)  # dS = P (dP - delta)
        sums.round(p, ds)

        dq = registers((1, 8, 2, 2), ZERO)
        if config.adds_dq:
            pipelines.ds_tiles.put(turns.group, sums.ds)
        if config.transposed:  # the query pass's one short product needs no turn of its own
            turns.take()
        if config.makes_d_ov:
            start_output(config.ov, sums.d_ov, sums.p, streamed.ov)  # dV += P^T dO
        if config.adds_dq:
            pipelines.ds_tiles.start_dq(turns.group, dq, pipelines.held_tiles(0).qk)  # dQ += dS K
        if config.makes_d_qk:
            start_output(config.qk, sums.d_qk, sums.ds, streamed.qk)  # dK += dS^T Q
        if config.transposed:
            turns.pass_on()
        if config.adds_dq:  # the slow additions run under the product for dK
            _wait_for(dq, True)
            row = params.padded_row(walk, step)
            pipelines.ds_tiles.add_dq(turns.group, dq, params.query_sums, row)
        sums.wait()
        pipelines.release_step()
        step = following if config.announces_steps else walk.after(step)

    pipelines.tasks.release()
    derivatives.finish(task)
    if params.store_if_split(config, task, first_row, sums.d_qk, sums.d_ov):
        return
    span = held_span(config, task)
    if config.makes_d_qk:
        store_rows(config.qk, params.gradients.qk.rows(config.element, span), first_row, sums.d_qk)
    if config.makes_d_ov:
        store_rows(config.ov, params.gradients.ov.rows(config.element, span), first_row, sums.d_ov)


@struct
class Accumulators(NamedTuple):
    """These registers hold the held rows' gradients, and the left operands of their products.

    The compiler drops those that a pass does not use.
    """

    config: HopperBackward
    d_qk: Registers
    d_ov: Registers
    p: Registers
    ds: Registers

    def round(self, p: Registers, ds: Registers) -> None:
        if self.config.makes_d_qk:
            round_to_operand(self.config, self.ds, ds)
        if self.config.makes_d_ov:
            round_to_operand(self.config, self.p, p)
            pin_operand(self.p)

    def wait(self) -> None:
        wgmma_wait()
        self.pin()
        if self.config.makes_d_qk:
            pin_operand(self.ds)
        if self.config.makes_d_ov:
            pin_operand(self.p)

    def pin(self) -> None:
        if self.config.makes_d_qk:
            pin_accumulator(self.d_qk)
        if self.config.makes_d_ov:
            pin_accumulator(self.d_ov)


@device
def _find_weights(
    config: HopperBackward,
    pipelines: BackwardPipelines,
    derivatives: Derivatives,
    p: Registers,
    block: Block,
    is_partial: bool,
) -> None:
    """Turn the product that is running in `p` into P, or get P from the other warpgroup."""
    if config.receives_weights:
        pipelines.weights.receive(p)
    else:
        pattern = registers((2, config.pattern_words), np.int32(0))
        derivatives.look_ahead(pattern, block, is_partial)
        _wait_for(p, config.makes_d_qk)
        derivatives.find_weights(p, pattern, block)
        pin_accumulator(p)
        if config.makes_d_qk:  # or ptxas would wait for dP before it starts on the exponentials
            pipelines.streamed.wait_again()
    if config.sends_weights:
        pipelines.weights.send(p, derivatives)


@device
def _wait_for(result: Registers, leaves_last: bool) -> None:
    """Wait for a product. With `leaves_last`, the product that was started after it goes on."""
    if leaves_last:
        wgmma_wait_except_last()
    else:
        wgmma_wait()
    pin_accumulator(result)
