"""Checks and times the contenders on each call. This runs in a worker process."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from .. import graphs
from ..serving.inputs import layers
from .calls import Call
from .checks import Check
from .contenders import OURS, preparations, run
from .inputs import random_arguments

ALL = "all contenders"

_SPAN = 0.01  # seconds
_CACHE_BYTES, _MOST_CACHES = 2**28, 16  # a graph takes turns on caches, so that they leave L2


class Outcome(NamedTuple):
    microseconds: dict[str, float]
    refused: dict[str, str]  # why, by contender
    failed: dict[str, str]  # likewise, for wrong results and crashes


def trials(calls: Sequence[Call], crashed: dict[str, str], device: str) -> Iterator[str | Outcome]:
    """Yield whose turn it is before each turn, and each call's outcome after its last.

    `crashed` says who has already ended a process on the first call, and how.
    """
    for i, call in enumerate(calls):
        outcome = Outcome({}, {}, {} if i else dict(crashed))
        if not outcome.failed.keys() & (OURS, ALL):
            yield from _take_turns(call, device, outcome)
        yield outcome


def _take_turns(call: Call, device: str, outcome: Outcome) -> Iterator[str]:
    yield ALL
    torch.manual_seed(0)
    arguments = random_arguments(call, device)
    check, dout = Check(call, arguments), torch.randn_like(arguments["q"])
    count = min(-(-_CACHE_BYTES // call.bytes), _MOST_CACHES) if call.variant.is_cached else 1
    copies, captured = layers(arguments, count), {}
    for name, prepare in preparations().items():
        if name in outcome.failed:
            continue
        yield name
        try:
            with warnings.catch_warnings(action="ignore"):  # SDPA warns of each reason to refuse
                attend = prepare(call, arguments)
                results = run(call, attend, arguments, check.dout)
        except Exception as error:
            reasons = outcome.failed if name == OURS else outcome.refused
            reasons[name] = " ".join(f"{type(error).__name__}: {error}".split())
        else:
            if fault := check.fault(results):
                outcome.failed[name] = fault
            else:
                # An error in a capture leaves PyTorch unusable, so it may end the process.
                captured[name] = graphs.capture(
                    [partial(run, call, attend, x, dout) for x in copies]
                )
                captured[name].replay(1)
        torch.cuda.synchronize()  # so that a fault on the GPU ends the process in its own turn
        if OURS in outcome.failed:
            return
    yield ALL
    seconds = graphs.seconds_per_captured_call(captured, _SPAN)
    outcome.microseconds.update({name: each * 1e6 for name, each in seconds.items()})
