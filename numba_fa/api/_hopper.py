"""What the "wgmma" kernel needs from the host besides a `Problem`."""

from collections.abc import Sequence
from typing import Any

from .._work import Launch
from ..arrays._layout import Layout
from ..config import Specialisation
from ..config._gpu import Gpu
from ..kernels.forward_wgmma import attention_forward
from ..kernels.problem import Problem
from ..kernels.producer import HopperProblem
from ..kernels.rota import plan_rota
from ..language.tensor_maps import TensorMap

_MAX_STRIDE = 2**40


def tma_can_step_through(layout: Layout) -> bool:
    """Reversed and broadcast axes are beyond it."""
    axes = zip(layout.shape, layout.strides, strict=True)
    return layout.size == 0 or all(size == 1 or 0 < stride < _MAX_STRIDE for size, stride in axes)


def hopper_launch(
    config: Specialisation, gpu: Gpu, problem: Problem, inputs: Sequence[tuple[Any, Layout]]
) -> Launch:
    """`inputs` holds the buffer's number and the layout of q, k and v."""
    q, k, v = inputs
    if k[1].size == 0:  # a map cannot be empty, and with no keys these two are never read
        k = v = q
    maps = _tensor_map(*q, 64), _tensor_map(*k, config.block_k), _tensor_map(*v, config.block_k)
    rota = plan_rota(config, problem.schedule, gpu.multiprocessors)
    return Launch(attention_forward, config, HopperProblem(problem, rota, *maps), rota.blocks)


def _tensor_map(buffer: Any, layout: Layout, box_tokens: int) -> TensorMap:
    strides = tuple(stride or 16 for stride in layout.strides[:3])  # even where there is no step
    return TensorMap(buffer, layout.shape, strides, box_tokens)
