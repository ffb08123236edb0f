"""Times each rank of a causal ring by itself on one GPU, with copies in the place of transfers."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch

import numba_fa
from numba_fa.engine.timing import seconds_per_call
from numba_fa.integrations.distributed import ring
from numba_fa.integrations.distributed.blocks import Pattern
from numba_fa.integrations.distributed.transfers import Transfer

from . import report
from .cases import Case
from .contenders import random_inputs, repeater
from .report import Column, Results

_RANKS, _WHOLE = 8, "whole"
_CASE = Case(1, 2**17, 32, 8, 128, True)
_SPAN = 0.02  # seconds; a call takes longer, so this asks for the fewest


def measure(options: Namespace) -> Results:
    q, k, v = random_inputs(_CASE, options.dtype)
    out, lse = numba_fa.attention(q, k, v, causal=True, return_lse=True)
    forward = {_WHOLE: partial(numba_fa.attention, q, k, v, causal=True)}
    backward = {_WHOLE: partial(numba_fa.attention_backward, q, q, k, v, out, lse, causal=True)}
    shards = [x[:, : _CASE.seq // _RANKS] for x in (q, k, v)]
    pattern = Pattern((None, 0), [0, _CASE.seq], 0, {"backend": "auto", "deterministic": False})
    with _local_copies():
        for rank in 0, _RANKS // 2, _RANKS - 1:
            with mock.patch.multiple(
                torch.distributed, get_rank=lambda _, r=rank: r, get_world_size=lambda _: _RANKS
            ):
                method: Any = ring.Ring(pattern, None)
            forward[f"rank {rank}"] = partial(method.forward, *shards, None)
            _, saved = forward[f"rank {rank}"]()
            backward[f"rank {rank}"] = partial(method.backward, shards[0], saved, None)
        return {"seconds": {"forward": _time(forward), "backward": _time(backward)}}


def _time(calls: dict[str, Any]) -> dict[str, float]:
    repeaters = {name: repeater(call) for name, call in calls.items()}
    return seconds_per_call(repeaters, torch.cuda.synchronize, _SPAN)


@contextmanager
def _local_copies() -> Iterator[None]:
    """Make each transfer a copy of as many bytes, on a stream of its own as NCCL's would be."""
    stream, sources = torch.cuda.Stream(), dict[Any, Any]()

    def start_shift(parts: Any, distance: int, count: int, group: Any) -> Transfer:
        received = parts.new_empty((count, *parts.shape[1:]))
        if parts.dtype not in sources:
            sources[parts.dtype] = parts.new_empty((2, *parts.shape[1:])).normal_()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            received.copy_(sources[parts.dtype][:count])
        return Transfer(received, stream.record_event())

    with mock.patch.object(ring, "start_shift", start_shift):
        yield


def table(results: Results) -> list[str]:
    columns = {}
    for name, seconds in results["seconds"].items():
        columns[f"{name}, ms"] = Column([x * 1e3 for x in seconds.values()], ".1f")
        shares = [seconds[_WHOLE] / _RANKS / x for x in seconds.values()]
        columns[f"{name}, over an even share"] = Column([None, *shares[1:]], ".3f")
    return [
        f"{_CASE.seq:,} causal tokens with {_CASE.heads}:{_CASE.kv_heads} heads of "
        f"{_CASE.head_dim} in {results['dtype']}, whole and on a ring of {_RANKS}.",
        "",
        *report.speed_table({"": list(results["seconds"]["forward"])}, columns, summaries=()),
    ]
