"""Reads the factors that turn the stored values of Q, K and V into the real ones."""

from typing import Annotated, Any, NamedTuple

from ...language.arithmetic import int32
from ...language.declarations import struct
from ...language.types import Real, When
from .tables import Table


@struct
class Descale(NamedTuple):
    """Each factor is a number or an array. The softmax scale already has Q's and K's numbers."""

    k_number: Real
    v_number: Real
    q: Annotated[Table, When(Table, "q_scale")]
    k: Annotated[Table, When(Table, "k_scale")]
    v: Annotated[Table, When(Table, "v_scale")]

    def of_scores(self, config: Any, batch: int, kv_head: int) -> Real:
        factor = config.real(1)
        if config.q_scale:
            factor *= config.real(self.q.number(config.q_scale, int32(batch), kv_head, 0, 0))
        if config.k_scale:
            factor *= self.of_keys(config, batch, kv_head)
        return factor

    def of_keys(self, config: Any, batch: int, kv_head: int) -> Real:
        if config.k_scale:
            return config.real(self.k.number(config.k_scale, int32(batch), kv_head, 0, 0))
        return self.k_number

    def of_values(self, config: Any, batch: int, kv_head: int) -> Real:
        if config.v_scale:
            return config.real(self.v.number(config.v_scale, int32(batch), kv_head, 0, 0))
        return self.v_number
