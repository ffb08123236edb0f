"""Presents a task's part of Q, K, V or O in global memory as a matrix, one token to a row."""

from typing import Annotated, NamedTuple

from ...language.declarations import device, struct
from ...language.memory import Pointer, ptr, reinterpret
from ...language.types import Int32, Int64, MachineType
from ...spec.element import Element
from ...spec.specialisation import Specialisation
from .divisor import Divisor
from .sequences import Cache
from .tables import PageTable
from .task import Span, Task


@struct
class StridedMatrix(NamedTuple):
    element: Element
    data: Pointer
    first_row: int  # with `starts_before_keys`, the rows before this one are read as zeros
    rows: int
    stride: int

    def offset(self, row: int, nth: int) -> int:
        """Return where a row starts. It is this lane's `nth` of a tile, which matters for pages."""
        return row * self.stride

    def at(self, row: int, column: int) -> Pointer:
        return ptr(self.data, self.offset(row, 0) + column)

    def jumps(self, row: int) -> bool:
        """Return whether a thread that steps down a tile must call `at` again at this row of it."""
        return row == 0


@struct
class PackedMatrix(NamedTuple):
    """The rows interleave the heads of a GQA group, as `Task` describes."""

    element: Element
    data: Pointer
    first_row: int
    rows: int
    stride: int
    head_stride: int
    group: Divisor

    def offset(self, row: int, nth: int) -> int:
        token, member = self.group.divide(row)
        return token * self.stride + member * self.head_stride

    def at(self, row: int, column: int) -> Pointer:
        return ptr(self.data, self.offset(row, 0) + column)

    def jumps(self, row: int) -> bool:
        return True


@struct
class PagedMatrix(NamedTuple):
    """The rows lie in a cache's pages, which may have any size."""

    element: Element
    data: Pointer
    first_row: int
    rows: int
    stride: int
    page_stride: int
    table: PageTable
    batch: int

    def offset(self, row: int, nth: int) -> int:
        page, slot = self.table.readable(self.table.unchecked(self.batch, row), row)
        return page * self.page_stride + slot * self.stride

    def at(self, row: int, column: int) -> Pointer:
        return ptr(self.data, self.offset(row, 0) + column)

    def jumps(self, row: int) -> bool:
        return True


Matrix = StridedMatrix | PackedMatrix | PagedMatrix


@device
def has_row(config: Specialisation, matrix: Matrix, row: int) -> bool:
    return (row < matrix.rows) & (not config.starts_before_keys or row >= matrix.first_row)


@struct
class Tensor(NamedTuple):
    """A (batch, tokens, heads, head_dim) array in global memory. Its strides count values.

    The config knows the type of those values, so each method that needs it takes an `Element`.
    """

    data: Annotated[Pointer, MachineType("q_element.storage", is_pointer=True)]  # `at` casts it
    batch_stride: Int64
    head_stride: Int64
    token_stride: Int32

    def offset(self, batch: int, token: int, head: int) -> int:
        return batch * self.batch_stride + head * self.head_stride + token * self.token_stride

    def at(self, element: Element, batch: int, token: int, head: int) -> Pointer:
        return ptr(reinterpret(self.data, element.storage), self.offset(batch, token, head))

    def rows(self, element: Element, span: Span) -> StridedMatrix:
        start = self.at(element, span.batch, span.start, span.head)
        return StridedMatrix(element, start, span.first, span.tokens, self.token_stride)

    def query_rows(self, config: Specialisation, element: Element, task: Task) -> Matrix:
        start = self.at(element, task.batch, task.sequence.q_start, task.head)
        if config.packs_heads:
            strides = self.token_stride, self.head_stride
            return PackedMatrix(element, start, 0, task.queries(), *strides, task.group)
        return StridedMatrix(element, start, 0, task.queries(), self.token_stride)

    def key_rows(self, config: Specialisation, task: Task, cache: Cache) -> Matrix:
        element, span = config.kv_element, task.keys()
        if config.paged:
            start = self.at(element, 0, 0, span.head)
            strides = self.token_stride, self.batch_stride
            return PagedMatrix(
                element, start, span.first, span.tokens, *strides, cache.pages, span.batch
            )
        return self.rows(element, span)
