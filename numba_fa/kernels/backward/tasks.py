"""Cuts the backward pass into tasks and steps, for all its kernels.

With dS the gradient of the scores, dQ = dS K, dK = dS^T Q and dV = P^T dO. A thread block *holds*
some rows of two arrays, *streams* the other two past them, and sums the held rows' gradients:

                        holds    streams   recomputes     and          sums
    the query pass      Q, dO    K, V      S = Q K^T      dP = dO V^T  dQ
    a transposed pass   K, V     Q, dO     S^T = K Q^T    dP^T         dK, dV

Each pass is the other's mirror image, so one source does both. For a transposed pass the host swaps
the two lengths and the two sides of the window. What `Task`, `Sequence` and `Mask` call a query is
then a key, and the reverse. Here they are *rows* and *columns*.
"""

from typing import NamedTuple

from ...language.arithmetic import NAN, ZERO, divide, int32
from ...language.declarations import device, struct
from ...language.types import Int32, Real
from ...spec.backward import BackwardSpecialisation
from ...spec.specialisation import Specialisation
from ..common.divisor import BY_ONE
from ..common.mask import Mask
from ..common.schedule import Schedule
from ..common.sequences import Sequences
from ..common.task import WHOLE, Sequence, Span, Step, Task


@struct
class Tasks(NamedTuple):
    schedule: Schedule
    sequences: Sequences
    group: Int32  # this many heads of Q share each head of K and V
    task_heads: Int32  # a transposed task takes this many of them
    step_splits: Int32  # and so many tasks take turns at the steps of those heads

    def find(self, config: BackwardSpecialisation, number: int) -> Task:
        """Return the task with this number, which may have no rows.

        In a transposed pass, its `head` is the first of those that it takes.
        """
        batch, head, tile = self.schedule.place(number)
        split = 0
        if config.splits_queries:
            head, split = divide(head, self.step_splits)
        if config.transposed:
            head = int32(head * self.task_heads)
        if config.ranks_sequences:
            batch, tile = self.sequences.packing.find_ranked(config, tile, config.block_q)
        elif config.varlen:
            batch, tile = self.sequences.packing.find(config, tile, config.block_q, 1)
        elif config.transposed:  # the first keys have the most queries, so they go first
            tile = int32(self.schedule.tasks_per_head - 1 - tile)
        first_row = int32(tile * config.block_q)
        row_start, column_start, rows, first, end, diagonal, fault = self.sequences.find(
            config, batch
        )
        if config.transposed and config.has_key_range:  # the padding may hold NaN
            padding, rows = self.sequences.real_keys(batch, rows)
            first_row = int32(min(first_row + padding, self.sequences.tokens))
        sequence = Sequence(row_start, column_start, rows, first, end, diagonal, fault)
        kv_head, _ = divide(head, self.group)
        return Task(batch, head, kv_head, first_row, BY_ONE, split, sequence, WHOLE)

    def part(self, task: Task) -> int:
        """Return a split task's place among those of all heads that share its keys."""
        return int32(divide(task.head, self.task_heads)[0] * self.step_splits + task.split)


@device
def held_span(config: Specialisation, task: Task) -> Span:
    head = task.kv_head if config.transposed else task.head
    return Span(task.batch, head, task.sequence.q_start, task.sequence.tokens, 0)


@device
def initial_gradient(task: Task) -> Real:
    """Return the value that a task's gradients start from: 0, or NaN if it has a fault."""
    return NAN if task.sequence.fault else ZERO


@struct
class Walk(NamedTuple):
    """The walk visits a task's blocks of columns: in a transposed pass, once for each head of Q."""

    config: BackwardSpecialisation
    mask: Mask
    task: Task
    last_head: int
    end: int
    stride: int  # this many columns lie between two steps

    def first(self) -> Step:
        return self._from(self.task.head, self._first_column(self.task))

    def after(self, step: Step) -> Step:
        column = int32(step.column + self.stride)
        task = self.task_at(step)
        return self._from(step.head, self.mask.next_unmasked(self.config, task, column, self.end))

    def has(self, step: Step) -> bool:
        """Return whether `step` is part of the walk."""
        return step.column < self.end

    def task_at(self, step: Step) -> Task:
        batch, _, kv_head, first_row, group, split, sequence, partial = self.task
        return Task(batch, step.head, kv_head, first_row, group, split, sequence, partial)

    def span(self, step: Step) -> Span:
        """Return the tokens of the streamed arrays that a step reads from."""
        task, head = self.task, step.head if self.config.transposed else self.task.kv_head
        return Span(task.batch, head, task.sequence.k_start, task.sequence.end_key, 0)

    def _from(self, head: int, column: int) -> Step:
        step = Step(int32(head), int32(column))
        while self.config.transposed and step.column >= self.end and step.head < self.last_head:
            head = int32(step.head + 1)
            step = Step(head, self._first_column(self.task_at(Step(head, step.column))))
        return step

    def _first_column(self, task: Task) -> int:
        skipped = task.split * self.config.block_k if self.config.splits_queries else 0
        return int32(self.mask.key_span(self.config, task)[0] + skipped)
