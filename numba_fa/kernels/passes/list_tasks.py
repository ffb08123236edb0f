"""Cuts sequences whose lengths are on the device into tasks of even size, and checks their pages.

The splits depend only on the lengths and the arrays' shapes, so a call gives the same bits on every
run. Only the order of the tasks may vary. Attention waits for this kernel, so its path is short.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from ...language.arithmetic import divide, int32, log2, no_unroll, reciprocal, unroll
from ...language.declarations import device
from ...language.memory import Pointer, ptr
from ...language.threads import block_index, shared_memory, sync_block, thread_index
from ...language.types import Float32, Int32, When
from ...ptx.atomics import add_shared, raise_shared
from ...spec.features import Features
from ..common.divisor import Divisor
from ..common.mask import Mask
from ..common.overlap import follow_previous_kernel
from ..common.packing import PackingCheck, PackingConfig, own_sequences
from ..common.sequences import Sequences
from ..common.splitting import even_splits, most_splits, uneven_splits
from ..common.task import Sequence
from ..common.task_list import COUNTER, ENTRIES, SPLIT_ENTRIES, Places, TaskList
from .claims import CLAIM_WORDS, Claims
from .key_uses import KeyUses
from .page_checks import PageChecks

WARPS = PackingConfig.threads // 32

# Long tasks must start first, and a counting sort into classes of length is enough for that. Each
# class has two *bins*. A tile that shares its keys with others waits for the tensor cores, and a
# lone one for memory, so the two bins' entries alternate, and keep both busy.
_CLASSES, _CLASSES_PER_DOUBLING = 12, np.float32(3)
_BINS = 2 * _CLASSES

# The block adds up these words of shared memory. The first are the bins' sizes.
_FIRST_SUM = PackingConfig.shared_bytes // 4
_SIZES = 0
_TILES, _STEPS, _LONGEST, _PARTIAL_ROWS, _SPLIT_ENTRIES, _SUMS = range(_BINS, _BINS + 6)


@dataclass(frozen=True)
class ListConfig(PackingConfig, Features):
    appends: bool = False  # to pages, which takes checks of its own

    def __post_init__(self) -> None:
        words = CLAIM_WORDS if self.appends else _SUMS
        object.__setattr__(self, "shared_bytes", 4 * (_FIRST_SUM + words))


class ListParams(NamedTuple):
    tasks: TaskList
    check: Annotated[PackingCheck, When(PackingCheck, "varlen")]
    sequences: Sequences
    mask: Mask
    block_q: Divisor
    step: Divisor  # work is counted in steps of so many keys
    kv_heads: Int32
    group: Int32
    room: Int32  # the GPU runs so many tasks at once
    splits: Int32  # if this is not 0, every sequence gets so many
    parts: Int32  # so many warps check the pages of each sequence


def list_tasks(config: ListConfig, params: ListParams) -> None:
    """The first block writes the list, and the others check the pages."""
    follow_previous_kernel()
    tasks, words = params.tasks, ptr(shared_memory(np.int32), _FIRST_SUM)
    are_in_order = params.check.are_in_order(config) if config.varlen else True
    # If the starts are out of order, the page checks need the extents. Blocks cannot wait for one
    # another, so each then writes the same values itself.
    if config.varlen and (block_index() == 0 or not are_in_order):
        params.check.write_extents(config, are_in_order)
    if block_index() == 0:
        _write_list(config, params, words)
    elif config.paged:
        batch_size = int32(tasks.sequences - config.varlen)  # packed queries end with padding
        uses = KeyUses(
            config, params.sequences, params.mask, params.check, are_in_order, batch_size
        )
        PageChecks(config, uses, tasks, Claims(words), params.parts).run()


@device
def _write_list(config: ListConfig, params: ListParams, sums: Pointer) -> None:
    """Measure and split the sequences with a thread for each, and share out their entries."""
    tasks = params.tasks
    if thread_index() < _SUMS:
        sums[thread_index()] = 0
    sync_block()  # the sums are cleared
    for batch in no_unroll(own_sequences(config, tasks.sequences)):
        _measure(config, params, sums, batch)
    sync_block()  # the work is added up
    for batch in no_unroll(own_sequences(config, tasks.sequences)):
        _split(config, params, sums, batch)
    sync_block()  # the bins' sizes are added up, and the records are written
    lanes = max(divide(config.threads, tasks.sequences)[0], int32(1))
    for number in no_unroll(own_sequences(config, tasks.sequences * lanes)):
        lane, batch = divide(number, tasks.sequences)  # so warps with no entries end at once
        _enter(tasks, sums, batch, lane, lanes)
    if thread_index() == config.threads - 1:
        tasks.words[COUNTER], tasks.words[ENTRIES] = 0, _entries_before(sums, _BINS)
        tasks.words[SPLIT_ENTRIES] = sums[_SPLIT_ENTRIES]


@device
def _measure(config: ListConfig, params: ListParams, sums: Pointer, batch: int) -> None:
    sequence = params.sequences.find(config, batch)
    tiles, rest = params.block_q.divide(sequence.tokens * params.group)
    tiles = int32(tiles + (rest > 0))
    params.tasks.write_sequence(batch, sequence, tiles)
    if tiles:
        steps = _steps(params, _keys(config, params, sequence))
        add_shared(ptr(sums, _TILES), tiles)
        add_shared(ptr(sums, _STEPS), tiles * steps)
        raise_shared(ptr(sums, _LONGEST), steps)


@device
def _split(config: ListConfig, params: ListParams, sums: Pointer, batch: int) -> None:
    sequence, tiles, _, _ = params.tasks.record(batch)
    if not tiles:
        return
    keys, rows = _keys(config, params, sequence), int32(sequence.tokens * params.group)
    share, tile_rows = _share(params, sums, keys), min(rows, params.block_q.value)
    tasks = int32(int(sums[_TILES]) * params.kv_heads)
    most = most_splits(keys, tile_rows, 2 * tasks <= params.room)
    if params.splits:
        splits = params.splits
    elif 10 * int(sums[_LONGEST]) * int(sums[_TILES]) <= 11 * int(sums[_STEPS]):
        splits = even_splits(tasks, params.room, most)
    else:
        is_narrow = 2 * tile_rows <= params.block_q.value
        splits = min(uneven_splits(share, tasks, params.room, is_narrow), most)

    first_partial = in_split_list = split_entries = int32(0)
    bin = int32(2 * _class(params, share, splits) + (tiles == 1))
    in_bin = add_shared(ptr(sums, _SIZES + bin), tiles * splits)
    if splits > 1:
        first_partial = add_shared(ptr(sums, _PARTIAL_ROWS), rows * params.kv_heads * splits)
        split_entries = int32(tiles * (params.block_q.divide(tile_rows * splits - 1)[0] + 1))
        in_split_list = add_shared(ptr(sums, _SPLIT_ENTRIES), split_entries)
    places = Places(bin, in_bin, in_split_list, split_entries)
    params.tasks.write_splits(batch, splits, first_partial, places)


@device
def _enter(tasks: TaskList, sums: Pointer, batch: int, lane: int, lanes: int) -> None:
    """Write this thread's share of a sequence's entries, which `lanes` threads divide."""
    tiles, splits = tasks.tiles_and_splits(batch)
    bin, in_bin, in_split_list, split_entries = tasks.places(batch)
    if lane < tiles * splits:
        first, others = _entries_before(sums, bin & ~1), int32(int(sums[_SIZES + (bin ^ 1)]))
        for piece in no_unroll(range(lane, int32(tiles * splits), lanes)):
            passed = min(int32(in_bin + piece + (bin & 1)), others)  # of the other bin's entries
            tasks.write_entry(first + in_bin + piece + passed, batch, piece)
            if piece < split_entries:
                tasks.write_split_entry(in_split_list + piece, batch, piece)


@device
def _keys(config: ListConfig, params: ListParams, sequence: Sequence) -> int:
    """Return about how many keys each of a sequence's tiles reads."""
    mask, middle = params.mask, sequence.tokens >> 1
    return int32(max(mask.end(config, sequence, middle) - mask.start(config, sequence, middle), 0))


@device
def _steps(params: ListParams, keys: int) -> int:
    return int32(params.step.divide(keys)[0] + 1)


@device
def _share(params: ListParams, sums: Pointer, keys: int) -> Float32:
    """Return the share of the call's work that one tile of queries has with one head of K."""
    all_steps = np.float32(sums[_STEPS]) * np.float32(params.kv_heads)
    return np.float32(_steps(params, keys)) * reciprocal(all_steps)


@device
def _class(params: ListParams, share: Float32, splits: int) -> int:
    """Return the class of a tile's splits, which is 0 for the longest."""
    tasks_per_block = np.float32(splits) * reciprocal(share * np.float32(params.room))
    return int32(min(max(int(_CLASSES_PER_DOUBLING * log2(tasks_per_block)), 0), _CLASSES - 1))


@device
def _entries_before(sums: Pointer, bin: int) -> int:
    entries = int32(0)
    for earlier in unroll(range(_BINS)):
        entries = int32(entries + int(sums[_SIZES + earlier]) * (earlier < bin))
    return entries
