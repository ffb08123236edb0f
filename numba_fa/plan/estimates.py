"""Estimates the time of a forward call, to choose its tiles, its splits and its schedule.

Most constants are fitted to timings of "wgmma" in 16 bits on an H100. `_MASK_TIME` rests on a few
calls, and `_LONGEST_TASK` is a guess. Other GPUs and element types use the same values.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..kernels.common.splitting import SPLIT_WAVES, even_splits, most_splits
from ..spec.gpu import Gpu
from ..spec.scalars import MAX_SPLITS
from ..spec.specialisation import Specialisation, round_up
from .buffers import SizedCall, ceil_div
from .families import FAMILIES

# A step's fixed costs are counted by adding these to its tile's queries, columns and keys.
_STEP_ROWS, _STEP_COLUMNS, _STEP_KEYS = 191, 155, 25

# These are in microseconds.
_STEP_TIME = 1.03e-7  # for each query, column and key
_TASK_TIME = 1.2  # to start a task and to end it
_GATHER_TIME = 0.5  # more for a task whose queries come from several heads
_LAUNCH_TIME = 1.9  # to clear a counter, or to merge
_LIST_TIME = 1.5  # to list the tasks on the device
_MASK_TIME = 3.2e-5  # for each score in a tile, if there are few keys
_PARTIAL_TIME = 3.3e-6  # to write and read one value of a partial result

# The steps of a kernel that can split take this much longer, without a pattern and with one.
_SPLIT_LOSS, _PATTERN_SPLIT_LOSS = 1.04, 1.35
_UNEVEN_TAIL = 0.1  # a counter leaves the GPU idle for about this share of a typical task
_LONGEST_TASK = 2  # of a packed batch, over that of a sequence of the mean length
_FEW_KEYS = 64  # with no more, a task is one step, which is mostly masked unless it is short
_WARPGROUP_ROWS = 64
_SPLIT_KEYS = 128  # the keys are split in multiples of so many

_LONG_CALL = 8192  # with so many keys for each thread block, a launch adds about 1% of the time
_FEWEST_TILES = 3  # a counter pays only if the tasks get longer over at least so many tiles
_FULL_ROUNDS = 0.88  # a counter gains nothing if pairs keep this share of the blocks busy
_SHORT_TASK = 1024  # a task with at most so many keys spends much of its time on memory


class Choice(NamedTuple):
    """A choice is one way to run a forward call."""

    config: Specialisation
    splits: int = 1  # of a tile's keys


def room_for(config: Specialisation, gpu: Gpu) -> int:
    """Return how many tasks the GPU runs at once."""
    return FAMILIES[config.kernel].blocks_at_once(config, gpu)


def seen_keys(call: SizedCall) -> int:
    """Return a limit on the keys that one query sees."""
    (left, right), keys = call.scalars.window, call.readable_keys
    if call.spec.top_left and right is not None:
        keys = min(keys, call.tokens + right)
    if left is None or (right is None and call.spec.top_left):
        return keys
    return min(keys, left + (call.tokens if right is None else right + 1))


class Estimates:
    """Estimates one call's time under each choice. For packed sequences it uses mean lengths."""

    def __init__(self, call: SizedCall, gpu: Gpu) -> None:
        self.call, self.gpu, self.tokens, self.keys = call, gpu, call.tokens, call.keys
        if call.spec.queries == "packed" and call.batch:
            self.tokens = ceil_div(call.q.layout.shape[1], call.batch)
            self.keys = ceil_div(call.k.layout.shape[1], call.batch)
        # The first query sees about the fewest keys, and the last one the most.
        self.fewest = self.most = min(seen_keys(call), self.keys)
        if (right := call.scalars.window[1]) is not None:
            diagonal = 0 if call.spec.top_left else self.keys - self.tokens
            self.fewest = min(max(diagonal + right, 0), self.most)

    def microseconds(self, choice: Choice) -> float:
        """Return the time on the GPU, without the launch that every choice needs."""
        (config, splits), call = choice, self.call
        tasks, rows = self._tasks_and_rows(config)
        step, ends = _step_time(config), _TASK_TIME + _GATHER_TIME * config.packs_heads
        if self.keys <= _FEW_KEYS:
            ends += _MASK_TIME * config.block_q * config.block_k
        longest, mean = (x * step + ends for x in self._steps(choice, rows))
        waves = tasks * splits / room_for(config, self.gpu)
        if config.dynamic_schedule:
            time = max(longest, (waves + _UNEVEN_TAIL) * mean) + _LAUNCH_TIME
        else:  # a thread block pairs a long task with a short one
            time = max(longest, math.ceil(waves) * mean)
        time += _LIST_TIME * config.lists_tasks
        values = call.batch * call.heads * self.tokens * splits * config.head_dim_v
        return time + (_LAUNCH_TIME + _PARTIAL_TIME * values if splits > 1 else 0)

    def splits_to_try(self, config: Specialisation) -> Iterator[Choice]:
        """Yield `config` with each number of splits that could be the fastest."""
        (tasks, rows), room = self._tasks_and_rows(config), room_for(config, self.gpu)
        if self.call.scalars.num_splits or not (tasks and self.most):
            yield Choice(config, self.call.scalars.num_splits or 1)
        elif config.lists_tasks:  # the device decides, by this rule
            yield Choice(config, even_splits(tasks, room, most_splits(self.most, rows, False)))
        else:
            blocks = ceil_div(self.most, _SPLIT_KEYS)
            # The tasks fill whole waves, or half of one in case the merge takes much of the time.
            places = room // 2, *range(room, SPLIT_WAVES * room + 1, room)
            for splits in sorted({1, *(min(n // tasks or 1, MAX_SPLITS) for n in places)}):
                yield Choice(config, ceil_div(blocks, ceil_div(blocks, splits)))

    def balancing_pays(self, config: Specialisation) -> bool:
        """Return whether blocks should get their tasks from an atomic counter, and not in pairs.

        A window makes the pairs unequal, a last round of pairs may leave many blocks idle, and a
        round of short pairs may not fit in L2. But clearing the counter takes a launch.
        """
        if not (self.call.allows_counter and (config.windowed or config.triangular)):
            return False
        tiles, room = ceil_div(self.tokens, config.block_q), room_for(config, self.gpu)
        tasks, fewest, most = self._tasks_and_rows(config)[0], self.fewest, self.most
        growing = ceil_div(most - fewest, config.block_q)  # over so many tiles, tasks get longer
        is_uneven = tasks > room and 2 * fewest <= most and growing >= max(_FEWEST_TILES, tiles / 4)
        if config.windowed:
            return is_uneven or tasks * most > _LONG_CALL * room
        if tiles > 1 and tasks > 2 * room and most <= _SHORT_TASK:
            row_bytes = (config.head_dim + config.head_dim_v) * self.call.k.layout.item_bytes
            task_bytes = config.block_q * row_bytes * (1 + 1 / self.call.group)  # Q, O, K and V
            if 2 * room * task_bytes > self.gpu.l2_bytes:
                return True
        return is_uneven and tasks < _FULL_ROUNDS * round_up(tasks, 2 * room)

    def _tasks_and_rows(self, config: Specialisation) -> tuple[int, int]:
        """Return the tasks before any is split, and the queries of a sequence's first task."""
        group = self.call.group if config.packs_heads else 1
        heads, queries = self.call.batch * self.call.heads // group, self.tokens * group
        tiles = _pieces(queries, config.block_q, config.varlen)
        return math.ceil(heads * tiles), min(queries, config.block_q)

    def _steps(self, choice: Choice, rows: int) -> tuple[float, float]:
        """Return the steps of the longest task, and the mean of all."""
        config, most = choice.config, self.most
        if config.windowed:  # the tokens' windows differ, but a warpgroup skips the others' keys
            tokens = rows // self.call.group if config.packs_heads else rows
            most = min(most + (tokens + _WARPGROUP_ROWS) // 2, self.keys)
        # A pattern may hide just the keys that would make the later tasks longer.
        growth = 0 if config.patterned else most - min(self.fewest + rows, most)
        mean = most - growth * min(growth / max(self.tokens, 1), 1) / 2
        longest = _pieces(most, config.block_k * choice.splits, config.varlen)
        mean = min(_pieces(mean, config.block_k * choice.splits, True), longest)
        if config.varlen and not (config.lists_tasks or config.windowed):  # a list evens them out
            longest *= min(_LONGEST_TASK, self.call.batch)
        return longest, mean


def _pieces(length: float, size: int, is_mean: bool) -> float:
    """Return how many pieces cover a length. Of unequal lengths, the last pieces are half full."""
    return max(length / size + 0.5, 1) if is_mean else math.ceil(length / size)


def _step_time(config: Specialisation) -> float:
    columns = (config.head_dim + config.head_dim_v) / 2 + _STEP_COLUMNS
    time = _STEP_TIME * (config.block_q + _STEP_ROWS) * columns * (config.block_k + _STEP_KEYS)
    if config.splits_keys:
        time *= _PATTERN_SPLIT_LOSS if config.patterned else _SPLIT_LOSS
    return time * FAMILIES[config.kernel].relative_time
