"""What the "wgmma" kernel needs from the host besides a `Problem`."""

from collections.abc import Sequence
from typing import Any

from .._work import Launch
from ..arrays._layout import Layout
from ..config._gpu import Gpu
from ..kernels.forward_wgmma import attention_forward
from ..kernels.key_source import clipped_map
from ..kernels.problem import Problem
from ..kernels.producer import HopperProblem
from ..kernels.rota import Tickets, plan_rota
from ..language.tensor_maps import TensorMap
from ._buffers import Buffer, Buffers
from ._copies import zero_launch

_MAX_STRIDE = 2**40


def tma_can_step_through(layout: Layout) -> bool:
    """Reversed and broadcast axes are beyond it."""
    axes = zip(layout.shape, layout.strides, strict=True)
    return layout.size == 0 or all(size == 1 or 0 < stride < _MAX_STRIDE for size, stride in axes)


def hopper_launches(
    config: Any, gpu: Gpu, problem: Problem, buffers: Buffers, inputs: Sequence[Buffer]
) -> list[Launch]:
    q, k, v = inputs
    if k.layout.size == 0:  # a map cannot be empty, and with no keys these two are never read
        k = v = q
    maps = [_tensor_map(x, config.box_keys) for x in (k, v)]
    if config.ragged:
        maps = [clipped_map(x.data, x.shape[3], x.strides[1], x.box_tokens) for x in maps]
        problem = problem._replace(  # the kernel must step as the maps do, even over a single token
            k=problem.k._replace(token_stride=maps[0].strides[1] // 2),
            v=problem.v._replace(token_stride=maps[1].strides[1] // 2),
        )
    rota, launches = plan_rota(config, problem.schedule, gpu.multiprocessors), []
    if config.uneven:
        counter = buffers.scratch((1,), "int32")
        rota = rota._replace(tickets=Tickets(counter.number))
        launches.append(zero_launch(counter, gpu))
    arguments = HopperProblem(problem, rota, _tensor_map(q, 64), *maps)
    return [*launches, Launch(attention_forward, config, arguments, rota.blocks)]


def _tensor_map(buffer: Buffer, box_tokens: int) -> TensorMap:
    layout = buffer.layout
    strides = tuple(stride or 16 for stride in layout.strides[:3])  # even where there is no step
    return TensorMap(buffer.number, layout.shape, strides, box_tokens)
