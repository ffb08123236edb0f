"""The memory and the launches around the pass that adds up a bias's or a table's gradient."""

import math

from ..kernels.backward.bias_sums import BiasSums
from ..kernels.backward.finish import BiasGradient, Sizes, SumConfig, finish_dbias
from ..spec.element import Element
from ..spec.gpu import Gpu
from ..spec.launch import Launch
from ..spec.layout import Layout
from .buffers import Buffer, SizedCall, ceil_div, check_blocks
from .copies import zero_launch


def bias_sums(call: SizedCall, gpu: Gpu) -> tuple[BiasSums, list[Launch], list[Launch]]:
    """Do what `gradient_sums` does for a bias, which needs no sums unless it is broadcast."""
    dbias = call["dbias"]
    if not 0 < dbias.layout.size == math.prod(call.scores_shape):
        sums, before, after = gradient_sums(call, gpu, "bias")
        return BiasSums(sums.table(), False), before, after
    rows = Layout.contiguous(call.scores_shape, dbias.layout.dtype, dbias.layout.device)
    return BiasSums(dbias.table(), True), [zero_launch(Buffer(dbias.number, rows), gpu)], []


def gradient_sums(
    call: SizedCall, gpu: Gpu, name: str
) -> tuple[Buffer, list[Launch], list[Launch]]:
    """Return where the pass adds its terms, the launches before the pass, and those after it."""
    dbias = call[f"d{name}"]
    shape = (1,) * (4 - len(dbias.layout.shape)) + dbias.layout.shape
    # Only a sum with a single term has a fixed order.
    sums_shape = call.scores_shape if call.spec.deterministic else shape
    config = SumConfig(call.spec.q_element.dtype, Element(dbias.layout.dtype))
    sums = call.scratch(sums_shape, config.total.__name__)

    terms = Sizes(*(full if own == 1 else 1 for own, full in zip(shape, sums_shape, strict=True)))
    lanes = 32 if math.prod(terms) >= 256 else 1
    params = BiasGradient(sums.table(), dbias.number, Sizes(*shape), terms, lanes)
    blocks = check_blocks(ceil_div(dbias.layout.size * lanes, config.threads), name, shape)
    clear = [zero_launch(sums, gpu)] if sums.layout.size else []
    return sums, clear, [Launch(finish_dbias, config, params, blocks)]
