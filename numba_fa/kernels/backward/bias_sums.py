"""The gradient of a bias is dS, added up along the axes on which the bias is broadcast."""

from typing import Any, NamedTuple

from ...language.arithmetic import unroll
from ...language.declarations import struct
from ...language.memory import reinterpret
from ...language.types import Int32, Registers
from ...spec.backward import BackwardSpecialisation
from ..common.fragments import column_of, index_of, row_of
from ..common.tables import Table
from ..common.task import Corner, Task


@struct
class BiasSums(NamedTuple):
    """The sums start at 0. If the result must be deterministic, no axis here is broadcast."""

    table: Table
    is_result: Int32  # the bias has a value for each score, so the table is dbias, and sums nothing

    def add(
        self, config: BackwardSpecialisation, ds: Registers, task: Task, corner: Corner
    ) -> None:
        if self.is_result:
            self._write(config, ds, task, corner, True)
        else:
            self._write(config, ds, task, corner, False)

    def _write(
        self, config: BackwardSpecialisation, ds: Registers, task: Task, corner: Corner, once: bool
    ) -> None:
        first_row, first_column = corner
        element: Any = config.bias
        for i in unroll(range(ds.size)):
            m, n, r, c = index_of(ds, i)
            row, column = first_row + row_of(m, r), first_column + column_of(n, c)
            exists = (row < task.sequence.tokens) & (column < task.sequence.end_key)
            if exists & (ds[m, n, r, c] != 0):
                place = self.table.at(task.batch, *task.locate(config, row, column))
                if once:
                    reinterpret(place, element.storage)[0] = element.narrow(ds[m, n, r, c])
                else:
                    config.add(reinterpret(place, config.total), config.total(ds[m, n, r, c]))
