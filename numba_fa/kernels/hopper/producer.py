"""The Hopper forward kernel's producer, which loads each tile ahead of its use.

One thread is enough to drive the TMA, but where pages cut a tile into several boxes, each box gets
a thread. All 128 threads gather what is no box with `cp.async`: the rows of a packed GQA group, and
those of small pages. They also convert values that the tensor cores do not take, and transpose V
for those that multiply fp8.
"""

from typing import Annotated, NamedTuple

import numpy as np

from ...language.arithmetic import divide, int32
from ...language.declarations import device, struct
from ...language.memory import registers
from ...language.tensor_maps import address_of
from ...language.threads import thread_index
from ...language.types import Int32, TensorMapArgument, When
from ...ptx.ampere import cp_async_wait
from ...spec.hopper import HopperSpecialisation
from ..common.forward_params import ForwardParams
from ..common.matrices import Tensor
from ..common.page_lookups import LANE_KEYS, PageLookups
from ..common.shared_tiles import rows_per_warp
from ..common.task import Step, Task
from .key_source import KeySource
from .persistent import IDLE, PersistentScheduler
from .pipeline import Pipeline
from .pipelines import Pipelines
from .task_slots import PRODUCER_WARPS, is_leader


class Mapped(NamedTuple):
    map: TensorMapArgument


class HopperForwardParams(NamedTuple):
    params: ForwardParams
    scheduler: PersistentScheduler
    box_rows: Int32  # of the maps of K and V
    q: Annotated[Mapped, When(Mapped, "maps_queries")]
    k: Annotated[Mapped, When(Mapped, "maps_keys")]
    v: Annotated[Mapped, When(Mapped, "maps_keys")]


@device
def produce(
    config: HopperSpecialisation, arguments: HopperForwardParams, pipelines: Pipelines
) -> None:
    params, scheduler = arguments.params, arguments.scheduler
    schedule = params.begin(config)
    for round in range(int32(0), scheduler.rounds):
        number = pipelines.tasks.next_number(scheduler, schedule, round)
        if number != IDLE:
            _send(config, arguments, pipelines, params.task(config, number))
        elif config.dynamic_schedule:  # no task is left
            break
    if not config.maps_queries:
        pipelines.tasks.send_stop()
        cp_async_wait()  # a thread must outlive its copies
    elif is_leader(config):
        pipelines.tasks.send_stop()


@device
def _send(
    config: HopperSpecialisation, arguments: HopperForwardParams, pipelines: Pipelines, task: Task
) -> None:
    params = arguments.params
    if config.varlen and task.first_query >= task.queries():  # this spare tile has no queries
        return
    key, key_end = params.mask.key_span(config, task)
    pages = params.lookups(config, task, PRODUCER_WARPS, registers((2, LANE_KEYS), np.int32(0)))
    if not (config.multiplies_float8 or _sends_keys(config, pages, arguments.box_rows)):
        key_end = key  # so this thread only helps with Q
    k = _Stream(config, pipelines.k, params.k, arguments.k, config.head_dim, pages)
    v = _Stream(config, pipelines.loaded_v, params.v, arguments.v, config.head_dim_v, pages)
    if key < key_end:
        pages.look_ahead(key)

    # If Q's only stage is in use until the previous task ends, start loading K first.
    k_first = config.q_stages == 1 and not config.q_in_registers
    first_key = following = key
    if k_first and key < key_end:
        following = k.send_keys(pipelines, arguments, task, key, key_end)
    if config.announces_steps and is_leader(config):
        pipelines.q.wait_until_empty()
        pipelines.first_steps.write(Step(task.head, key), False)
    if not config.maps_queries:
        pipelines.gather_task(task, params.q.query_rows(config, config.q_element, task))
    elif is_leader(config):
        pipelines.send_task(task, address_of(arguments.q.map))
    if not k_first and key < key_end:
        following = k.send_keys(pipelines, arguments, task, key, key_end)
    while key < key_end:
        if not config.shares_kv:
            v.send(pipelines, arguments, task, key)
        if config.multiplies_float8 and key > first_key:  # a block behind, which has arrived
            pipelines.transpose_values()
        key = following
        if key < key_end:
            following = k.send_keys(pipelines, arguments, task, key, key_end)
    if config.multiplies_float8 and key > first_key:
        pipelines.transpose_values()


@device
def _sends_keys(config: HopperSpecialisation, pages: PageLookups, box_rows: int) -> bool:
    """Return whether this thread helps to load K and V."""
    if config.gathers_keys:
        return True
    if config.paged:  # its row must be the first of a box
        row = pages.first_row()
        has_row = thread_index() % 32 < rows_per_warp(config.block_k, PRODUCER_WARPS)
        return has_row & (row < config.block_k) & (divide(row, box_rows)[1] == 0)
    return is_leader(config)


@struct
class _Stream(NamedTuple):
    """This is K or V, and the pipeline that carries its blocks."""

    config: HopperSpecialisation
    pipeline: Pipeline
    tensor: Tensor
    mapped: Mapped
    columns: int
    pages: PageLookups

    def send_keys(
        self, pipelines: Pipelines, arguments: HopperForwardParams, task: Task, key: int, end: int
    ) -> int:
        """Start a step: send K's block at `key`, and return where the next block starts."""
        config, mask = self.config, arguments.params.mask
        following = mask.next_unmasked(config, task, key + config.block_k, end)
        if config.paged:  # the block at `key` becomes the current one of K's and V's lookups
            self.pages.look_ahead(following)
        if config.announces_steps and is_leader(config):
            is_partial = mask.is_partial(config, task, (task.first_query, key), config.block_q)
            self.pipeline.wait_until_empty()
            pipelines.steps.write(Step(task.head, following), is_partial)
        self.send(pipelines, arguments, task, key)
        return following

    def send(
        self, pipelines: Pipelines, arguments: HopperForwardParams, task: Task, key: int
    ) -> None:
        if self.config.gathers_keys:
            rows = self.tensor.key_rows(self.config, task, arguments.params.sequences.cache)
            pipelines.gather_keys(self.pipeline, self.pages.applied_to(rows), self.columns, key)
            return
        box_rows = arguments.box_rows
        if self.config.multiplies_float8 and not _sends_keys(self.config, self.pages, box_rows):
            return  # this thread only transposes
        source = KeySource(self.config, address_of(self.mapped.map), self.tensor)
        if self.config.paged:
            pipelines.send_pages(self.pipeline, source, self.pages, task.keys(), key, box_rows)
        else:
            pipelines.send_keys(self.pipeline, source, task, key)
