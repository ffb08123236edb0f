"""Sustained timing on a card whose clock follows the power that it draws."""

import math
from collections.abc import Callable
from typing import Any

import torch

# A burst reads about 10% high, and each contender starts at the clock that the last one left.
SETTLE_SECONDS, TIMED_SECONDS = 0.4, 0.2

Repeater = Callable[[int], Any]


def seconds_per_call(contenders: dict[str, Repeater]) -> dict[str, float]:
    """Times them in the order A B C C B A, so that a drift counts against none."""
    rough = {name: _time(repeat, 1, 3) for name, repeat in contenders.items()}
    seconds = dict.fromkeys(contenders, 0.0)
    for name in [*contenders, *reversed(contenders)]:
        untimed, timed = (math.ceil(span / rough[name]) for span in (SETTLE_SECONDS, TIMED_SECONDS))
        seconds[name] += _time(contenders[name], untimed, timed) / 2
    return seconds


def _time(repeat: Repeater, untimed: int, timed: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    repeat(untimed)
    start.record()
    repeat(timed)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / timed
