"""The Hopper backward kernel's producer is one thread, which loads each tile with the TMA.

In float32 it is all 128 threads, which split the values into terms on their way.
"""

from typing import Annotated, NamedTuple

from ...language.arithmetic import int32, no_unroll, unroll
from ...language.declarations import device, struct
from ...language.memory import ptr
from ...language.tensor_maps import address_of
from ...language.threads import thread_index
from ...language.types import TensorMapArgument, When
from ...ptx.hopper import bulk_load
from ...spec.hopper import HopperBackward
from ..backward.params import BackwardParams
from ..backward.tasks import Walk, held_span
from ..common.task import Step, Task
from .backward_pipelines import BackwardPipelines
from .key_source import KeySource
from .persistent import IDLE, PersistentScheduler
from .task_slots import PRODUCER_THREADS, PRODUCER_WARPS, is_leader


class Maps(NamedTuple):
    held_qk: TensorMapArgument
    held_ov: TensorMapArgument
    streamed_qk: TensorMapArgument
    streamed_ov: TensorMapArgument


class HopperBackwardParams(NamedTuple):
    params: BackwardParams
    scheduler: PersistentScheduler
    maps: Annotated[Maps, When(Maps, "maps_queries")]


@device
def produce(
    config: HopperBackward, arguments: HopperBackwardParams, pipelines: BackwardPipelines
) -> None:
    tasks, scheduler = arguments.params.tasks, arguments.scheduler
    for round in range(int32(0), scheduler.rounds):
        number = pipelines.tasks.next_number(scheduler, tasks.schedule, round)
        if number == IDLE:  # no task is left
            break
        _Sender(config, arguments, pipelines, tasks.find(config, number)).send()
    pipelines.tasks.send_stop()


@struct
class _Sender(NamedTuple):
    config: HopperBackward
    arguments: HopperBackwardParams
    pipelines: BackwardPipelines
    task: Task

    def send(self) -> None:
        if self.task.first_query >= self.task.sequence.tokens:
            return
        walk = self.arguments.params.walk(self.config, self.task)
        step, is_sent = walk.first(), False
        while walk.has(step):
            following = self._open_step(walk, step)
            if self.config.converts:
                self._convert_step(walk, step)
            else:
                self._load_step(walk, step)
            if not is_sent:  # the task goes second, as the previous one may still be in its stage
                self._send_task(step)
            step, is_sent = following, True
        if not is_sent:
            self._send_task(step)

    def _open_step(self, walk: Walk, step: Step) -> Step:
        """Wait for a stage for `step`, and return the step that follows it."""
        config, following = self.config, walk.after(step)
        corner = self.task.first_query, step.column
        is_partial = walk.mask.is_partial(config, walk.task_at(step), corner, config.block_q)
        self.pipelines.streamed.wait_until_empty()
        if config.announces_steps and is_leader(config):
            self.pipelines.steps.write(following, is_partial)
        return following

    def _send_task(self, first: Step) -> None:
        self.pipelines.held.wait_until_empty()
        if is_leader(self.config):
            self.pipelines.tasks.write(self.task)
        if self.config.announces_steps and is_leader(self.config):
            self.pipelines.first_steps.write(first, False)
        if self.config.converts:
            self._convert_held()
        else:
            self._load_held()

    def _load_step(self, walk: Walk, step: Step) -> None:
        config, params, maps = self.config, self.arguments.params, self.arguments.maps
        qk = KeySource(config, address_of(maps.streamed_qk), params.streamed.qk)
        ov = KeySource(config, address_of(maps.streamed_ov), params.streamed.ov)
        (tiles, stats), span = self.pipelines.streamed_tiles(), walk.span(step)
        tile_bytes = config.streamed_values * config.element.bytes
        full = self.pipelines.streamed.expect_bytes(tile_bytes + config.stat_bytes)
        qk.load(tiles.qk, config.block_k, config.qk_width, span, step.column, full)
        ov.load(tiles.ov, config.block_k, config.v_width, span, step.column, full)
        if config.transposed:
            bulk_load(stats, params.stats_of(walk, step), config.stat_bytes, full)

    def _load_held(self) -> None:
        config, arrays, maps = self.config, self.arguments.params.held, self.arguments.maps
        qk = KeySource(config, address_of(maps.held_qk), arrays.qk)
        ov = KeySource(config, address_of(maps.held_ov), arrays.ov)
        first, span = self.pipelines.held_tiles(0), held_span(config, self.task)
        full = self.pipelines.held.expect_bytes(config.held_values * config.element.bytes)
        for group in unroll(range(config.row_groups)):
            row, offset = self.task.first_query + 64 * group, group * config.group_values
            qk.load(ptr(first.qk, offset), 64, config.qk_width, span, row, full)
            if config.makes_d_qk:
                ov.load(ptr(first.ov, offset), 64, config.v_width, span, row, full)

    def _convert_step(self, walk: Walk, step: Step) -> None:
        config, params, span = self.config, self.arguments.params, walk.span(step)
        tiles, stats = self.pipelines.streamed_tiles()
        qk, ov = self.pipelines.as_shared_tiles(tiles, config.block_k)
        qk.start_gather(params.streamed.qk.rows(config.element, span), step.column, PRODUCER_WARPS)
        ov.start_gather(params.streamed.ov.rows(config.element, span), step.column, PRODUCER_WARPS)
        for i in range(thread_index() % PRODUCER_THREADS, config.stat_bytes // 4, PRODUCER_THREADS):
            stats[i] = params.stats_of(walk, step)[i]
        self.pipelines.streamed.arrive_after_gather(config.element)

    def _convert_held(self) -> None:
        config, arrays = self.config, self.arguments.params.held
        span = held_span(config, self.task)
        for group in no_unroll(range(config.row_groups)):
            qk, ov = self.pipelines.as_shared_tiles(self.pipelines.held_tiles(group), 64)
            row = int32(self.task.first_query + 64 * group)
            qk.start_gather(arrays.qk.rows(config.element, span), row, PRODUCER_WARPS)
            if config.makes_d_qk:
                ov.start_gather(arrays.ov.rows(config.element, span), row, PRODUCER_WARPS)
        self.pipelines.tasks.finish_gather()
