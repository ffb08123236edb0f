"""What the suites share: inputs, the peers, and timing after a check."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from tqdm import tqdm

from numba_fa.engine.timing import Repeater, repeat, seconds_per_call

from . import fa3
from .accuracy import Expected
from .cases import Case

PEERS = {
    "FA2": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def random_inputs(case: Case, dtype: str, queries: int | None = None) -> list[Any]:
    """Return q, k and v as (batch, seq, heads, head_dim). By default all have the same length."""
    sizes = [(queries or case.seq, case.heads), *[(case.seq, case.kv_heads)] * 2]
    q, k, v = (
        torch.randn(case.batch, *size, case.head_dim, device="cuda", dtype=getattr(torch, dtype))
        for size in sizes
    )
    return [q * case.spread, k, v]


def repeater(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Repeater:
    """Return a function that makes this call n times and returns the last result."""
    return partial(repeat, partial(function, *arguments, **options))


def sdpa(peer: str, case: Case, inputs: list[Any]) -> Repeater:
    calls = repeater(
        scaled_dot_product_attention,
        *(x.transpose(1, 2) for x in inputs),
        is_causal=case.causal,
        enable_gqa=case.heads != case.kv_heads,
    )

    def repeat_peer(times: int) -> Any:
        with sdpa_kernel(PEERS[peer]):
            return calls(times).transpose(1, 2)

    return repeat_peer


def peer_forward(peer: str, case: Case, inputs: list[Any]) -> Repeater:
    """Return a repeater of FlashAttention-3, or of one of SDPA's back ends."""
    if peer != fa3.NAME:
        return sdpa(peer, case, inputs)
    q, k, v = inputs
    return repeater(fa3.attend, q=q, k=k, v=v, causal=case.causal)


def peer_backward(peer: str, case: Case, dout: Any, inputs: list[Any]) -> Repeater:
    """Return a repeater of the backward pass. The forward pass runs here, and picks its kernel."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = peer_forward(peer, case, leaves)(1)
    return repeater(torch.autograd.grad, out, leaves, dout, retain_graph=True)


def willing_peers(
    peers: list[str], case: Case, make: Callable[[str], Repeater], refused: list[str]
) -> dict[str, Repeater]:
    """Return the repeaters of the peers that take a case, and add to `refused` for the others."""
    calls = {}
    for peer in peers:
        try:
            call = make(peer)
            call(1)
            calls[peer] = call
        except RuntimeError as error:  # the supported head_dims depend on GPU, version and build
            refused.append(f"{peer} refuses {case}: {' '.join(str(error).split())}")
            tqdm.write(refused[-1], sys.stderr)
    return calls


def check_and_time(
    calls: Mapping[str, Repeater], case: object, expected: Expected, span: float = 0.2
) -> dict[str, float]:
    """Check each contender's result, and return its seconds per call."""
    for name, call in calls.items():
        expected.check(name, case, call(1))
    return seconds_per_call(calls, torch.cuda.synchronize, span)
