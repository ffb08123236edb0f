"""Applies the scale, soft cap, biases, `score_mod`, sinks and dropout, for all kernels."""

from typing import Annotated, NamedTuple

from ...language.arithmetic import MINUS_INFINITY, ZERO, fma, int32, unroll
from ...language.declarations import struct
from ...language.failures import mark_if
from ...language.types import Registers, When
from ...spec.element import Element
from ...spec.specialisation import Specialisation
from .bias import Bias
from .captures import DerivativeCaptures, ScoreCaptures
from .descale import Descale
from .dropout import Dropout
from .faults import SCORE_MOD
from .fragments import column_of, index_of, row_of, scale_rows
from .scale import Scale
from .softmax import OnlineSoftmax
from .tables import Table
from .task import Corner, Task


@struct
class Scoring(NamedTuple):
    scale: Scale
    slopes: Annotated[Table, When(Table, "alibi_slopes")]
    bias: Annotated[Bias, When(Bias, "bias")]
    captured: Annotated[ScoreCaptures, When(ScoreCaptures, "score_mod")]
    derivative: Annotated[DerivativeCaptures, When(DerivativeCaptures, "score_mod_derivative")]
    sinks: Annotated[Table, When(Table, "sinks")]
    dropout: Annotated[Dropout, When(Dropout, "dropout")]
    descale: Annotated[Descale, When(Descale, "scaled")]

    def for_task(self, config: Specialisation, task: Task) -> "Scoring":
        """With `folds_descales`, put the task's factors of Q and K into the scale."""
        if config.folds_descales and task.sequence.end_key > 0:
            scale, slopes, bias, captured, derivative, sinks, dropout, descale = self
            scale = scale.times(config, descale.of_scores(config, task.batch, task.kv_head))
            return Scoring(scale, slopes, bias, captured, derivative, sinks, dropout, descale)
        return self

    def apply(
        self,
        config: Specialisation,
        scores: Registers,
        task: Task,
        first_query: int,
        first_key: int,
    ) -> bool:
        """Scale and modify a warp's scores, which start at `first_query` and `first_key`.

        Return whether `score_mod` failed for any of them.
        """
        if (config.q_scale or config.k_scale) and not config.folds_descales:
            scale_rows(scores, self.descale.of_scores(config, task.batch, task.kv_head))
        self.scale.prepare(config, scores)
        return self.modify(config, scores, scores, task, (first_query, first_key))

    def modify(
        self,
        config: Specialisation,
        scores: Registers,
        derivatives: Registers,
        task: Task,
        corner: Corner,
    ) -> bool:
        """Apply the bias, ALiBi and `score_mod`, which all come after the soft cap.

        Return whether `score_mod` failed for any score. Each such score is replaced by a mark.

        `derivatives` is written only if there is a `score_mod_derivative`. With `capture_gradients`
        it gets the scores that `score_mod` was given, from which all derivatives follow later.
        """
        if config.bias:
            self.bias.add(config, scores, self.scale.outer_factor(config), task, corner)
        if config.alibi_slopes:
            self._add_alibi(config, config.alibi_slopes, scores, task, corner)
        if not config.score_mod:
            return False
        if task.has_all_scores(config, corner):
            return self._apply_score_mod(config, scores, derivatives, task, corner, True)
        return self._apply_score_mod(config, scores, derivatives, task, corner, False)

    def _add_alibi(
        self,
        config: Specialisation,
        element: Element,
        scores: Registers,
        task: Task,
        corner: Corner,
    ) -> None:
        """Add the ALiBi bias to each score.

        Only the lane's first distance is converted to a float. The others differ from it by small
        constants.
        """
        first_query, first_key = corner
        first_token = task.token(config, first_query + row_of(0, 0))
        ahead = config.real(
            int32(first_key + column_of(0, 0) - first_token - task.sequence.diagonal)
        )
        for m in unroll(range(scores.shape[0])):
            for r in unroll(range(2)):
                head, token = task.head_and_token(config, first_query + row_of(m, r))
                below = token - first_token if config.packs_heads else 16 * m + 8 * r
                slope = config.real(self.slopes.number(element, task.batch, head, 0, 0))
                slope *= -self.scale.per_logit
                for n in unroll(range(scores.shape[1])):
                    for c in range(2):
                        distance = abs(ahead + config.real(int32(8 * n + c - below)))
                        scores[m, n, r, c] = fma(slope, distance, scores[m, n, r, c])

    def _apply_score_mod(
        self,
        config: Specialisation,
        scores: Registers,
        derivatives: Registers,
        task: Task,
        corner: Corner,
        is_whole: bool,
    ) -> bool:
        """Call `score_mod` on each score. Return whether any call failed."""
        any_failed = False
        batch = int32(task.batch)
        first_query, first_key = int32(corner[0] + row_of(0, 0)), int32(corner[1] + column_of(0, 0))
        for i in unroll(range(scores.size)):
            m, n, r, c = at = index_of(scores, i)
            query, key = int32(first_query + (16 * m + 8 * r)), int32(first_key + (8 * n + c))
            head, token, key = task.place(config, query, key, is_whole, is_whole)
            given, place = scores[at], (batch, head, token, key)
            score, failed = config.score_mod(self.captured, given, *place)
            if config.score_mod_derivative:
                derivatives[at], lacks = config.score_mod_derivative(self.derivative, given, *place)
                failed |= lacks & (score != MINUS_INFINITY)
            if config.capture_gradients:
                derivatives[at] = given
            score = mark_if(failed, SCORE_MOD, score)
            if config.bias and failed & (given == MINUS_INFINITY):
                score = given  # the bias hides this score, so the failure is harmless
            any_failed |= failed
            scores[at] = score
        return any_failed

    def drop(
        self,
        config: Specialisation,
        weights: Registers,
        task: Task,
        first_query: int,
        first_key: int,
    ) -> None:
        """Set the dropped weights to 0. Call this after the softmax has added up the weights."""
        if config.dropout:
            self.dropout.scale_dropped(config, weights, ZERO, task, (first_query, first_key))

    def rescale_for_dropout(self, config: Specialisation, out: Registers) -> None:
        """Divide the output by the probability that a weight is kept."""
        if config.dropout:
            scale_rows(out, self.dropout.gain)

    def descale_output(self, config: Specialisation, out: Registers, task: Task) -> None:
        """Multiply by V's factor. The queries after the last packed sequence have none."""
        if config.scaled and task.sequence.end_key > 0:
            scale_rows(out, self.descale.of_values(config, task.batch, task.kv_head))

    def add_sinks(
        self, config: Specialisation, softmax: OnlineSoftmax, task: Task, first_query: int
    ) -> None:
        """Start the softmax as if it had seen the sink, which is a key whose value is 0."""
        if config.sinks and task.split == 0:
            for m in range(softmax.row_max.shape[0]):
                for r in range(2):
                    head, _ = task.head_and_token(config, first_query + row_of(m, r))
                    sink = config.real(self.sinks.number(config.sinks, 0, head, 0, 0))
                    softmax.add_sink(m, r, sink * self.scale.per_logit)
