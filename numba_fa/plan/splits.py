"""Cuts a forward call into tasks: which heads share a tile, and which tasks share its keys.

The host splits the keys of a dense call. If the lengths are on the device, it only bounds the
sizes, and `kernels.passes.list_tasks` decides within those bounds.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ..kernels.common.divisor import divisor
from ..kernels.common.results import FIRST_COLUMN, Partials
from ..kernels.common.schedule import Schedule, section_size
from ..kernels.common.splitting import SPLIT_WAVES, even_splits, most_added_tasks, most_splits
from ..kernels.common.task_list import MOST_CHECKS, TaskList, list_words
from ..kernels.passes.list_tasks import WARPS, ListConfig, ListParams, list_tasks
from ..kernels.passes.page_checks import PAGES_AT_ONCE
from ..language.types import ABSENT
from ..spec.features import Features
from ..spec.gpu import Gpu
from ..spec.launch import Launch
from ..spec.scalars import MAX_TOKENS
from ..spec.specialisation import Specialisation, round_up
from .buffers import LONGEST_SKEW, SizedCall, ceil_div, check_blocks
from .families import FAMILIES
from .params import packing_check, sequences
from .summaries import mask_params

_LEAST_GAIN = 0.9  # a kernel that can pack and split is a little slower, and one more to compile
_SMALL_TILE_LOSS = 0.2  # smaller tiles take about this much longer for the same scores
_FULL_STEP = 128  # a step of so many keys runs at full speed
_KEYS_PER_TASK = 128  # starting and ending a task takes as long as so many keys
_KEYS_PER_PARTIAL_ROW = 5  # writing and merging a row of a split takes as long as so many keys
_FEWEST_SCORES = 2**17  # a multiprocessor takes some microseconds for these
_LONG_CALL = 8192  # with so many keys for each thread block, a launch adds about 1% of the time
_FEWEST_TILES = 3  # a counter pays only if the tasks get longer over at least so many tiles
_FULL_ROUNDS = 0.88  # a counter gains nothing if pairs keep this share of the blocks busy
_MOST_STEPS = 2**29  # the device adds up all tasks' steps in 32 bits
_MOST_FLAGS = 2**20  # every block that checks pages has a flag for every sequence


def room_for(config: Specialisation, gpu: Gpu) -> int:
    """Return how many tasks the GPU runs at once."""
    return FAMILIES[config.kernel].blocks_at_once(config, gpu)


def sharing_pays(call: SizedCall, config: Specialisation, gpu: Gpu) -> bool:
    """Return whether packing heads and splitting keys would end sooner than `config` does."""
    batch, room, tokens, keys = call.batch, room_for(config, gpu), call.tokens, _seen_keys(call)
    if config.varlen and batch:  # the host knows only the mean lengths
        tokens = ceil_div(call.q.layout.shape[1], batch)
        keys = min(keys, ceil_div(call.k.layout.shape[1], batch))
    plain = batch * call.heads * ceil_div(tokens, config.block_q)
    packed = batch * call.kv_heads * ceil_div(tokens * call.group, config.block_q)
    rows = min(tokens * call.group, config.block_q)
    splits = _even_splits(call, packed, rows, keys, room)
    time = _makespan(call, config, packed * splits, gpu) * (keys / splits + _KEYS_PER_TASK)
    if splits > 1:
        time += _KEYS_PER_PARTIAL_ROW * rows * packed * splits / room
    return time < _LEAST_GAIN * _makespan(call, config, plain, gpu) * (keys + _KEYS_PER_TASK)


def _makespan(call: SizedCall, config: Specialisation, tasks: int, gpu: Gpu) -> float:
    """Return how long the tasks take, in units of the longest one.

    In a causal call, each thread block pairs a long task with a short one.
    """
    pairs, single = divmod(ceil_div(tasks, room_for(config, gpu)), 2)
    keys = _seen_keys(call)
    is_paired = config.triangular and keys == call.keys > 0
    return single + pairs * (1 + (_fewest_keys(call) / keys if is_paired else 1))


def quickest_tiles(call: SizedCall, configs: Sequence[Specialisation], gpu: Gpu) -> Specialisation:
    """Return the first config, unless it would leave so much unused that another ends sooner."""
    keys = _seen_keys(call)

    def scores(config: Specialisation) -> float:
        tasks = call.batch * call.heads * ceil_div(call.tokens, config.block_q)
        length = round_up(keys, config.block_k) + _KEYS_PER_TASK
        return _makespan(call, config, tasks, gpu) * config.block_q * length

    # Shorter steps are slower, and so pay only where one of them takes all the keys.
    others = [x for x in configs[1:] if x.block_k >= min(keys, _FULL_STEP)]
    best, usual = min([configs[0], *others], key=scores), scores(configs[0])
    gain = usual - scores(best)
    return best if gain > max(_SMALL_TILE_LOSS * usual, _FEWEST_SCORES) else configs[0]


def balancing_pays(call: SizedCall, config: Specialisation, gpu: Gpu) -> bool:
    """Return whether blocks should get their tasks from an atomic counter, and not in pairs.

    A window makes the pairs unequal, and a last round of pairs may leave many blocks idle. But
    clearing the counter takes a launch.
    """
    if config.splits_keys or not (config.windowed or config.triangular):
        return False
    if call.balances is not None:
        return call.balances
    tiles, room = ceil_div(call.tokens, config.block_q), room_for(config, gpu)
    tasks = call.batch * call.heads * tiles
    fewest, most = _fewest_keys(call), _seen_keys(call)
    growing = ceil_div(most - fewest, config.block_q)  # over so many tiles, the tasks get longer
    is_uneven = tasks > room and 2 * fewest <= most and growing >= max(_FEWEST_TILES, tiles / 4)
    if config.windowed:
        return is_uneven or tasks * most > _LONG_CALL * room
    return is_uneven and tasks < _FULL_ROUNDS * round_up(tasks, 2 * room)


def count_splits(call: SizedCall, config: Specialisation, gpu: Gpu) -> int:
    """Return into how many parts a tile's keys are split. For listed tasks it is the most."""
    if not config.splits_keys or config.batch_invariant:
        return 1
    rows, keys = call.tokens * call.group, _seen_keys(call)
    if config.lists_tasks:
        fewest_rows = min(call.group if config.varlen else rows, config.block_q)
        return call.scalars.num_splits or most_splits(keys, fewest_rows, False)
    tasks = call.batch * call.kv_heads * ceil_div(rows, config.block_q)
    return _even_splits(call, tasks, min(rows, config.block_q), keys, room_for(config, gpu))


def _even_splits(call: SizedCall, tasks: int, rows: int, keys: int, room: int) -> int:
    wanted = even_splits(tasks, room, most_splits(keys, rows, False)) if tasks else 1
    return call.scalars.num_splits or wanted


def _seen_keys(call: SizedCall) -> int:
    """Return a limit on the keys that one query sees."""
    (left, right), keys = call.scalars.window, call.readable_keys
    if call.spec.top_left and right is not None:
        keys = min(keys, call.tokens + right)
    if left is None or (right is None and call.spec.top_left):
        return keys
    return min(keys, left + (call.tokens if right is None else right + 1))


def _fewest_keys(call: SizedCall) -> int:
    """Return about how many keys the first query sees."""
    right, most = call.scalars.window[1], _seen_keys(call)
    if right is None:
        return most
    diagonal = 0 if call.spec.top_left else call.keys - call.tokens
    return min(max(diagonal + right, 0), most)


def schedule(call: SizedCall, config: Specialisation, splits: int, gpu: Gpu) -> Schedule:
    """Return the order of the tasks. For listed ones, its number of tiles is only a limit."""
    entries, tokens, _, _ = call.q.layout.shape
    group = 1 if config.packs_heads else call.group
    rows = check_blocks(tokens * call.group // group, "q", call.layouts[0].shape)
    if config.varlen:
        tiles, keys = rows // config.block_q + call.batch + 1, call.k.layout.shape[1]
        keys = call.guess_length(keys, LONGEST_SKEW) if call.spec.keys == "packed" else keys
    else:
        tiles, keys = ceil_div(rows, config.block_q), call.keys // splits
    if config.lists_tasks:
        added = most_added_tasks(entries * tiles * call.kv_heads, room_for(config, gpu))
        tiles, most = entries * tiles * splits, entries * tiles + added // call.kv_heads
        entries, splits, tiles = 1, 1, tiles if call.scalars.num_splits else min(tiles, most)

    all_kv_heads, section_kv_heads = entries * splits * call.kv_heads, 1
    if config.lists_tasks and call.spec.keys != "packed":  # the longest go first, across heads
        section_kv_heads = all_kv_heads
    elif config.causal or config.lists_tasks or config.varlen:
        head_bytes = keys * (config.head_dim + config.head_dim_v) * call.k.layout.item_bytes
        section_kv_heads = section_size(all_kv_heads, head_bytes, gpu.l2_bytes)
    return Schedule(call.kv_heads * group, all_kv_heads * group, section_kv_heads * group, tiles)


def partials(call: SizedCall, config: Specialisation, splits: int, gpu: Gpu) -> Partials:
    data: Any = call.q.number  # never used with a single split
    width = FIRST_COLUMN + round_up(config.head_dim_v, FIRST_COLUMN)
    if splits > 1:
        entries, tokens, heads, _ = call.q.layout.shape
        rows = entries * tokens * heads * splits
        if config.lists_tasks and not call.scalars.num_splits:
            each = min(SPLIT_WAVES * config.block_q, (SPLIT_WAVES + 1) * tokens * call.group)
            rows = min(rows, each * room_for(config, gpu))
        check_blocks(rows, "q", call.layouts[0].shape)
        data = call.scratch((rows, width), config.total.__name__).number
    return Partials(data, call.heads, splits, width)


def task_list(
    call: SizedCall, config: Specialisation, splits: int, entries: int, gpu: Gpu
) -> tuple[TaskList, Launch]:
    """Return a list with room for so many entries, and the launch that writes it."""
    own, count = _list_config(call.spec.features, call.spec.appends), call.batch + config.varlen
    parts = checks = 0
    if config.paged:
        by_width = ceil_div(call.layout("block_table").shape[1], PAGES_AT_ONCE)
        parts = max(min(by_width, MOST_CHECKS * WARPS // count), 1)
        checks = min(ceil_div(count * parts, WARPS), MOST_CHECKS, ceil_div(_MOST_FLAGS, count))
    words = call.scratch((list_words(count, checks, entries),), "int32")
    tasks = TaskList(words.number, count, entries, checks - 1)
    params = ListParams(
        tasks,
        packing_check(call) if config.varlen else ABSENT,
        sequences(call, own),
        mask_params(call, own)[0],
        divisor(config.block_q),
        divisor(min(max(config.block_k, entries * call.readable_keys // _MOST_STEPS), MAX_TOKENS)),
        call.kv_heads,
        call.group if call.heads else 0,
        room_for(config, gpu),
        1 if splits == 1 else call.scalars.num_splits or 0,
        parts,
    )
    return tasks, Launch(list_tasks, own, params, 1 + checks, gpu.overlaps_kernels)


@lru_cache(maxsize=1024)
def _list_config(features: Features, appends: bool) -> ListConfig:
    names = "causal", "windowed", "has_key_range", "varlen", "cached", "paged"
    return ListConfig(
        has_keys=features.varlen and (appends or not features.cached),
        appends=appends and features.paged,
        **{name: getattr(features, name) for name in names},
    )
