"""Splits the queries of each tile of keys across thread blocks, if the tiles leave the GPU idle."""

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
from .splits import room_for

# These times are in units of what a task spends on one query.
_TASK_TIME = 64  # to start a task and to end it
_FINISH_TIME = 192  # for one more launch
_PARTS_TIME = 300  # to write and read the parts of as many tasks as the GPU runs at once
_MOST_SPLITS = 64
_MOST_WAVES = 6  # the split tasks fill the GPU at most so many times, which bounds their parts


class QuerySplits(NamedTuple):
    heads: int = 1  # a GQA group is cut into so many equal parts
    steps: int = 1  # so many tasks take turns at the steps of each part

    @property
    def total(self) -> int:
        return self.heads * self.steps


def query_splits(
    group: int, tasks: int, queries: tuple[int, int], config: BackwardSpecialisation, gpu: Gpu
) -> QuerySplits:
    """Return the splits that end soonest.

    A typical task and the longest one stream so many `queries` of each head.
    """
    room = room_for(config, gpu)

    def time(splits: QuerySplits) -> int:
        typical, longest = (
            group // splits.heads * round_up(ceil_div(x, splits.steps), config.block_k) + _TASK_TIME
            for x in queries
        )
        parts = _FINISH_TIME + _PARTS_TIME * tasks * splits.total // room if splits.total > 1 else 0
        return max(longest, ceil_div(tasks * splits.total, room) * typical) + parts

    steps = ceil_div(group * queries[1], config.block_k)
    most = min(_MOST_WAVES * room // tasks, steps, _MOST_SPLITS)
    choices = (QuerySplits(math.gcd(n, group), n // math.gcd(n, group)) for n in range(1, most + 1))
    # A walk that skips blocks cannot take turns with another.
    allowed = (x for x in choices if x.steps == 1 or not config.patterned)
    return min(allowed, key=time, default=QuerySplits())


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
