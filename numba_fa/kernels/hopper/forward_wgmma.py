"""FlashAttention's forward pass for Hopper (sm_90).

The algorithm is that of `forward_simple`, arranged so that the tensor cores seldom wait:

- A block stays on its multiprocessor and works through many tasks.
- A *producer* copies tiles into shared memory, several steps ahead, mostly with the TMA.
- Two to four *consumer* warpgroups take 64 of a task's queries each. They take turns to start their
  products, so that one does its softmax while another's products run.
"""

import numpy as np

from ...language.arithmetic import MINUS_INFINITY, ONE, ZERO, int32
from ...language.declarations import device
from ...language.memory import Pointer, registers
from ...language.threads import from_lane, sync_warp, thread_index
from ...language.types import Registers
from ...ptx.hopper import barrier_sync, fence_for_async_reads
from ...spec.hopper import HopperSpecialisation
from ..common.forward_params import ForwardParams
from ..common.fragments import round_to_operand
from ..common.shuffled_store import store_rows
from ..common.softmax import OnlineSoftmax
from ..common.task import Task
from .key_blocks import KeyBlocks
from .narrow_sums import add_output
from .ping_pong import PingPong
from .pipelines import Pipelines, open_pipelines
from .producer import HopperForwardParams, produce
from .task_slots import NO_TASK
from .wgmma_products import (
    load_queries,
    pin_accumulator,
    query_tile,
    start_output,
    start_scores,
    wait_for_products,
)

_GROUP_BARRIERS = 6  # each consumer warpgroup has one from here on


def attention_forward(config: HopperSpecialisation, arguments: HopperForwardParams) -> None:
    feed = open_pipelines(config, registers((5, 2), np.int32(0)))
    # The shuffle tells the compiler that all lanes of a warp take the same branch.
    group = from_lane(int32(thread_index() // 128), 0)
    if group == config.groups:
        config.decrease_registers()
        if not config.has_one_producer or thread_index() % 128 == 0:
            produce(config, arguments, feed)
    else:
        config.increase_registers()
        turns = PingPong(config, group)
        turns.begin()
        while True:
            task, q_tile = feed.receive_task(arguments.params, _first_row(config, group))
            if task.first_query == NO_TASK:
                break
            _attend(config, arguments.params, feed, turns, task, q_tile)
            sync_warp()  # this tells the compiler that the lanes reconverge after the stores
        turns.end()


@device
def _attend(
    config: HopperSpecialisation,
    params: ForwardParams,
    feed: Pipelines,
    turns: PingPong,
    task: Task,
    q_tile: Pointer,
) -> None:
    """Compute one warpgroup's 64 queries of a task."""
    group_query = int32(task.first_query + _first_row(config, turns.group))
    warp_query = int32(group_query + thread_index() // 32 % 4 * 16)
    task_end = params.mask.end_of(config, task, task.first_query, config.block_q)
    blocks = KeyBlocks(config, params.mask, feed, task, task_end)
    key_start, key_end = blocks.first(), params.mask.end_of(config, task, group_query, 64)
    if config.windowed:
        first_seen = params.mask.start(config, task.sequence, task.token(config, group_query))
        key_start = blocks.skip(turns, key_start, first_seen - config.block_k + 1)
    if config.rotary and key_start < key_end:
        _rotate_queries(config, params, task, q_tile, turns.group)

    q = registers((config.query_blocks, 4), np.uint32(0))
    p = registers((config.weight_blocks, 4), np.uint32(0))
    scores = registers((1, config.key_tiles, 2, 2), ZERO)
    acc = registers((1, config.out_tiles, 2, 2), ZERO)
    pattern = registers((2, config.pattern_words), np.int32(0))
    scoring = params.scoring.for_task(config, task)
    softmax = OnlineSoftmax(
        config,
        scoring.scale.magnitude,
        row_max=registers((1, 2), MINUS_INFINITY),
        row_sum=registers((1, 2), ZERO),
        correction=registers((1, 2), ONE),
        rounding=registers((1, 2), ZERO),
    )
    limits, floors = registers((2,), ZERO), registers((2,), MINUS_INFINITY)
    scoring.add_sinks(config, softmax, task, warp_query)
    params.check(config, softmax, task)
    pin_accumulator(acc)  # otherwise the compiler may zero it while a product runs
    key, follows = key_start, config.splits_columns and turns.group == 1
    if key_end <= key_start or follows:
        feed.tasks.release()
    elif config.q_in_registers:
        load_queries(config, q, q_tile)
    while config.splits_columns and follows and key < key_end:  # the other warpgroup computes P
        feed.handover.follow(softmax, acc, p)
        key = blocks.after(key)

    # A turn covers P V of one step and Q K^T of the next.
    turns.take()
    while key < key_end:
        start_scores(config, scores, q, q_tile, feed.k.acquire())  # S = Q K^T
        turns.pass_on()
        following = blocks.look_ahead(pattern, warp_query, key)
        wait_for_products(scores, acc, p)
        feed.release_step(key == key_start, following >= key_end)

        failed = scoring.apply(config, scores, task, warp_query, key)
        params.mask.hide(config, scores, pattern, task, (warp_query, key), failed)
        if key == key_start:
            softmax.guess_max(scores, limits)
        if not softmax.try_weights(scores, p, limits):  # if the old m is too small, update it
            if config.multiplies_float8:
                softmax.follow_block(scores, floors)  # m = rowmax(S)
            elif softmax.update_max(scores):  # m = max(m, rowmax(S))
                softmax.rescale(acc)  # O = exp(old m - m) O
            softmax.exponentiate(scores)  # P = exp(S - m), l += rowsum(P)
            scoring.drop(config, scores, task, warp_query, key)
            round_to_operand(config, p, scores)

        v_tile = feed.v.acquire()
        turns.take()
        _add_values(feed, softmax, acc, p, v_tile)  # O += P V
        key = following
    turns.pass_on()
    wait_for_products(scores, acc, p)
    if config.splits_columns:
        feed.handover.share_sums(softmax, not follows)
    if not config.waits_for_output and key > key_start:
        feed.v.release()
    blocks.skip(turns, key, task_end)

    if config.multiplies_float8 and config.scaled:
        softmax.restore_max(acc, floors)
    scoring.descale_output(config, acc, task)
    if params.store_if_split(softmax, acc, task, warp_query):
        return
    softmax.normalise(acc)  # O = O / l
    scoring.rescale_for_dropout(config, acc)
    store_rows(config, params.out_rows(config, task), warp_query, acc)
    params.lse.store(config, softmax, task, warp_query)


@device
def _add_values(
    feed: Pipelines, softmax: OnlineSoftmax, acc: Registers, p: Registers, v_tile: Pointer
) -> None:
    """Start O += P V. In fp8 and for a wide head, this also waits for it and releases V."""
    config = feed.config
    if config.multiplies_float8:
        add_output(config, acc, softmax.correction, p, v_tile)  # this rescales O too
        feed.v.release()
    elif config.splits_columns:
        feed.handover.lead(softmax, acc, p, v_tile)
    else:
        start_output(config, acc, p, v_tile)


@device
def _rotate_queries(
    config: HopperSpecialisation, params: ForwardParams, task: Task, q_tile: Pointer, group: int
) -> None:
    row, tile = thread_index() // 32 % 4 * 16, query_tile(config, q_tile)
    first_row = _first_row(config, group)
    params.rotary.rotate_queries(config, tile, row, task, task.first_query + first_row + row)
    fence_for_async_reads()
    sync_warp()
    # After this, the tile is ready for the `wgmma` of each warpgroup that uses it.
    barrier_sync(_GROUP_BARRIERS + first_row // 64, 128 * config.column_groups)


@device
def _first_row(config: HopperSpecialisation, group: int) -> int:
    """Return where a warpgroup's queries start. With a wide head, both have the same ones."""
    return 0 if config.splits_columns else 64 * group
