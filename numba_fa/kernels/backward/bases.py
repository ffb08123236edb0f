"""Recomputes the weights accurately when an lse is huge or has too few bits.

A float32 lse of 1e9 is off by up to 32, and exp(S - lse) by a factor of e^32. So for such a row
the query pass runs an online softmax, as the forward pass did. It stores the row's largest score,
and the factor that brings the weights' sum to 1. Later passes use these in place of the lse.
"""

from typing import NamedTuple

from ...language.arithmetic import (
    MINUS_INFINITY,
    ZERO,
    exp2,
    fma,
    int32,
    log2,
    multiply,
    unroll,
)
from ...language.declarations import struct
from ...language.threads import thread_index
from ...language.types import Real, Registers
from ...spec.backward import BackwardSpecialisation
from ..common.fragments import (
    Index,
    column_of,
    index_of,
    max_across_lanes,
    max_in_lane,
    row_of,
    scale_row,
    sum_across_lanes,
)
from ..common.scale import LOG2_E
from ..common.softmax import LN_2, natural_scale, saturated
from ..common.task import Task
from .notes import BASE, RESIDUE, SHIFT, Block, lse_rounding, minus_base, stat_of
from .params import BackwardParams

# The query pass's registers hold each row's three statistics, its lse and its sum of weights.
_LSE, WEIGHTS, ROW_WORDS = 3, 4, 5


@struct
class LseCorrection(NamedTuple):
    config: BackwardSpecialisation
    params: BackwardParams
    first_row: int  # the warp's rows start here
    d_qk: Registers
    rows: Registers  # the shape is [m, r, ROW_WORDS]

    def load_rows(self, task: Task) -> None:
        """Load the statistics of the warp's rows into registers, at the start of the query pass."""
        config, stats = self.config, self.params.notes
        for m in range(config.m_tiles):
            for r in range(2):
                _, token = task.head_and_token(config, self.first_row + row_of(m, r))
                row = stats.row(config, task, token)
                for stat in unroll(range(BASE + 1)):
                    self.rows[m, r, stat] = stats.at(config, row, stat)[0]
                self.rows[m, r, _LSE] = self.rows[m, r, BASE]
                if config.finds_row_max and self.has_base(m, r):
                    self.rows[m, r, BASE] = max(self._sink(task), config.lowest)

    def has_base(self, m: int, r: int) -> bool:
        """Return whether `prepare` gave a row of the query pass a `BASE`."""
        return self.config.refines or self.rows[m, r, _LSE] != ZERO

    def subtract(self, scores: Registers, block: Block) -> None:
        """Subtract each row's `BASE` from its scores. Unscaled, their differences are exact."""
        config, scale = self.config, self.params.scoring.scale
        if config.finds_row_max:
            self._follow_max(scores)
        for i in unroll(range(scores.size)):
            at = index_of(scores, i)
            base = self._note(block, at, BASE)
            scores[at] = minus_base(scores[at], base) if config.refines or base else scores[at]
            if config.transposed and not config.refines:
                per_doubling = scale.per_logit * config.real(LN_2)
                scores[at] = fma(self._note(block, at, RESIDUE), per_doubling, scores[at])
            elif not config.refines:
                self.rows[at[0], at[2], WEIGHTS] += exp2(scores[at] * scale.magnitude)

    def _follow_max(self, scores: Registers) -> None:
        """Keep each row's `BASE` at its largest score so far."""
        for m in unroll(range(self.config.m_tiles)):
            for r in unroll(range(2)):
                old, peak = self.rows[m, r, BASE], max_across_lanes(max_in_lane(scores, m, r))
                peak = peak if self.has_base(m, r) & (peak > old) else old
                correction = exp2((old - peak) * self.params.scoring.scale.magnitude)
                scale_row(self.d_qk, m, r, correction)
                self.rows[m, r, WEIGHTS] *= correction
                self.rows[m, r, BASE] = peak

    def refine(self, task: Task, m: int, r: int) -> Real:
        """Return the factor that makes a row's weights add up to 1, and store it for later passes.

        If the sum misses 1 by more than rounding, the lse also covers keys of other calls, and is
        used as given.
        """
        config, stats, scale = self.config, self.params.notes, self.params.scoring.scale
        base, lse = self.rows[m, r, BASE], self.rows[m, r, _LSE]
        if config.sinks:  # `finish_dsinks` says why this is in the type of long sums
            keys = sum_across_lanes(config.total(self.rows[m, r, WEIGHTS]))
            sink = exp2(config.total(minus_base(self._sink(task), base)) * scale.magnitude)
            residue = -config.real(log2(keys + sink))
        else:
            residue = -log2(sum_across_lanes(self.rows[m, r, WEIGHTS]))
        if self.rows[m, r, SHIFT] == MINUS_INFINITY or not self.has_base(m, r):
            return config.real(1)
        factor = natural_scale(config, scale.magnitude)
        logit = base if config.scales_first else multiply(base, factor)
        if not abs(saturated(logit) - lse - residue * config.real(LN_2)) <= lse_rounding(lse):
            residue = minus_base(logit, lse) * config.real(LOG2_E)
            residue = config.lowest if residue < config.lowest else residue  # -inf means no key
        token = int32(self.first_row + row_of(m, r))
        if token < task.sequence.tokens and thread_index() % 4 == 0:
            row = stats.row(config, task, token)
            stats.at(config, row, BASE)[0], stats.at(config, row, RESIDUE)[0] = base, residue
        return exp2(residue)

    def _sink(self, task: Task) -> Real:
        """Return the head's sink as an unscaled score."""
        config, scoring = self.config, self.params.scoring
        if config.sinks:
            sink = config.real(scoring.sinks.number(config.sinks, 0, task.head, 0, 0))
            return multiply(sink, scoring.scale.per_logit)
        return config.real(MINUS_INFINITY)

    def _note(self, block: Block, at: Index, stat: int) -> Real:
        config, stats = self.config, self.params.notes
        if config.transposed and not config.refines:  # the statistic is in global memory
            row = stats.row(config, block.task, block.column + column_of(0, 0))
            return stats.at(config, row, stat)[2 * (8 * at[1] + at[3])]
        return stat_of(config, block, self.rows, at, stat)
