"""Adds up the gradients of the arrays that a `score_mod` reads."""

from typing import Annotated, NamedTuple

from ...language.arithmetic import ZERO, int32, unroll
from ...language.declarations import device, struct
from ...language.threads import from_lane, thread_index
from ...language.types import Real, Registers, Repeated
from ...mods.captured_arrays import CapturedArray, CapturedFloat
from ...spec.backward import BackwardSpecialisation
from ..common.captures import Arrays, Floats
from ..common.fragments import column_of, index_of, repeats_scores, row_of, sum_across_lanes
from ..common.scoring import Scoring
from ..common.task import Corner, Task


class GradientCaptures(NamedTuple):
    arrays: Annotated[Arrays, Repeated(CapturedArray, "capture_gradients.array_count")]
    floats: Annotated[Floats, Repeated(CapturedFloat, "capture_gradients.float_count")]


@struct
class CaptureSums(NamedTuple):
    captured: GradientCaptures  # these are the captures of `score_mod`, and then the sums

    def add(
        self,
        config: BackwardSpecialisation,
        scoring: Scoring,
        ds: Registers,
        given: Registers,
        task: Task,
        corner: Corner,
    ) -> None:
        """Take dS back through `score_mod`, which was `given` these scores, and add to the sums."""
        batch, (first_row, first_column) = int32(task.batch), corner
        adds = not repeats_scores(config)
        if config.sums_diagonals and adds:
            for m in unroll(range(ds.shape[0])):
                self._add_diagonals(config, ds, m, task, first_row + 16 * m - first_column)
        for i in unroll(range(ds.size)):
            m, n, r, c = at = index_of(ds, i)
            row, column = first_row + row_of(m, r), first_column + column_of(n, c)
            head, token, key = task.locate(config, row, column)
            score, gradient = given[at], ds[at]
            exists = (row < task.sequence.tokens) & (column < task.sequence.end_key)
            if not config.sums_diagonals and exists & (gradient != 0) & adds:
                config.capture_gradients(self.captured, score, batch, head, token, key, gradient)
            place = batch, head, token, key
            slope, _ = config.score_mod_derivative(scoring.derivative, score, *place)
            ds[at] = gradient * slope if gradient or not config.has_varying_slope else ZERO

    def _add_diagonals(
        self, config: BackwardSpecialisation, ds: Registers, m: int, task: Task, lead: int
    ) -> None:
        """Make one call for each diagonal of 16 rows, whose corner has row - column = `lead`.

        That takes about a tenth of the atomic additions.
        """
        lane, sequence = thread_index() % 32, task.sequence
        for first in unroll(range(-1, ds.shape[1] + 1, 4)):
            total = _diagonal_sum(ds, m, first)
            # A row's four lanes get the same sums, so each keeps one of every four.
            for i in unroll(range(1, 4)):
                other = _diagonal_sum(ds, m, first + i)
                total = other if lane % 4 == i else total
            ahead = int32(8 * (first + lane % 4) - lane // 4 - lead)
            row, column = max(int32(-ahead), int32(0)), max(ahead, int32(0))
            if (row < sequence.tokens) & (column < sequence.end_key) & (total != 0):
                head, token, key = task.place(config, row, column, True, True)
                batch, score = int32(task.batch), config.real(0)
                config.capture_gradients(self.captured, score, batch, head, token, key, total)


@device
def _diagonal_sum(x: Registers, m: int, j: int) -> Real:
    """Return the sum along the diagonal that crosses the lane's upper row at column 8 j."""
    if j > x.shape[1]:
        return ZERO
    lane = thread_index() % 32
    total = _fetch_diagonal_pair(x, m, j, 0, lane) + _fetch_diagonal_pair(x, m, j, 1, lane)
    return sum_across_lanes(total)


@device
def _fetch_diagonal_pair(x: Registers, m: int, j: int, c: int, lane: int) -> Real:
    """Return one lane's terms of `_diagonal_sum`, from the lane that holds their columns."""
    wraps = lane // 4 < column_of(0, c)
    sent = _diagonal_pair(x, m, j - 1, c) if wraps else _diagonal_pair(x, m, j, c)
    return from_lane(sent, int32((lane + 4 * column_of(0, c)) % 32))


@device
def _diagonal_pair(x: Registers, m: int, n: int, c: int) -> Real:
    """Add the lane's two elements that share a diagonal: one in tile n, and one in the next."""
    upper = x[m, n, 0, c] if 0 <= n < x.shape[1] else ZERO
    return upper + x[m, n + 1, 1, c] if -1 <= n < x.shape[1] - 1 else upper
