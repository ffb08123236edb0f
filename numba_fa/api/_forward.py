"""Turns a checked request into launches: the attention kernel, and any copies around it."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from .._work import Launch, Work
from ..arrays._layout import Layout
from ..arrays._operands import NAMES
from ..config import Specialisation
from ..config._defaults import specialise
from ..config._gpu import Gpu
from ..config._specialisation import round_up
from ..kernels import forward_mma, forward_simple, forward_wgmma
from ..kernels.copy import Copy, CopyConfig, Strided, copy_rows
from ..kernels.mask import band_mask
from ..kernels.problem import LogSumExp, Problem, Tensor
from ..kernels.scale import split_scale
from ..kernels.schedule import Schedule
from ..language.declarations import Kernel
from ._hopper import hopper_launch, tma_can_step_through
from ._request import Request

KERNELS: dict[str, Kernel] = {
    "simple": forward_simple.attention_forward,
    "mma": forward_mma.attention_forward,
    "wgmma": forward_wgmma.attention_forward,
}

_MAX_INT32 = 2**31 - 1


class Forward(NamedTuple):
    work: Work
    scratch: tuple[Layout, ...]  # the buffers that follow the request's
    config: Specialisation


class _Buffer(NamedTuple):
    number: Any  # stands in for a pointer
    layout: Layout  # (batch, tokens, heads, head_dim)


def plan_forward(request: Request, gpu: Gpu) -> Forward:
    given = [_Buffer(i, request.in_bshd_order(x)) for i, x in enumerate(request.layouts[:4])]
    config = _choose_config(request, gpu, [buffer.layout for buffer in given[:3]])
    layouts = list(request.layouts)
    launches = []

    if request.out.size:
        used = []
        widths = config.head_dim, config.head_dim, config.head_dim_v, config.head_dim_v
        for buffer, width in zip(given, widths, strict=True):
            steps = (
                config.kernel != "wgmma"
                or buffer is given[3]
                or tma_can_step_through(buffer.layout)
            )
            if steps and _usable_in_place(buffer.layout, width, config):
                used.append(buffer)
            else:
                used.append(_Buffer(len(layouts), _staged(buffer.layout, width)))
                layouts.append(used[-1].layout)
        pairs = list(zip(given, used, strict=True))
        launches += [_copy(old, new, gpu) for old, new in pairs[:3] if old is not new]
        launches.append(_attention(request, config, gpu, *used))
        launches += [_copy(new, old, gpu) for old, new in pairs[3:] if old is not new]

    names = (*NAMES, "lse")[: len(request.layouts)]
    work = Work(tuple(launches), tuple(layout.span for layout in layouts), names)
    scratch = [Layout.contiguous((x.size,), x.dtype, x.device) for x in layouts]
    return Forward(work, tuple(scratch[len(request.layouts) :]), config)


def _choose_config(request: Request, gpu: Gpu, inputs: list[Layout]) -> Specialisation:
    left, right = request.window
    variant = right is not None, left is not None, request.softcap is not None
    problem = request.q.dtype, request.q.shape[-1], request.v.shape[-1], *variant
    config = specialise(request.config, gpu, *problem)
    if config.kernel == "wgmma" and request.config.kernel is None:
        widths = config.head_dim, config.head_dim, config.head_dim_v
        for layout, width in zip(inputs, widths, strict=True):
            if _usable_in_place(layout, width, config) and not tma_can_step_through(layout):
                return specialise(replace(request.config, kernel="mma"), gpu, *problem)  # no copy
    return config


def _usable_in_place(layout: Layout, width: int, config: Specialisation) -> bool:
    if layout.size == 0:
        return True
    alignment = layout.item_bytes if config.kernel == "simple" else 16
    *row_strides, column_stride = layout.strides
    return (
        layout.shape[3] == width
        and (width == 1 or column_stride == layout.item_bytes)
        and math.gcd(layout.misalignment, *row_strides) % alignment == 0
        and abs(row_strides[1]) // layout.item_bytes <= _MAX_INT32
    )


def _staged(layout: Layout, width: int) -> Layout:
    """Room for a copy of `layout` with rows of `width` values, head after head."""
    batch, tokens, heads, _ = layout.shape
    dense = Layout.contiguous((batch, heads, tokens, width), layout.dtype, layout.device)
    batch_stride, head_stride, token_stride, column_stride = dense.strides
    strides = batch_stride, token_stride, head_stride, column_stride
    return dense._replace(shape=(batch, tokens, heads, width), strides=strides)


def _copy(source: _Buffer, target: _Buffer, gpu: Gpu) -> Launch:
    a, b = source.layout, target.layout
    unit = math.gcd(a.item_bytes, a.misalignment, b.misalignment, *a.strides, *b.strides)
    config = CopyConfig.for_bytes(a.item_bytes, unit)

    def strided(buffer: _Buffer) -> Strided:
        strides = [stride // unit for stride in buffer.layout.strides]
        return Strided._make((buffer.number, *strides, buffer.layout.shape[3]))

    batch, tokens, heads, _ = a.shape
    blocks = min(_count(batch * tokens * heads, config.threads // 32), 32 * gpu.multiprocessors)
    arguments = Copy(strided(source), strided(target), batch, tokens, heads)
    return Launch(copy_rows, config, arguments, blocks)


def _attention(
    request: Request,
    config: Specialisation,
    gpu: Gpu,
    q: _Buffer,
    k: _Buffer,
    v: _Buffer,
    out: _Buffer,
) -> Launch:
    (_, queries, heads, _), keys = q.layout.shape, k.layout.shape[1]
    schedule = _schedule(config, gpu, q.layout, k.layout)
    lse_buffer: Any = 4 if request.lse else out.number
    problem = Problem(
        _tensor(q),
        _tensor(k),
        _tensor(v),
        _tensor(out),
        LogSumExp(lse_buffer, heads, queries if request.lse else 0),
        split_scale(request.scale, request.softcap, config.real),
        band_mask(queries, keys, 0 if request.top_left else keys - queries, *request.window),
        schedule,
    )
    tasks = schedule.all_heads * schedule.tasks_per_head
    if tasks > _MAX_INT32:
        raise ValueError(
            f"q is {request.q.shape}, which makes {tasks:,} blocks of queries, and a launch takes "
            f"{_MAX_INT32:,}; split the batch"
        )
    if config.kernel == "wgmma":
        return hopper_launch(config, gpu, problem, (q, k, v))
    return Launch(KERNELS[config.kernel], config, problem, tasks)


def _tensor(buffer: _Buffer) -> Tensor:
    layout = buffer.layout
    batch, token, head, _ = (x // layout.item_bytes if layout.size else 0 for x in layout.strides)
    return Tensor(buffer.number, batch, head, token, tokens=layout.shape[1])


def _schedule(config: Specialisation, gpu: Gpu, q: Layout, k: Layout) -> Schedule:
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    section_kv_heads = 1
    if config.causal:
        # Q and O pass through L2 as well. Sections of equal size leave no short one at the end.
        head_bytes = max(keys, 1) * (config.head_dim + config.head_dim_v) * k.item_bytes
        sections = _count(batch * kv_heads, max(1, gpu.l2_bytes // 3 // head_bytes))
        section_kv_heads = _count(batch * kv_heads, sections)
    group = heads // kv_heads
    tasks_per_head = _count(queries, config.block_q)
    return Schedule(heads, group, batch * heads, section_kv_heads * group, tasks_per_head)


def _count(total: int, size: int) -> int:
    """How many pieces of `size` cover `total`."""
    return round_up(total, size) // size
