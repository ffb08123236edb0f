"""Declares a forward kernel's run-time arguments. Changing one never causes a new compile."""

from typing import Annotated, Any, NamedTuple

from ...language.arithmetic import divide, int32
from ...language.declarations import struct
from ...language.threads import block_index, sync_warp
from ...language.types import ABSENT, Registers, When
from ...ptx.overlap import let_next_kernel_start, wait_for_previous_kernel
from ...spec.specialisation import Specialisation
from .divisor import BY_ONE, Divisor
from .faults import BLOCK_TABLE, NO_FAULT
from .mask import Mask
from .matrices import Matrix, Tensor
from .page_lookups import PageLookups
from .results import LogSumExp, Partials
from .rotary import Rotary
from .schedule import Schedule
from .scoring import Scoring
from .sequences import Sequences
from .softmax import OnlineSoftmax
from .task import WHOLE, Sequence, Task
from .task_list import ENTRIES, TaskList


@struct
class ForwardParams(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: LogSumExp
    scoring: Scoring
    mask: Mask
    schedule: Schedule
    sequences: Sequences
    group: Divisor  # this many heads of Q share each head of K and V
    rotary: Annotated[Rotary, When(Rotary, "rotary")]
    partials: Annotated[Partials, When(Partials, "splits_keys")]
    listed: Annotated[TaskList, When(TaskList, "lists_tasks")]

    def begin(self, config: Specialisation) -> Schedule:
        """Wait for any extents, task list or counter, and return the schedule. Call this first."""
        if config.dynamic_schedule:
            wait_for_previous_kernel()
        if config.splits_keys:
            let_next_kernel_start()  # the merge kernel starts early, and waits for this one
        return self._schedule(config)

    def is_spare_block(self, config: Specialisation) -> bool:
        """Begin, and return whether the block has no task. The host cannot count listed tasks."""
        tasks = self.begin(config).tasks()
        return config.lists_tasks and block_index() >= tasks

    def task(self, config: Specialisation, number: int) -> Task:
        """Return the task that has this number in the schedule.

        The schedule counts a packed GQA group as one head. It counts a packed batch or a list as
        one sequence, and otherwise each split as a sequence.
        """
        schedule = self._schedule(config)
        batch, head, tile = schedule.place(number)
        split = int32(0)
        if config.lists_tasks:
            batch, piece = self.listed.entry(schedule.tasks_per_head - 1 - tile)
            sequence, tiles, splits, first_partial = self.listed.record(batch)
            sequence = self._with_page_fault(config, batch, sequence)
            split, tile = divide(piece, tiles)
            tile = int32(tiles - 1 - tile)  # a causal sequence's last tile is its longest
        else:
            if config.splits_keys:
                batch, split = divide(batch, self.partials.splits)
                splits = self.partials.splits
                first_partial = batch * splits * self.partials.heads * self.sequences.tokens
            elif config.varlen:
                batch, tile = self.sequences.packing.find_ranked(config, tile, config.block_q)
            sequence = self.sequences.find(config, batch)

        if config.packs_heads:
            heads, group = (int32(head * self.group.value), head), self.group
        else:
            heads, group = (head, self.group.divide(head)[0]), BY_ONE
        place = batch, heads[0], heads[1], int32(tile * config.block_q), group, split
        task = Task(*place, sequence, WHOLE)
        if config.splits_keys:
            partial = first_partial + split * self.partials.heads * sequence.tokens
            partial = int32(partial if splits > 1 else WHOLE)
            return Task(*place, self.mask.split(config, task, splits), partial)
        return task

    def _schedule(self, config: Specialisation) -> Schedule:
        heads, all_heads, section_heads, tiles = self.schedule
        if config.lists_tasks:
            tiles = self.listed.total(ENTRIES)
        return Schedule(heads, all_heads, section_heads, tiles)

    def _with_page_fault(self, config: Specialisation, batch: int, sequence: Sequence) -> Sequence:
        q_start, k_start, tokens, first_key, end_key, diagonal, fault = sequence
        if config.paged and self.listed.has_bad_page(batch) and not fault:
            fault = int32(BLOCK_TABLE)
        return Sequence(q_start, k_start, tokens, first_key, end_key, diagonal, fault)

    def matrices(self, config: Specialisation, task: Task) -> tuple[Matrix, Matrix, Matrix, Matrix]:
        """Return the task's Q, K, V and O."""
        return (
            self.q.query_rows(config, config.q_element, task),
            self.k.key_rows(config, task, self.sequences.cache),
            self.v.key_rows(config, task, self.sequences.cache),
            self.out_rows(config, task),
        )

    def lookups(
        self, config: Specialisation, task: Task, warps: int, pages: Registers
    ) -> PageLookups:
        table = self.sequences.cache.pages if config.paged else ABSENT
        return PageLookups(config, table, task.batch, warps, pages)

    def out_rows(self, config: Specialisation, task: Task) -> Matrix:
        return self.out.query_rows(config, config.out_element, task)

    def check(self, config: Specialisation, softmax: OnlineSoftmax, task: Task) -> None:
        """If the task's sequence has a bad length or page, make its rows NaN and tell the host."""
        fault = task.sequence.fault
        if config.checks_in_tasks:
            self.sequences.report(task, fault)
            sync_warp()  # this tells the compiler that the lanes reconverge after the report
        softmax.set_nan_if(fault != NO_FAULT)

    def rotate_queries(self, config: Specialisation, tile: Any, task: Task, warp_row: int) -> None:
        """Apply any rotary embedding to the tile of Q that the block has begun to load."""
        if config.rotary:
            tile.wait()
            self.rotary.rotate_queries(config, tile, warp_row, task, task.first_query + warp_row)
            sync_warp()  # lanes read what other lanes wrote

    def store_if_split(
        self, softmax: OnlineSoftmax, acc: Registers, task: Task, first_query: int
    ) -> bool:
        """If the keys are split, store the warp's state for the merge kernel and return True."""
        if softmax.config.splits_keys and task.partial != WHOLE:
            if softmax.config.folds_descales:  # the merge knows only the call's scale
                for r in range(2):
                    softmax.row_max[0, r] *= softmax.scale / self.scoring.scale.magnitude
            self.partials.store(softmax, acc, task, first_query)
            return True
        return False
