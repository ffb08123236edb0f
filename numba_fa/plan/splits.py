"""Cuts a forward call into tasks: which heads share a tile, and which tasks share its keys.

The host splits the keys of a dense call. If the lengths are on the device, it only bounds the
sizes, and `kernels.passes.list_tasks` decides within those bounds.
"""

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
from .estimates import room_for, seen_keys
from .families import FAMILIES
from .params import packing_check, sequences
from .summaries import mask_params

_MOST_STEPS = 2**29  # the device adds up all tasks' steps in 32 bits
_MOST_FLAGS = 2**20  # every block that checks pages has a flag for every sequence


def count_splits(call: SizedCall, config: Specialisation, gpu: Gpu) -> int:
    """Return the splits of a tile's keys in decoding. For listed tasks, return the most."""
    if config.batch_invariant:
        return 1
    if call.scalars.num_splits:
        return call.scalars.num_splits
    rows, keys = call.tokens * call.group, seen_keys(call)
    if config.lists_tasks:
        return most_splits(keys, min(call.group if config.varlen else rows, config.block_q), False)
    tasks = call.batch * call.kv_heads * ceil_div(rows, config.block_q)
    most = most_splits(keys, min(rows, config.block_q), False)
    return even_splits(tasks, room_for(config, gpu), most) if tasks else 1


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
        tasks = section_kv_heads * group * tiles
        # An odd section has a task with no partner, which takes the place of a whole pair.
        is_paired = FAMILIES[config.kernel].pairs_tasks and not config.dynamic_schedule
        if is_paired and tasks % 2 and tasks < room_for(config, gpu):
            section_kv_heads = min(section_kv_heads + 1, all_kv_heads)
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
