"""Splits the queries of each tile of keys across thread blocks, to fill the GPU and to share L2."""

import math
from typing import NamedTuple

from ..kernels.backward.finish import SumConfig
from ..kernels.backward.key_sums import (
    VECTOR,
    KeyGradient,
    KeyGradients,
    KeySums,
    finish_key_gradients,
)
from ..kernels.backward.params import Parts
from ..spec.backward import BackwardSpecialisation
from ..spec.element import Element
from ..spec.gpu import Gpu
from ..spec.launch import Launch
from ..spec.specialisation import round_up
from .buffers import Buffer, SizedCall, ceil_div, check_blocks
from .copies import zero_launch
from .estimates import room_for

# These times are in units of what a task spends on one query.
_TASK_TIME = 64  # to start a task and to end it
_FINISH_TIME = 192  # for one more launch
_PARTS_TIME = 300  # to write and read the parts of as many tasks as the GPU runs at once
_MOST_SPLITS = 64
_MOST_WAVES = 6  # split tasks fill the GPU at most so many times, unless they would drift apart
_UNEVEN_TAIL = 0.25  # uneven tasks leave the GPU idle for about this share of a typical one

# Causal tasks differ in length, so with each head of a GQA group they drift further apart, until
# they no longer find each other's queries and sums of dQ in L2.
_HEADS_IN_STEP = 4  # the tasks of a sliding window differ less, and can take twice as many
_DRIFT_LOSS = 0.32  # tasks with twice as many heads, or more, take this much longer

_MANY_WAVES = 10  # with more, the end of a call counts for little
_WIDEST_SECTION = 16  # with more heads at once, too few tasks share each


class QuerySplits(NamedTuple):
    heads: int = 1  # a GQA group is cut into so many equal parts
    steps: int = 1  # so many tasks take turns at the steps of each part

    @property
    def total(self) -> int:
        return self.heads * self.steps


def query_splits(
    call: SizedCall, tasks: int, queries: tuple[int, int], config: BackwardSpecialisation, gpu: Gpu
) -> QuerySplits:
    """Return the splits that end soonest.

    A typical task and the longest one stream so many `queries` of each head.
    """
    group, room = call.group, room_for(config, gpu)
    is_uneven, in_step = queries[0] < queries[1], group
    # With more keys than queries, the parts could outgrow all other scratch memory.
    if config.adds_dq and config.triangular and call.q.layout.shape[1] >= call.k.layout.shape[1]:
        in_step = _HEADS_IN_STEP if is_uneven else 2 * _HEADS_IN_STEP

    def time(splits: QuerySplits) -> float:
        typical, longest = (
            group // splits.heads * round_up(ceil_div(x, splits.steps), config.block_k) + _TASK_TIME
            for x in queries
        )
        waves = tasks * splits.total / room
        rounds = waves + _UNEVEN_TAIL if is_uneven else math.ceil(waves)
        drift = _DRIFT_LOSS * min(max(group / splits.total / in_step - 1, 0), 1)
        parts = _FINISH_TIME + _PARTS_TIME * waves if splits.total > 1 else 0
        return max(longest, (rounds + drift * waves) * typical) + parts

    steps = ceil_div(group * queries[1], config.block_k)
    most = min(max(_MOST_WAVES * room // tasks, ceil_div(group, in_step)), steps, _MOST_SPLITS)
    choices = (QuerySplits(math.gcd(n, group), n // math.gcd(n, group)) for n in range(1, most + 1))
    # A walk that skips blocks cannot take turns with another.
    allowed = (x for x in choices if x.steps == 1 or not config.patterned)
    return min(allowed, key=time, default=QuerySplits())


def fewest_section_heads(tasks: int, tiles: int, task_heads: int, room: int) -> int:
    """Return how many heads a section of the schedule should have, even if they do not fit in L2.

    With fewer, the last section's longest tasks would start late, and end after all the others.
    Each head has so many `tiles` of keys, and each task takes `task_heads` heads of Q.
    """
    if tasks > _MANY_WAVES * room:
        return 1
    return min(ceil_div(2 * room, tiles), _WIDEST_SECTION // ceil_div(task_heads, 2))


def key_sums(
    call: SizedCall, dk: Buffer, dv: Buffer, splits: int, gpu: Gpu
) -> tuple[Parts, list[Launch], Launch]:
    """Return the parts of dK and dV, the launches before the passes, and the one after them."""
    config = SumConfig(dk.layout.dtype, Element(dk.layout.dtype))
    gradients, before = [], []
    for gradient in dk, dv:
        batch, keys, heads, columns = gradient.layout.shape
        width = round_up(columns, VECTOR)
        parts = call.scratch((batch, keys, heads * splits, width), config.total.__name__)
        vectors = check_blocks(batch * keys * heads * width // VECTOR, "k", call.layout("k").shape)
        sums = KeySums(parts.number, keys, heads * splits, width)
        gradients.append(KeyGradient(sums, gradient.tensor(), columns, vectors))
        if call.spec.features.has_key_range:  # no pass writes the rows outside it
            before.append(zero_launch(parts, gpu))
    work = KeyGradients(gradients[0], gradients[1], splits)
    blocks = ceil_div(work.dk.vectors + work.dv.vectors, config.threads)
    finish = Launch(finish_key_gradients, config, work, blocks, gpu.overlaps_kernels)
    return Parts(work.dk.sums, work.dv.sums), before, finish
