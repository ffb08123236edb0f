"""All that happens to the scores between Q K^T and the mask. Shared by all kernels."""

from typing import Annotated, NamedTuple

from ..config import Specialisation
from ..language.arithmetic import fma, int32, unroll
from ..language.declarations import struct
from ..language.threads import thread_index
from ..language.types import Real, Registers, When
from .captures import ScoreCaptures
from .fragments import column_of, row_of
from .scale import Scale
from .softmax import OnlineSoftmax
from .tables import Table
from .task import Task


@struct
class Scoring(NamedTuple):
    scale: Scale
    slopes: Annotated[Table, When(Table, "alibi_slopes")]
    bias: Annotated[Table, When(Table, "bias")]
    captured: Annotated[ScoreCaptures, When(ScoreCaptures, "score_mod")]
    sinks: Annotated[Table, When(Table, "sinks")]

    def apply(
        self,
        config: Specialisation,
        scores: Registers,
        task: Task,
        first_query: int,
        first_key: int,
    ) -> None:
        """The last two arguments locate the corner of the warp's scores."""
        self.scale.prepare(config, scores)
        if config.rescores:
            for m in unroll(range(scores.shape[0])):
                for n in unroll(range(scores.shape[1])):
                    for i in unroll(range(4)):
                        r, c = i // 2, i % 2
                        query, lane_key = first_query + row_of(m, r), first_key + column_of(0, 0)
                        scores[m, n, r, c] = self._rescore(
                            config, scores[m, n, r, c], task, query, lane_key, 8 * n + c
                        )

    def _rescore(
        self, config: Specialisation, score: Real, task: Task, query: int, lane_key: int, step: int
    ) -> Real:
        """Of key `lane_key + step`. Keeping the constant `step` apart saves a conversion each."""
        head, token = task.head_and_token(config, query)
        batch, key = int32(task.batch), task.existing_key(lane_key + step)
        if config.alibi_slopes:
            slope = config.real(self.slopes.number(config.alibi_slopes, batch, head, 0, 0))
            ahead = config.real(int32(lane_key - token - task.sequence.diagonal))
            score = fma(-slope, abs(ahead + config.real(step)), score)
        if config.bias:
            score += config.real(self.bias.number(config.bias, batch, head, token, key))
        if config.score_mod:
            score = config.score_mod(self.captured.arrays, score, batch, head, token, key)
        return score

    def add_sinks(
        self, config: Specialisation, softmax: OnlineSoftmax, task: Task, first_query: int
    ) -> None:
        """A sink is a key whose value is 0. So the softmax starts as if it had seen just that."""
        if config.sinks and task.split == 0:
            for m in range(softmax.row_max.shape[0]):
                for r in range(2):
                    head, _ = task.head_and_token(config, first_query + row_of(m, r))
                    sink = config.real(self.sinks.number(config.sinks, 0, head, 0, 0))
                    softmax.row_max[m, r] = sink * self.scale.per_logit
                    softmax.row_sum[m, r] = thread_index() % 4 == 0  # a weight of 1, in one lane
