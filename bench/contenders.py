"""The calls that are compared, and the check that each must pass first."""

import math
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import numba_fa
from numba_fa._timing import Repeater, repeat

from .cases import Case

PEERS = {"FA2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}

_CHECKED_ROWS = 128


def random_inputs(case: Case, dtype: str) -> list[Any]:
    """q, k and v as (batch, seq, heads, head_dim)."""
    shapes = [(case.batch, case.seq, n, case.head_dim) for n in (case.heads, *[case.kv_heads] * 2)]
    q, k, v = (torch.randn(shape, device="cuda", dtype=getattr(torch, dtype)) for shape in shapes)
    return [q * case.spread, k, v]


def repeater(name: str, case: Case, inputs: list[Any]) -> Repeater:
    """A function that calls a peer, or one of our kernels, n times and returns the last result."""
    if name not in PEERS:
        config = numba_fa.KernelConfig(name)
        return partial(
            repeat, partial(numba_fa.attention, *inputs, causal=case.causal, config=config)
        )

    call = partial(
        scaled_dot_product_attention,
        *(x.transpose(1, 2) for x in inputs),
        is_causal=case.causal,
        enable_gqa=case.heads != case.kv_heads,
    )

    def repeat_peer(times: int) -> Any:
        with sdpa_kernel(PEERS[name]):
            return repeat(call, times).transpose(1, 2)

    return repeat_peer


def check(name: str, case: Case, inputs: list[Any], out: Any) -> None:
    """Hold evenly spaced rows of every head to the accuracy rule of docs/interface.md."""
    rows = torch.linspace(0, case.seq - 1, _CHECKED_ROWS, device="cuda").long()
    exact = _textbook(case, [x.double() for x in inputs], rows)
    plain_error = (_textbook(case, inputs, rows) - exact).abs().max().item()
    error = (out[:, rows] - exact).abs().max().item()
    last_place = torch.finfo(out.dtype).eps * 2 ** math.floor(math.log2(inputs[2].abs().max()))
    if not (error <= 2 * plain_error + last_place and out.isfinite().all()):
        raise SystemExit(f"{name} is wrong on {case}: error {error}, textbook's {plain_error}")


def _textbook(case: Case, inputs: list[Any], rows: Any) -> Any:
    q = inputs[0][:, rows].transpose(1, 2)
    k, v = (x.transpose(1, 2).repeat_interleave(case.heads // case.kv_heads, 1) for x in inputs[1:])
    scores = q @ k.mT / math.sqrt(case.head_dim)
    if case.causal:
        scores.masked_fill_(torch.arange(case.seq, device="cuda") > rows[:, None], -math.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2)
