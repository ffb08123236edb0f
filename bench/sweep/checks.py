"""A cheap check that a contender computes the right thing. It does not judge its rounding."""

from collections.abc import Sequence
from typing import Any

import torch

from ..accuracy import textbook
from ..serving.inputs import Arguments, rows_of
from .calls import Call
from .inputs import learnt, mods, sequence

_SAMPLED_ROWS = 16
_MOST_DISTANCE = 2**-5  # from the exact result, as a share of its norm; roundings give about 2^-8
_MOST_DISTANCE_WITH_DROPOUT = 0.7  # each contender drops other weights, which gives about 1/3


class Check:
    """Compares some rows of the first and the last sequence with the textbook formula in float32.

    `dout` is zero in all other rows, so the same rows give the whole of every gradient.
    """

    def __init__(self, call: Call, arguments: Arguments) -> None:
        step, q = call.step, arguments["q"]
        self._step, self._names = step, ["out", *(f"d{name}" for name in learnt(call))]
        self._allowed = _MOST_DISTANCE_WITH_DROPOUT if "dropout" in arguments else _MOST_DISTANCE
        self._rows = {b: _sample(step.queries[b], q.device) for b in (0, len(step.queries) - 1)}
        self.dout = torch.zeros_like(q)
        for b, rows in self._rows.items():
            rows_of(step, self.dout, b)[rows] = torch.randn_like(rows_of(step, q, b)[rows])

        leaves = {name: arguments[name].float().requires_grad_() for name in learnt(call)}
        parts = [_textbook_rows(call, arguments | leaves, *each) for each in self._rows.items()]
        out, dout = torch.cat(parts), self._sampled(self.dout)
        gradients = torch.autograd.grad(out, [*leaves.values()], dout.float()) if leaves else ()
        self._exact = [out.detach(), *gradients]

    def fault(self, results: Sequence[Any]) -> str | None:
        """Say what is wrong with the output and any gradients by `dout`, if anything is."""
        for name, result, exact in zip(self._names, results, self._exact, strict=True):
            if not result.isfinite().all():
                return f"{name} is not finite"
            compared = self._sampled(result) if name == "out" else result
            distance = ((compared - exact).norm() / exact.norm()).item()
            if not distance <= self._allowed:
                return f"{name} is off by {distance:.0%} of its norm"
        return None

    def _sampled(self, x: Any) -> Any:
        return torch.cat([rows_of(self._step, x, b)[rows] for b, rows in self._rows.items()])


def _sample(queries: int, device: Any) -> Any:
    """Count down from the last row. The first may see one key, which dropout keeps or does not."""
    stride = max(queries // _SAMPLED_ROWS, 1)
    return torch.arange(queries - 1, -1, -stride, device=device)[:_SAMPLED_ROWS]


def _textbook_rows(call: Call, arguments: Arguments, b: int, rows: Any) -> Any:
    q, k, v = (x.float() for x in sequence(call, arguments, b))
    return textbook([q[:, rows], k, v], rows, *mods(call, arguments, b))[0]
