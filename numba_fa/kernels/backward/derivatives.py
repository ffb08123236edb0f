"""From a warp's scores S and the weights' gradient dP to that of S. Shared by all kernels.

P = exp(S - lse) needs no online softmax, since the forward pass has left the lse. And the softmax's
derivative, dS = P (dP - rowsum(P dP)), needs no other block of the row: that sum is the `DELTA`.
"""

from typing import NamedTuple

import numpy as np

from ...config import BackwardSpecialisation
from ...language.arithmetic import ONE, ZERO, exp2, fma, int32, log2, unroll
from ...language.declarations import struct
from ...language.memory import Pointer, ptr
from ...language.threads import thread_index
from ...language.types import Real, Registers
from ..fragments import column_of, index_of, row_of, scale_row, scale_rows, sum_across_lanes
from ..softmax import LN_2
from ..task import Task
from .notes import DELTA, RESIDUE, SHIFT, log_weight_of, note_at
from .problem import Problem

# The query pass keeps each row's `SHIFT` and `DELTA` in registers, and then its sum of weights.
_WEIGHTS, ROW_WORDS = 2, 3

# An lse is taken to be good to this share of its size, or of 4 if it is smaller.
_LSE_ROUNDING = np.float32(2**-20)
_MOST_EXCESS = np.float32(64)


class Block(NamedTuple):
    """Of the scores."""

    task: Task
    column: int
    notes: Pointer  # of its columns, in a transposed pass


@struct
class Derivatives(NamedTuple):
    config: BackwardSpecialisation
    problem: Problem
    first_row: int  # of the warp
    rows: Registers  # [m, r, ROW_WORDS]
    cap_slopes: Registers  # the soft cap's derivative at each score, if there is one
    mod_slopes: Registers  # likewise score_mod's

    def begin(self, task: Task) -> None:
        config, notes = self.config, self.problem.notes
        if not config.transposed:
            for m in range(config.m_tiles):
                for r in range(2):
                    _, token = task.head_and_token(config, self.first_row + row_of(m, r))
                    row = notes.row(config, task, token)
                    self.rows[m, r, SHIFT] = notes.at(config, row, SHIFT)[0]
                    self.rows[m, r, DELTA] = notes.at(config, row, DELTA)[0]

    def recompute_weights(self, scores: Registers, block: Block) -> None:
        """Replace S by P = exp(S - lse)."""
        config, scoring, task = self.config, self.problem.scoring, block.task
        scoring.scale.squash(config, scores)
        if config.softcapped:
            for i in unroll(range(scores.size)):
                at = index_of(scores, i)
                self.cap_slopes[at] = fma(-scores[at], scores[at], config.real(1))
        scoring.scale.stretch(config, scores)
        scoring.modify(config, scores, self.mod_slopes, task, (self.first_row, block.column))
        self.problem.mask.apply(config, scores, task, self.first_row, block.column)

        for i in unroll(range(scores.size)):
            at = index_of(scores, i)
            shift = self._note(block, at, SHIFT)
            if config.scales_first:
                exponent = log_weight_of(config, scores[at], shift)
            else:
                exponent = fma(scores[at], scoring.scale.magnitude, shift)
            if config.refines:  # a huge lse can be off by more than exp2 spans
                exponent = _MOST_EXCESS if exponent > _MOST_EXCESS else exponent
            if config.refines and config.transposed:
                exponent += self._note(block, at, RESIDUE)
            scores[at] = exp2(exponent)
            if config.refines and not config.transposed:
                self.rows[at[0], at[2], _WEIGHTS] += scores[at]

    def differentiate(self, weights: Registers, gradients: Registers, block: Block) -> None:
        """Replace dP by dS = P (dP - delta). Dropout takes its weights out of P."""
        config, problem, corner = self.config, self.problem, (self.first_row, block.column)
        if config.dropout:  # a minus sign marks them for now
            problem.scoring.dropout.scale_dropped(config, weights, -ONE, block.task, corner)
        for i in unroll(range(weights.size)):
            at = index_of(weights, i)
            weight, gradient = weights[at], gradients[at]
            if config.dropout:
                gradient *= ZERO if weight < ZERO else problem.scoring.dropout.gain
                weight, weights[at] = abs(weight), ZERO if weight < ZERO else weight
            gradient = weight * (gradient - self._note(block, at, DELTA))
            if config.score_mod:  # at a hidden score, its slope may be anything
                gradient = gradient * self.mod_slopes[at] if weight else ZERO
            gradients[at] = gradient

        if config.adds_dbias:
            problem.bias_sums.add(config, gradients, block.task, corner)
        if config.softcapped:
            for i in unroll(range(weights.size)):
                at = index_of(weights, i)
                gradients[at] *= self.cap_slopes[at] if gradients[at] else ZERO

    def finish(self, d_qk: Registers, d_ov: Registers, task: Task) -> None:
        """Apply the factors that are the same for all blocks."""
        config, problem = self.config, self.problem
        scale_rows(d_qk, problem.scale)
        problem.scoring.make_up_for_dropout(config, d_ov)
        if config.refines and not config.transposed:
            for m in unroll(range(config.m_tiles)):
                for r in unroll(range(2)):
                    scale_row(d_qk, m, r, exp2(self._find_residue(task, m, r)))

    def _find_residue(self, task: Task, m: int, r: int) -> Real:
        """A row's weights add up to 1, but for the rounding of its lse. Note that for later passes.

        If they fall shorter than that, the lse is of more keys than this call has, and stands.
        """
        config, problem, shift = self.config, self.problem, self.rows[m, r, SHIFT]
        total = sum_across_lanes(self.rows[m, r, _WEIGHTS])
        if config.sinks:
            sink = config.real(problem.scoring.sinks.number(config.sinks, 0, task.head, 0, 0))
            total += exp2(log_weight_of(config, sink, shift))
        residue = -log2(total)
        lse = abs(shift if config.scales_first else shift * LN_2)
        if not abs(residue) <= max(lse, config.real(4)) * _LSE_ROUNDING:
            residue = config.real(0)
        token = int32(self.first_row + row_of(m, r))
        if token < task.sequence.tokens and thread_index() % 4 == 0:
            problem.notes.at(config, problem.notes.row(config, task, token), RESIDUE)[0] = residue
        return residue

    def _note(self, block: Block, at: tuple[int, int, int, int], note: int) -> Real:
        m, n, r, c = at
        if self.config.transposed:  # in two steps, so that the second is a constant offset
            lanes = ptr(block.notes, int32(column_of(0, 0) * self.config.notes))
            return note_at(self.config, lanes, 8 * n + c, note)[0]
        return self.rows[m, r, note]
