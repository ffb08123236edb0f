"""Launches that move rows: to and from a form that a kernel can use, and into a cache."""

import math
from functools import lru_cache

from ..kernels.common.task_list import TaskList
from ..kernels.passes.append import Append, AppendConfig, append_rows
from ..kernels.passes.copy import Copy, CopyConfig, Strided, copy_rows
from ..language.types import ABSENT
from ..spec.element import Element
from ..spec.features import Features
from ..spec.gpu import Gpu
from ..spec.launch import Launch
from ..spec.layout import Layout
from .buffers import Buffer, Buffers, SizedCall, ceil_div, check_blocks, swap_heads
from .params import cache, descale, faults, packing, rotary


def staged(call: Buffers, buffer: Buffer, width: int) -> Buffer:
    """Return room for a copy of `buffer` with rows of `width` values, head after head."""
    batch, tokens, heads, _ = buffer.layout.shape
    number, dense = call.scratch((batch, heads, tokens, width), buffer.layout.dtype)
    return Buffer(number, dense.with_axes(swap_heads(dense.shape), swap_heads(dense.strides)))


def copy_launch(source: Buffer, target: Buffer, gpu: Gpu) -> Launch:
    unit = _common_alignment(source, target)
    config = CopyConfig.for_bytes(source.layout.item_bytes, unit)
    rows = source.layout.shape[:3]
    params = Copy(_strided(source, unit), _strided(target, unit), *rows)
    return Launch(copy_rows, config, params, _blocks(math.prod(rows), config, gpu))


def zero_launch(target: Buffer, gpu: Gpu) -> Launch:
    """Return a launch that clears `target`, as a copy from rows that have no columns."""
    nothing = target.layout.with_axes((*target.layout.shape[:3], 0), target.layout.strides)
    return copy_launch(Buffer(target.number, nothing), target, gpu)


def append_launch(call: SizedCall, gpu: Gpu, listed: TaskList) -> Launch:
    arrays, features = [call.rows("k"), call.rows("v"), call.k, call.v], call.spec.features
    new = arrays[0].layout.dtype
    quantises = new != call.k.layout.dtype
    if not (features.rotary or quantises) and all(map(_has_whole_words, arrays)):
        arrays = list(map(_as_words, arrays))
    unit = _common_alignment(*arrays)
    config = _append_config(features, new, quantises, arrays[2].layout.item_bytes, unit)
    entries, tokens, heads, _ = arrays[0].layout.shape
    params = Append._make(
        (
            *(_strided(x, unit) for x in arrays),
            cache(call, config),
            packing(call) if config.varlen else ABSENT,
            rotary(call),
            descale(call, config),
            listed if config.paged else ABSENT,
            faults(call),
            call.q.layout.size > 0,
            entries * tokens,
            heads,
        )
    )
    rows = check_blocks(entries * tokens * heads, "k", call.layout("k").shape)
    return Launch(append_rows, config, params, _blocks(rows, config, gpu), gpu.overlaps_kernels)


@lru_cache(maxsize=1024)
def _append_config(
    features: Features, new: str, quantises: bool, item_bytes: int, unit: int
) -> AppendConfig:
    plain, divides = CopyConfig.for_bytes(item_bytes, unit), quantises and features.scaled
    return AppendConfig(
        plain.element,
        plain.parts,
        quantises=quantises,
        new=Element(new) if features.rotary or quantises else None,
        scaled=divides,
        k_scale=features.k_scale if divides else None,
        v_scale=features.v_scale if divides else None,
        rotary=features.rotary,
        varlen=features.varlen,
        paged=features.paged,
    )


def _has_whole_words(buffer: Buffer) -> bool:
    """Return whether the rows are runs of 8-byte words, which take far fewer copies than values."""
    shape, (*steps, column), _, width, _, misalignment = buffer.layout
    return column == width and math.gcd(misalignment, shape[3] * width, *steps) % 8 == 0


def _as_words(buffer: Buffer) -> Buffer:
    shape, strides, _, width, device, misalignment = buffer.layout
    axes = (*shape[:3], shape[3] * width // 8), (*strides[:3], 8)
    return Buffer(buffer.number, Layout(*axes, "uint64", 8, device, misalignment))


def _common_alignment(*buffers: Buffer) -> int:
    return math.gcd(*(math.gcd(x.item_bytes, x.misalignment, *x.strides) for _, x in buffers))


def _strided(buffer: Buffer, unit: int) -> Strided:
    strides = [stride // unit for stride in buffer.layout.strides]
    return Strided._make((buffer.number, *strides, buffer.layout.shape[3]))


def _blocks(rows: int, config: CopyConfig, gpu: Gpu) -> int:
    return min(ceil_div(rows, config.threads // 32), 32 * gpu.multiprocessors)
