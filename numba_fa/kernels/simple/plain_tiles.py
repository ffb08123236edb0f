"""The simple kernels keep tiles in shared memory, and multiply them one element at a time."""

from typing import NamedTuple

from ...language.arithmetic import ZERO, unroll
from ...language.declarations import device, struct
from ...language.memory import Pointer, ptr, registers
from ...language.threads import from_lane, sync_block, thread_index
from ...language.types import Real, Registers
from ...spec.simple import SimpleSpecialisation
from ..common.fragments import column_of, row_of
from ..common.matrices import Matrix, has_row


@struct
class PlainTile(NamedTuple):
    """A matrix in shared memory, row after row, widened to the type that the kernel computes in."""

    config: SimpleSpecialisation
    data: Pointer
    rows: int
    columns: int

    def at(self, row: int, column: int) -> Pointer:
        return ptr(self.data, row * self.config.row_pitch + column)

    def end(self) -> Pointer:
        return self.at(self.rows, 0)

    def load(self, matrix: Matrix, first_row: int) -> None:
        """Fill the tile, with zeros past the matrix's edges. The whole block calls this."""
        width = (self.columns + 7) // 8 * 8
        for i in range(thread_index(), self.rows * width, self.config.threads):
            row, column = i // width, i % width  # neighbouring threads read neighbouring values
            value = self.config.real(0)
            if has_row(self.config, matrix, first_row + row) and column < self.columns:
                value = matrix.element.widen(matrix.at(first_row + row, column)[0])
            self.at(row, column)[0] = value

    def wait(self) -> None:
        sync_block()  # every thread has written its part

    def read(self, row: int, column: int) -> Real:
        return self.at(row, column)[0]

    def write(self, row: int, column: int, value: Real) -> None:
        """Write a value of Q, rounded as if it had been loaded."""
        self.at(row, column)[0] = self.config.q_element.widen(self.config.q_element.narrow(value))

    def clear_row(self, row: int) -> None:
        """Fill a row with zeros, using one thread."""
        for column in range(self.columns):
            self.at(row, column)[0] = self.config.real(0)


@device
def add_product_transposed(c: Registers, a: PlainTile, first_row: int, b: PlainTile) -> None:
    """Add a[first_row:] @ b.T to the fragments `c`."""
    for k in range(0, a.columns, 8):  # short sums, added up, round less than one long sum
        for m in unroll(range(c.shape[0])):
            for n in unroll(range(c.shape[1])):
                for r in range(2):
                    a_row = a.at(first_row + row_of(m, r), k)
                    c[m, n, r, 0] += _dot(a_row, b.at(column_of(n, 0), k), 1, 8)
                    c[m, n, r, 1] += _dot(a_row, b.at(column_of(n, 1), k), 1, 8)


@device
def add_product(config: SimpleSpecialisation, c: Registers, a: Registers, b: PlainTile) -> None:
    """Add a @ b to the fragments `c`. `a` is held as fragments too."""
    a_rows = registers((2, config.block_k), config.real(0))
    for m in unroll(range(c.shape[0])):
        # A row of a is spread over four lanes, and each of them needs all of it.
        for r in range(2):
            for k in unroll(range(config.block_k)):
                owner = thread_index() % 32 // 4 * 4 + k % 8 // 2
                a_rows[r, k] = from_lane(a[m, k // 8, r, k % 2], owner)
        for n in range(c.shape[1]):
            for r in range(2):
                for j in range(2):
                    b_column = b.at(0, column_of(n, j))
                    c[m, n, r, j] += _dot(ptr(a_rows, r), b_column, config.row_pitch, b.rows)


@device
def _dot(a: Pointer, b: Pointer, b_stride: int, length: int) -> Real:
    """Return a dot product of even `length`. Two half sums round less than one whole sum does."""
    even = odd = ZERO
    for i in unroll(range(0, length, 2)):
        even += a[i] * b[i * b_stride]
        odd += a[i + 1] * b[(i + 1) * b_stride]
    return even + odd


@device
def store_fragments(
    config: SimpleSpecialisation, out: Matrix, first_row: int, x: Registers
) -> None:
    """Round the warp's matrix and write the part of it that `out` has room for."""
    for m in range(x.shape[0]):
        for n in range(x.shape[1]):
            for r in range(2):
                for c in range(2):
                    row, column = first_row + row_of(m, r), column_of(n, c)
                    if row < out.rows and column < config.head_dim_v:
                        out.at(row, column)[0] = out.element.narrow(x[m, n, r, c])
