"""A kernel's mask: the shape of its block summary, and the launch that makes one."""

import math

from .._work import Launch
from ..config import Variant
from ..config._specialisation import CELL_TOKENS
from ..kernels.mask import Mask
from ..kernels.summary import WORD_KEYS, Summarise, Summary, SummaryConfig, summarise
from ..language.types import ABSENT
from ._buffers import Buffer, Buffers, check_blocks, pieces
from ._request import Request
from ._structs import pattern, sequences


def mask_struct(request: Request, buffers: Buffers, config: Variant) -> tuple[Mask, list[Launch]]:
    """With the launch of its summary, if it needs one."""
    widest = max(request.sizes.tokens, request.sizes.keys)
    left, right = (min(side or 0, widest) for side in request.window)
    if config.transposed:
        left, right = right, left
    if not config.patterned:
        return Mask(left, right, ABSENT, ABSENT), []
    if request.options.summarised and not config.transposed:
        words, launches = buffers["block_summary"], []
    else:
        words = buffers.scratch(summary_shape(request, config.transposed), "int32")
        launches = summary_launches(request, buffers, config, words)
    return Mask(left, right, pattern(request, buffers, config), summary_struct(words)), launches


def summary_shape(request: Request, transposed: bool = False) -> tuple[int, ...]:
    """Sequences, and heads, share one if the pattern cannot tell them apart."""
    sizes, mask_mod = request.sizes, request.options.mask_mod
    mask = request.layouts.get("mask")
    steps = Buffer(None, mask).steps(4) if mask else [0, 0]
    by_batch, by_head = (steps[i] or (mask_mod and mask_mod.uses(i)) for i in range(2))
    batch = (
        sizes.batch if by_batch or request.is_varlen or request.is_cached else min(sizes.batch, 1)
    )
    lengths = min(sizes.tokens, request.bshd("q").shape[1]), request.readable_keys
    rows, columns = reversed(lengths) if transposed else lengths
    heads = sizes.heads if by_head else min(sizes.heads, 1)
    return batch, heads, pieces(rows, CELL_TOKENS), pieces(columns, WORD_KEYS), 2


def summary_struct(words: Buffer) -> Summary:
    batch_stride, head_stride, row_stride, _, _ = (stride // 4 for stride in words.steps(5))
    return Summary(words.number, batch_stride, head_stride, row_stride)


def summary_launches(
    request: Request, buffers: Buffers, variant: Variant, words: Buffer
) -> list[Launch]:
    config = SummaryConfig(
        has_mask=variant.has_mask,
        mask_mod=variant.mask_mod,
        varlen=variant.varlen,
        cached=variant.cached,
        transposed=variant.transposed,
    )
    shape = words.layout.shape[:4]
    parts = pattern(request, buffers, config), sequences(request, buffers, config)
    arguments = Summarise(summary_struct(words), *parts, *shape[1:])
    blocks = check_blocks(math.prod(shape), f"the mask's summary is {shape}")
    return [Launch(summarise, config, arguments, blocks)] if blocks else []
