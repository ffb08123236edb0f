"""Computes dS from a warp's scores S and the weights' gradient dP, in all backward kernels.

P = exp(S - lse) needs no online softmax, since the forward pass has left the lse. And the softmax's
derivative, dS = P (dP - rowsum(P dP)), needs no other block of the row: that sum is the `DELTA`.
"""

from typing import NamedTuple

import numpy as np

from ...language.arithmetic import MINUS_INFINITY, ONE, ZERO, exp2, fma, unroll
from ...language.declarations import struct
from ...language.memory import Pointer, registers
from ...language.threads import any_lane, sync_block
from ...language.types import Real, Registers
from ...spec.backward import BackwardSpecialisation
from ..common.fragments import Index, clear_row_if, index_of, repeats_scores, scale_row, scale_rows
from ..common.scale import LOG2_E
from ..common.task import Task
from .bases import WEIGHTS, LseCorrection
from .notes import DELTA, SHIFT, Block, stat_at, stat_of
from .params import BackwardParams


@struct
class Derivatives(NamedTuple):
    config: BackwardSpecialisation
    params: BackwardParams
    first_row: int  # the warp's rows start here
    d_qk: Registers  # these two sums become the held rows' gradients
    d_ov: Registers
    rows: Registers  # the shape is [m, r, ROW_WORDS]
    cap_slopes: Registers  # with a soft cap, this holds its derivative at each score
    mod_slopes: Registers  # with a `score_mod`, this holds the `derivatives` of `Scoring.modify`

    def begin(self, task: Task) -> None:
        if not self.config.transposed:
            self._lse_correction().load_rows(task)
            if self.config.splits_columns:
                sync_block()  # both warps of a row have read what `finish` overwrites

    def block(self, task: Task, column: int, stats: Pointer, may_be_rare: bool) -> Block:
        """Describe the block of scores from `column` on. All lanes agree on whether it is rare."""
        config, is_rare = self.config, False
        if config.refines or config.follows_gate:
            return Block(task, column, stats, may_be_rare)
        if config.transposed:
            shift = stat_at(config, stats, 0, SHIFT)[0]
            is_rare = (shift == ZERO) | (shift == MINUS_INFINITY)
        else:
            for m in range(config.m_tiles):
                is_rare |= (self.rows[m, 0, SHIFT] == ZERO) | (self.rows[m, 1, SHIFT] == ZERO)
        return Block(task, column, stats, any_lane(is_rare))

    def recompute_weights(self, scores: Registers, block: Block) -> None:
        """Replace S by P = exp(S - lse)."""
        config, corner = self.config, (self.first_row, block.column)
        pattern = registers((2, config.pattern_words), np.int32(0))
        is_partial = self.params.mask.is_partial(config, block.task, corner, config.warp_rows)
        self.look_ahead(pattern, block, is_partial)
        self.find_weights(scores, pattern, block)

    def look_ahead(self, pattern: Registers, block: Block, is_partial: bool) -> None:
        """Evaluate any mask into the bits of `pattern`, which can be done while S is computed."""
        corner = self.first_row, block.column
        self.params.mask.look_ahead(self.config, pattern, block.task, corner, is_partial)

    def find_weights(self, scores: Registers, pattern: Registers, block: Block) -> None:
        """Replace S by P = exp(S - lse), given the `pattern` that `look_ahead` has found."""
        config, scoring, task = self.config, self.params.scoring, block.task
        scoring.scale.apply_tanh(config, scores)
        if config.softcapped:
            for i in unroll(range(scores.size)):
                at = index_of(scores, i)
                self.cap_slopes[at] = fma(-scores[at], scores[at], config.real(1))
        scoring.scale.apply_factor(config, scores)
        corner = self.first_row, block.column
        failed = scoring.modify(config, scores, self.mod_slopes, task, corner)
        self.params.mask.hide(config, scores, pattern, task, corner, failed)

        if block.is_rare:
            self._lse_correction().subtract(scores, block)
        magnitude = config.real(LOG2_E) if config.scales_first else scoring.scale.magnitude
        for i in unroll(range(scores.size)):
            at = index_of(scores, i)
            scores[at] = exp2(fma(scores[at], magnitude, self._note(block, at, SHIFT)))
            if config.refines and not config.transposed:
                self.rows[at[0], at[2], WEIGHTS] += scores[at]

    def differentiate(self, weights: Registers, gradients: Registers, block: Block) -> None:
        """Replace dP by dS = P (dP - delta). With dropout, also set P's dropped weights to 0."""
        config, params, corner = self.config, self.params, (self.first_row, block.column)
        if config.dropout:  # a minus sign marks the dropped weights for now
            params.scoring.dropout.scale_dropped(config, weights, -ONE, block.task, corner)
        for i in unroll(range(weights.size)):
            at = index_of(weights, i)
            weight, gradient = weights[at], gradients[at]
            if config.dropout:
                gradient *= ZERO if weight < ZERO else params.scoring.dropout.gain
                weight, weights[at] = abs(weight), ZERO if weight < ZERO else weight
            gradient = weight * (gradient - self._note(block, at, DELTA))
            if config.capture_gradients:
                gradient = gradient if weight else ZERO
            elif config.has_varying_slope:  # at a hidden score, the derivative may be anything
                gradient = gradient * self.mod_slopes[at] if weight else ZERO
            elif config.score_mod:
                gradient *= self.mod_slopes[at]
            gradients[at] = gradient

        if config.capture_gradients:
            given = self.mod_slopes
            params.capture_sums.add(config, params.scoring, gradients, given, block.task, corner)
        if config.adds_dbias and not repeats_scores(config):
            params.bias_sums.add(config, gradients, block.task, corner)
        if config.applies_cap_slopes:
            for i in unroll(range(weights.size)):
                gradients[index_of(weights, i)] = self.times_cap_slope(gradients, i)

    def times_cap_slope(self, x: Registers, i: int) -> Real:
        """Return element `i` times any soft cap's derivative, which may be NaN where it is 0."""
        at = index_of(x, i)
        return x[at] * (self.cap_slopes[at] if x[at] else ZERO) if self.config.softcapped else x[at]

    def finish(self, task: Task) -> None:
        """Apply the factors that are the same for all blocks."""
        config, params = self.config, self.params
        scale_rows(self.d_qk, params.scale)
        params.scoring.rescale_for_dropout(config, self.d_ov)
        if not config.transposed:
            for m in unroll(range(config.m_tiles)):
                for r in unroll(range(2)):
                    if config.refines or any_lane(self._lse_correction().has_base(m, r)):
                        scale_row(self.d_qk, m, r, self._lse_correction().refine(task, m, r))
                    if config.hides_whole_rows and not task.sequence.fault:
                        clear_row_if(self.d_qk, m, r, self.rows[m, r, SHIFT] == MINUS_INFINITY)

    def _lse_correction(self) -> LseCorrection:
        return LseCorrection(self.config, self.params, self.first_row, self.d_qk, self.rows)

    def _note(self, block: Block, at: Index, stat: int) -> Real:
        return stat_of(self.config, block, self.rows, at, stat)
