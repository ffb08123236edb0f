"""Lets a Hopper kernel's producer describe each task to its consumers, in shared memory."""

from typing import NamedTuple

from ...language.arithmetic import int32
from ...language.declarations import device, struct
from ...language.memory import Pointer, ptr
from ...language.threads import block_index, from_lane, sync_warp, thread_index
from ...ptx.hopper import barrier_sync
from ...spec.hopper import HopperSpecialisation
from ..common.divisor import BY_ONE, Divisor
from ..common.schedule import Schedule
from ..common.sequences import Sequences
from ..common.task import WHOLE, Sequence, Task
from .persistent import IDLE, PersistentScheduler
from .pipeline import Pipeline

NO_TASK = -1
"""A task with this `first_query` tells the consumers to stop."""

PRODUCER_WARPS = 4
PRODUCER_THREADS = 32 * PRODUCER_WARPS
_PRODUCER_BARRIER = 5  # `PingPong` has 1 to 4


@struct
class TaskSlots(NamedTuple):
    """Each stage of `pipeline` has a slot for a task, so only the producer runs the schedule."""

    config: HopperSpecialisation
    pipeline: Pipeline
    words: Pointer

    def end(self) -> Pointer:
        """Return the address after two slots and the two words of `next_number`."""
        return ptr(self.words, 2 * self.config.slot_words + 2)

    # ---- For the producer ----

    def write(self, task: Task) -> None:
        """Write a task. Call this between the stage's `wait_until_empty` and its arrival."""
        slot = self._slot()
        slot[0], slot[1], slot[2], slot[3] = task.batch, task.head, task.kv_head, task.first_query
        if self.config.per_task_key_range:
            slot[4], slot[5], slot[6], slot[7], slot[8], slot[9], slot[10] = task.sequence
        if self.config.has_splits:
            slot[11] = task.split
        if self.config.splits_keys:
            slot[12] = task.partial

    def send_stop(self) -> None:
        """Tell the consumers that no task is left."""
        self.pipeline.wait_until_empty()
        if is_leader(self.config):
            slot = self._slot()
            for word in range(self.config.slot_words):
                slot[word] = NO_TASK
        if self.config.maps_queries:
            self.pipeline.expect_bytes(0)
        else:
            self.finish_gather()

    def finish_gather(self) -> None:
        """Make the stage full once the leader's task and all threads' copies have arrived."""
        if is_leader(self.config):
            self.pipeline.announce()
        self.pipeline.arrive_after_gather(self.config.q_element)

    def next_number(self, scheduler: PersistentScheduler, schedule: Schedule, round: int) -> int:
        """Return the number of the block's next task, in all the producer's threads."""
        number = int32(IDLE)
        if is_leader(self.config):
            number = scheduler.task_number(self.config, schedule, block_index(), round)
        if self.config.has_one_producer:
            return number
        # With two words, no second barrier is needed before the next round's write.
        word = ptr(self.words, 2 * self.config.slot_words + round % 2)
        if is_leader(self.config):
            word[0] = number
        sync_producer()
        return uniform_word(word, 0)

    # ---- For consumers ----

    def read(self, sequences: Sequences, group: Divisor) -> Task:
        """Return the stage's task. Call this after the stage's `acquire`."""
        slot = self._slot()
        if self.config.per_task_key_range:
            tokens, diagonal = uniform_word(slot, 6), uniform_word(slot, 9)
            keys = uniform_word(slot, 7), uniform_word(slot, 8)
            sequence = Sequence(int(slot[4]), int(slot[5]), tokens, *keys, diagonal, int(slot[10]))
        else:
            sequence = sequences.whole()
        split = uniform_word(slot, 11) if self.config.has_splits else 0
        # A transposed pass loops over heads.
        head = uniform_word(slot, 1) if self.config.transposed else int(slot[1])
        place = int(slot[0]), head, int(slot[2]), uniform_word(slot, 3)
        partial = uniform_word(slot, 12) if self.config.splits_keys else WHOLE
        packed_heads = group if self.config.packs_heads else BY_ONE
        return Task(*place, packed_heads, split, sequence, partial)

    def release(self) -> None:
        """Release the task's stage. Each lane arrives itself, or racecheck would report a race."""
        self.pipeline.release_by_thread()

    def _slot(self) -> Pointer:
        return ptr(self.words, self.config.slot_words * self.pipeline.stage())


@device
def is_leader(config: HopperSpecialisation) -> bool:
    """Return whether this thread of the producer runs the schedule and the TMA."""
    return config.has_one_producer or thread_index() == 32 * config.all_warps


@device
def sync_producer() -> None:
    """Wait for all the producer's threads."""
    sync_warp()
    barrier_sync(_PRODUCER_BARRIER, PRODUCER_THREADS)


@device
def uniform_word(slot: Pointer, word: int) -> int:
    """Return a word of a slot. The shuffle tells the compiler that all lanes get the same value."""
    return from_lane(int32(int(slot[word])), 0)
