"""Assigns the tasks of a `Schedule` to persistent thread blocks, one on each multiprocessor."""

from typing import Annotated, NamedTuple

from ...language.arithmetic import divide, int32
from ...language.declarations import struct
from ...language.types import ABSENT, Int32, Int32Pointer, When
from ...ptx.hopper import atomic_increment
from ...spec.specialisation import Specialisation
from ..common.schedule import Schedule

IDLE = -1


class TileCounter(NamedTuple):
    value: Int32Pointer  # it must start at 0, and is 0 again once every block has found no task


@struct
class PersistentScheduler(NamedTuple):
    """In each round, every block takes one task. A static assignment needs no counter.

    Causal tasks are assigned in *pairs* over two rounds: a section's longest with its shortest, and
    so on inwards. All pairs are then equally long. If few pairs are left at the end, they are split
    over twice as many blocks in one last round.

    With a `dynamic_schedule`, each thread block gets its later tasks from an atomic counter.
    """

    blocks: Int32
    rounds: Int32
    counter: Annotated[TileCounter, When(TileCounter, "dynamic_schedule")] = ABSENT

    def task_number(
        self, config: Specialisation, schedule: Schedule, block: int, round: int
    ) -> int:
        """Return the number of the task that `block` does in `round`, or `IDLE`."""
        tasks = int32(schedule.tasks())
        if config.dynamic_schedule:
            number = self.blocks + atomic_increment(self.counter.value) if round else block
            if number == self.blocks + tasks - 1:  # each task is followed by one increment
                self.counter.value[0] = 0
            return int32(number if number < tasks else IDLE)
        if not config.triangular:
            number = self._round_robin(block, round)
            return int32(number if number < tasks else IDLE)

        if round % 2 == 0 and round == self.rounds - 1:
            pair, is_second = round // 2 * self.blocks + block // 2, block % 2
        else:
            # Half the blocks take the short task first, which evens out the demand on memory.
            pair, is_second = self._round_robin(block, round // 2), (round + block) % 2
        section_tasks = int32(schedule.section_heads * schedule.tasks_per_head)
        section, place = divide(pair, (section_tasks + 1) // 2)
        first = section * section_tasks
        mirrored = min(section_tasks, tasks - first) - 1 - place
        if mirrored < place + is_second:  # this is past the end, or a middle task's partner
            return int32(IDLE)
        return int32(first + (mirrored if is_second else place))

    def _round_robin(self, block: int, round: int) -> int:
        # Each round starts one block further on. Otherwise the same blocks could get all the short
        # tasks at the sequences' ends.
        _, place = divide(block + round, self.blocks)
        return round * self.blocks + place


def plan_scheduler(
    config: Specialisation, schedule: Schedule, multiprocessors: int
) -> PersistentScheduler:
    """Return the scheduler for a GPU with this many multiprocessors. This runs on the host."""
    tasks = schedule.tasks()
    if config.dynamic_schedule:
        return PersistentScheduler(min(tasks, multiprocessors), rounds=tasks + 1)
    if not config.triangular:
        blocks = min(tasks, multiprocessors)
        return PersistentScheduler(blocks, rounds=-(-tasks // blocks))
    section_tasks = schedule.section_heads * schedule.tasks_per_head
    sections, rest = divmod(tasks, section_tasks)
    pairs = sections * ((section_tasks + 1) // 2) + (rest + 1) // 2
    blocks = min(2 * pairs, multiprocessors)
    pairs_each, left = divmod(pairs, blocks)
    return PersistentScheduler(
        blocks, rounds=2 * pairs_each + (0 if left == 0 else 1 if 2 * left <= blocks else 2)
    )
