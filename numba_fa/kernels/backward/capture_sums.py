"""Adds up the gradients of the arrays that a `score_mod` reads."""

from typing import Annotated, NamedTuple

from ...language.arithmetic import ZERO, int32, unroll
from ...language.declarations import struct
from ...language.types import Registers, Repeated
from ...mods.captured_arrays import CapturedArray, CapturedFloat
from ...spec.backward import BackwardSpecialisation
from ..common.captures import Arrays, Floats
from ..common.fragments import column_of, index_of, repeats_scores, row_of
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
        for i in unroll(range(ds.size)):
            m, n, r, c = at = index_of(ds, i)
            row, column = first_row + row_of(m, r), first_column + column_of(n, c)
            head, token, key = task.locate(config, row, column)
            score, gradient = given[at], ds[at]
            exists = (row < task.sequence.tokens) & (column < task.sequence.end_key)
            if exists & (gradient != 0) & (not repeats_scores(config)):
                config.capture_gradients(self.captured, score, batch, head, token, key, gradient)
            place = batch, head, token, key
            slope, _ = config.score_mod_derivative(scoring.derivative, score, *place)
            ds[at] = gradient * slope if gradient else ZERO
