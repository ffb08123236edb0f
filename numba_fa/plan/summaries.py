"""A kernel's mask, and the launches that summarise which blocks of the scores it hides."""

import math

from ..kernels.common.gate import Gate
from ..kernels.common.mask import Mask
from ..kernels.common.summary import (
    WORD_FIELDS,
    WORD_KEYS,
    Summarise,
    Summary,
    SummaryConfig,
    link_words,
    summarise,
)
from ..kernels.common.tables import Table
from ..kernels.common.tree import Tree
from ..language.types import ABSENT
from ..spec.features import Features
from ..spec.gpu import Gpu
from ..spec.launch import Launch
from ..spec.specialisation import CELL_TOKENS
from .buffers import Buffer, SizedCall, ceil_div, check_blocks
from .copies import copy_launch
from .params import faults, pattern, sequences

_MOST_UNLINKED = 8  # a row of so many words is searched in less time than a launch takes


def mask_params(
    call: SizedCall, config: Features, gate: Gate = ABSENT
) -> tuple[Mask, list[Launch]]:
    """Return the kernel's mask, and any launch that summarises it. A shut `gate` skips that."""
    (left, right), widest = call.scalars.window, max(call.tokens, call.keys)
    left, right = min(left or 0, widest), min(right or 0, widest)
    if config.transposed:
        left, right = right, left
    reports = faults(call) if config.calls_functions else ABSENT
    tree = _tree(call["tree_mask"]) if config.has_tree else ABSENT
    if not config.patterned:
        return Mask(left, right, tree, ABSENT, ABSENT, reports), []
    given = "transposed_summary" if config.transposed else "block_summary"
    if given in call.spec.numbers:
        words, launches = call[given], []
    else:
        words = call.scratch(summary_shape(call, config.transposed), "int32")
        launches = _summary_launches(call, config, words, gate)
    return Mask(left, right, tree, pattern(call, config), _summary_params(words), reports), launches


def _tree(mask: Buffer) -> Tree:
    batch, token, key = mask.layout.strides
    return Tree(Table(mask.number, batch, 0, token, key), mask.layout.shape[2])


def summary_shape(call: SizedCall, transposed: bool = False) -> tuple[int, ...]:
    """Sequences share a summary if the mask cannot tell them apart, and so do heads."""
    features, mask_mod = call.spec.features, call.spec.features.mask_mod
    strides = call["mask"].strides(4) if features.has_mask else (0, 0)
    by_batch, by_head = (strides[i] != 0 or (mask_mod and mask_mod.uses(i)) for i in range(2))
    batch = call.batch if by_batch or features.varlen or features.cached else min(call.batch, 1)
    lengths = min(call.tokens, call.q.layout.shape[1]), call.readable_keys
    rows, columns = reversed(lengths) if transposed else lengths
    heads = call.heads if by_head else min(call.heads, 1)
    return batch, heads, ceil_div(rows, CELL_TOKENS), ceil_div(columns, WORD_KEYS), WORD_FIELDS


def plan_summary(call: SizedCall, gpu: Gpu) -> list[Launch]:
    """Return the launches of `block_summary`, which also copies each array that the mask reads."""
    sources = [name for name in call.spec.inputs[2:] if call.layout(name).size]
    copies = [_snapshot_launch(call[name], call[f"copy of {name}"], gpu) for name in sources]
    return [*_summary_launches(call, call.spec.features, call["summary"]), *copies]


def _snapshot_launch(source: Buffer, target: Buffer, gpu: Gpu) -> Launch:
    shape = (1,) * (4 - len(target.layout.shape)) + target.layout.shape
    axes = [0, 1, 2, 3]
    if shape[3] > 64 * math.prod(shape[:3]):  # a warp copies a row, so most would have none
        axes.sort(key=shape.__getitem__, reverse=True)

    def as_rows(buffer: Buffer) -> Buffer:
        sizes, strides = (tuple(x[i] for i in axes) for x in (shape, buffer.strides(4)))
        return Buffer(buffer.number, buffer.layout.with_axes(sizes, strides))

    return copy_launch(as_rows(source), as_rows(target), gpu)


def _summary_params(words: Buffer) -> Summary:
    batch_stride, head_stride, row_stride, _, _ = (stride // 4 for stride in words.strides(5))
    return Summary(words.number, batch_stride, head_stride, row_stride)


def _summary_launches(
    call: SizedCall, features: Features, words: Buffer, gate: Gate = ABSENT
) -> list[Launch]:
    config = SummaryConfig(
        has_mask=features.has_mask,
        mask_mod=features.mask_mod,
        varlen=features.varlen,
        cached=features.cached,
        transposed=features.transposed,
        gated=gate is not ABSENT,
    )
    shape = words.layout.shape[:4]
    parts = _summary_params(words), pattern(call, config), sequences(call, config)
    params = Summarise(*parts, shape[0], shape[1], shape[2], shape[3], gate)
    blocks = check_blocks(math.prod(shape), "the mask's summary", shape)
    launches = [Launch(summarise, config, params, blocks)] if blocks else []
    if blocks and shape[3] > _MOST_UNLINKED:
        rows = math.prod(shape[:3])
        launches.append(Launch(link_words, config, params, ceil_div(rows, config.threads)))
    return launches
