"""Splits a GQA group across thread blocks, if dK and dV have too few tiles to fill the GPU."""

from ..kernels.backward.finish import SumConfig
from ..kernels.backward.key_sums import KeyGradient, KeySums, finish_key_gradient
from ..kernels.common.splitting import SPLIT_WAVES
from ..spec.backward import BackwardSpecialisation
from ..spec.element import Element
from ..spec.gpu import Gpu
from ..spec.launch import Launch
from .buffers import Buffer, SizedCall, ceil_div, check_blocks
from .copies import zero_launch
from .splits import room_for

# With fewer queries in a split, or in the whole group, the parts cost more than they gain.
_FEWEST_IN_SPLIT, _FEWEST_IN_GROUP = 256, 1024


def group_splits(
    group: int, tasks: int, queries: int, config: BackwardSpecialisation, gpu: Gpu
) -> int:
    """Return into how many equal parts to cut a group. A task streams `queries` of each head."""
    if group * queries < _FEWEST_IN_GROUP:
        return 1
    room = room_for(config, gpu) * (1 + config.varlen)  # short tasks fill in beside a long one
    tasks = ceil_div(tasks, 1 + config.triangular)  # a long task and a short one make a pair
    best, best_waves = 1, ceil_div(tasks, room)
    most = min(group, group * queries // _FEWEST_IN_SPLIT, SPLIT_WAVES * room // max(tasks, 1))
    for splits in range(2, most + 1):
        waves = ceil_div(tasks * splits, room)
        if group % splits == 0 and 8 * waves * best < 7 * best_waves * splits:
            best, best_waves = splits, waves
    return best


def key_sums(
    call: SizedCall, gradient: Buffer, splits: int, gpu: Gpu
) -> tuple[KeySums, list[Launch], Launch]:
    """Return the parts of dK or of dV, the launches before the passes, and the one after them."""
    batch, keys, heads, columns = gradient.layout.shape
    config = SumConfig(gradient.layout.dtype, Element(gradient.layout.dtype))
    rows = check_blocks(batch * keys * heads * splits, "k", call.layout("k").shape) // splits
    parts = call.scratch((batch, keys, heads * splits, columns), config.total.__name__)
    sums = KeySums(parts.number, keys, heads * splits)
    params = KeyGradient(sums, gradient.tensor(), rows, splits, columns)
    finish = Launch(finish_key_gradient, config, params, ceil_div(rows, config.threads // 32))
    # No pass writes the rows outside a key range.
    return sums, [zero_launch(parts, gpu)] if call.spec.features.has_key_range else [], finish
