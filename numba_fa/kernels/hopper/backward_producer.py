"""The Hopper backward kernel's producer is one thread, which loads each tile with the TMA."""

from typing import NamedTuple

from ...language.arithmetic import int32, unroll
from ...language.declarations import device
from ...language.memory import ptr
from ...language.tensor_maps import address_of
from ...language.threads import block_index
from ...language.types import TensorMapArgument
from ...ptx.hopper import bulk_load
from ...spec.hopper import HopperBackward
from ..backward.params import BackwardParams
from ..backward.tasks import held_span
from ..common.task import Task
from .backward_pipelines import BackwardPipelines
from .key_source import KeySource
from .persistent import IDLE, PersistentScheduler


class HopperBackwardParams(NamedTuple):
    params: BackwardParams
    scheduler: PersistentScheduler
    held_qk: TensorMapArgument
    held_ov: TensorMapArgument
    streamed_qk: TensorMapArgument
    streamed_ov: TensorMapArgument


@device
def produce(
    config: HopperBackward, arguments: HopperBackwardParams, pipelines: BackwardPipelines
) -> None:
    tasks, scheduler = arguments.params.tasks, arguments.scheduler
    for round in range(int32(0), scheduler.rounds):
        number = scheduler.task_number(config, tasks.schedule, block_index(), round)
        if number != IDLE:
            _send(config, arguments, pipelines, tasks.find(config, number))
        elif config.dynamic_schedule:  # no task is left
            break
    pipelines.tasks.send_stop()


@device
def _send(
    config: HopperBackward,
    arguments: HopperBackwardParams,
    pipelines: BackwardPipelines,
    task: Task,
) -> None:
    if task.first_query >= task.sequence.tokens:
        return
    params = arguments.params
    qk = KeySource(config, address_of(arguments.streamed_qk), params.streamed.qk)
    ov = KeySource(config, address_of(arguments.streamed_ov), params.streamed.ov)
    walk = params.walk(config, task)
    step, is_sent = walk.first(), False
    while walk.has(step):
        pipelines.streamed.wait_until_empty()
        (tiles, stats), span = pipelines.streamed_tiles(), walk.span(step)
        tile_bytes = config.streamed_values * config.element.bytes
        full = pipelines.streamed.expect_bytes(tile_bytes + config.stat_bytes)
        qk.load(tiles.qk, config.block_k, config.qk_width, span, step.column, full)
        ov.load(tiles.ov, config.block_k, config.v_width, span, step.column, full)
        if config.transposed:
            bulk_load(stats, params.stats_of(walk, step), config.stat_bytes, full)
        if not is_sent:  # the task goes second, as the previous one may still be using its stage
            _send_task(config, arguments, pipelines, task)
        step, is_sent = walk.after(step), True
    if not is_sent:
        _send_task(config, arguments, pipelines, task)


@device
def _send_task(
    config: HopperBackward,
    arguments: HopperBackwardParams,
    pipelines: BackwardPipelines,
    task: Task,
) -> None:
    arrays, span = arguments.params.held, held_span(config, task)
    qk = KeySource(config, address_of(arguments.held_qk), arrays.qk)
    ov = KeySource(config, address_of(arguments.held_ov), arrays.ov)
    pipelines.held.wait_until_empty()
    pipelines.tasks.write(task)
    first = pipelines.held_tiles(0)
    full = pipelines.held.expect_bytes(config.held_values * config.element.bytes)
    for group in unroll(range(config.groups)):
        row, offset = task.first_query + 64 * group, group * config.group_values
        qk.load(ptr(first.qk, offset), 64, config.qk_width, span, row, full)
        if config.makes_d_qk:
            ov.load(ptr(first.ov, offset), 64, config.v_width, span, row, full)
