"""Times `flex_attention` beside PyTorch's, on the same functions, forward and backward."""

from argparse import Namespace
from typing import Any

import torch
from torch.nn.attention import flex_attention as pytorchs

from numba_fa.engine.timing import seconds_per_call
from numba_fa.integrations.flex import flex_attention

from . import report
from .cases import VARIED
from .contenders import random_inputs, repeater
from .mods import FLEX_VARIANTS, Variant
from .report import Column, Results

_OURS, _PEER = "numba_fa", "Flex"
_SPAN = 0.1  # seconds
_MOST_DIFFERENCE = 0.02  # between the two contenders' results, relative to their norm


def measure(options: Namespace) -> Results:
    inputs = random_inputs(VARIED, options.dtype)
    results: Results = {"rows": {}, "wrong": []}
    for name, make in FLEX_VARIANTS.items():
        calls = _calls(make(inputs[0]), [x.transpose(1, 2).requires_grad_() for x in inputs])
        for direction, contenders in calls.items():
            if _agree(*(call(1) for call in contenders.values())):
                seconds = seconds_per_call(contenders, torch.cuda.synchronize, _SPAN)
                results["rows"].setdefault(direction, {})[name] = seconds
                print(name, direction, seconds, flush=True)  # for a run that is cut short
            else:
                results["wrong"].append(f"{name}, {direction}: the two results differ")
    return results


def _calls(variant: Variant, qkv: list[Any]) -> dict[str, dict[str, Any]]:
    batch, _, seq, _ = qkv[0].shape
    mask = pytorchs.create_block_mask(variant.mask_mod, batch, None, seq, seq, qkv[0].device)
    torch.compiler.reset()
    compiled = torch.compile(
        pytorchs.flex_attention, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True
    )
    forward, backward = {}, {}
    for name, attend in (_OURS, flex_attention), (_PEER, compiled):
        forward[name] = repeater(attend, *qkv, variant.score_mod, mask)
        arguments = forward[name](1), [*qkv, *variant.learned], qkv[0].detach()
        backward[name] = repeater(torch.autograd.grad, *arguments, retain_graph=True)
    return {"forward": forward, "backward": backward}


def _agree(ours: Any, theirs: Any) -> bool:
    pairs = zip(ours, theirs, strict=True)  # of gradients, or of an output's sequences
    return all((x.float() - y).norm() <= _MOST_DIFFERENCE * y.float().norm() for x, y in pairs)


def table(results: Results) -> list[str]:
    lines = [
        f"Batch {VARIED.batch}, seq {VARIED.seq} and {VARIED.heads} heads of {VARIED.head_dim} in "
        f"{results['dtype']}. Flex is FlexAttention compiled with max-autotune."
    ]
    for direction, rows in results["rows"].items():
        times = list(rows.values())
        columns = {f"{x}, µs": Column([y[x] * 1e6 for y in times]) for x in (_OURS, _PEER)}
        columns[f"{_OURS} / {_PEER}"] = report.ratios(times, _PEER, _OURS)
        lines += ["", *report.speed_table({direction: list(rows)}, columns)]
    return [*lines, *(f"\nWrong, and not timed: {x}" for x in results["wrong"])]
