"""Checks and launches the merging of partial results: the caller's, or those of split keys."""

from collections.abc import Sequence
from functools import lru_cache

from ..kernels.common.forward_params import ForwardParams
from ..kernels.common.results import LogSumExp
from ..kernels.common.tables import Table
from ..kernels.passes.merge import WIDTH, MergeConfig, Part, Parts, Result, merge_parts
from ..kernels.passes.merge_splits import Splits, lane_bits, merge_splits
from ..spec.call import Spec
from ..spec.gpu import Gpu
from ..spec.launch import Launch
from ..spec.layout import Layout
from ..spec.scalars import MAX_TOKENS, Scalars
from ..spec.specialisation import Specialisation
from .buffers import Buffer, Buffers, ceil_div, check_blocks
from .checks import check_alignment, each
from .results import lse_shape


def check_merge(spec: Spec, scalars: Scalars, layouts: Sequence[Layout]) -> Buffers:
    """Check the inputs of a merge, which are the outputs and then their log-sum-exps."""
    named, count = list(zip(spec.inputs, layouts, strict=True)), len(layouts) // 2
    for name, layout in named:
        check_alignment(name, layout)
    first, shapes = layouts[0].shape, {name: x.shape for name, x in named[:count]}
    if len(set(shapes.values())) > 1 or not 2 <= len(first) <= 4:
        raise ValueError(f"{each(shapes)}; pass outputs of one shape, with two to four axes")
    if first[-1] == 0 or max(first[-3:]) > MAX_TOKENS:
        raise ValueError(f"{each(shapes)}; use a head_dim from 1, and sizes up to {MAX_TOKENS:,}")
    axes = "bhsd" if spec.heads_first else "bshd"
    if len(first) == 3 and spec.heads_first:
        raise ValueError(f"layout is {axes!r}, but packed outputs have only one; leave it out")
    for name, x in named[count:]:
        if x.shape != (wanted := lse_shape(first, spec.heads_first)):
            raise ValueError(f"{name} is {x.shape}, and outs in layout {axes!r} need {wanted}")
    return Buffers(spec, scalars, layouts)


def plan_merge(call: Buffers, gpu: Gpu) -> list[Launch]:
    def part(out_name: str, lse_name: str) -> Part:
        number, layout = call.rows(out_name)
        batch, token, head, column = layout.strides
        return Part(Table(number, batch, head, token, column), call[lse_name].table(1))

    out, names = call.rows("out"), call.spec.inputs
    count, (_, tokens, heads, _) = len(names) // 2, out.layout.shape
    result = _result(out, LogSumExp(call["lse"].number, heads, tokens))
    config = MergeConfig(call.spec.dtype, count, out_dtype=call.spec.out_dtype)
    params = Parts(tuple(map(part, names[:count], names[count:])), result)
    return [Launch(merge_parts, config, params, _blocks(config, result))] if result.rows() else []


@lru_cache(maxsize=1024)
def merge_config(config: Specialisation) -> MergeConfig:
    return MergeConfig(
        config.dtype,
        lists_tasks=config.lists_tasks,
        splits_at_once=8 if config.block_q <= 64 else 4,  # small tiles get more splits
        out_dtype=config.out_dtype,
    )


def merge_splits_launch(
    config: Specialisation, forward: ForwardParams, out: Buffer, gpu: Gpu
) -> Launch:
    merge, result = merge_config(config), _result(out, forward.lse)
    scale = forward.scoring.scale.magnitude
    params = Splits(
        forward.partials, forward.listed, config.varlen, result, scale, config.unit_weight
    )
    threads = result.rows() << result.share_bits << lane_bits(merge, forward.partials.splits)
    # Each block takes rows until none is left. A multiprocessor has room for four of them beside
    # the one-warp blocks of decoding, and only those can start early.
    most = (4 if config.warps == 1 else 8) * gpu.multiprocessors
    blocks = min(ceil_div(threads, merge.threads), most)
    return Launch(merge_splits, merge, params, blocks, gpu.overlaps_kernels)


def _result(out: Buffer, lse: LogSumExp) -> Result:
    batch, tokens, heads, columns = out.layout.shape
    share_bits = ((columns - 1) // WIDTH).bit_length()
    return Result(out.tensor(), lse, batch, heads, tokens, columns, share_bits)


def _blocks(config: MergeConfig, result: Result) -> int:
    threads = result.rows() << result.share_bits
    return check_blocks(ceil_div(threads, config.threads), "the number of rows", result.rows())
