"""The check that each contender must pass before it is timed."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Mod = Callable[..., Any]
"""A score_mod or mask_mod that also works on tensors of indices."""


class Expected(NamedTuple):
    """Some rows of attention's result, as (batch, rows, heads, head_dim)."""

    rows: Any
    exact: Any
    plain: Any  # by the textbook formula in the inputs' dtype
    largest_v: float

    def check(self, name: str, case: object, out: Any) -> None:
        """Hold every head of the rows to the accuracy rule of docs/interface.md."""
        error, plain_error = (out[:, self.rows] - self.exact).abs(), (self.plain - self.exact).abs()
        last_place = torch.finfo(out.dtype).eps * 2 ** math.floor(math.log2(self.largest_v))
        follows_rule = error.max() <= 2 * plain_error.max() + last_place
        # Over many keys the whole result is smaller than that last place, and zeros would pass.
        close_on_average = error.mean() <= 2 * plain_error.mean()
        if not (follows_rule and close_on_average and out.isfinite().all()):
            raise SystemExit(
                f"{name} is wrong on {case}: its largest error is {error.max():.2g} and its mean "
                f"{error.mean():.2g}, the textbook's {plain_error.max():.2g} and "
                f"{plain_error.mean():.2g}"
            )


def causal(batch: Any, head: Any, q_index: Any, k_index: Any) -> Any:
    return k_index <= q_index


def expect(
    inputs: list[Any], mask_mod: Mod | None, score_mod: Mod | None = None, samples: int = 128
) -> Expected:
    """At evenly spaced rows, the first and the last among them."""
    q, k, v = inputs
    seq = q.shape[1]
    rows = torch.linspace(0, seq - 1, min(samples, seq), device=q.device).long()
    sampled = [q[:, rows], k, v]
    exact = _textbook([x.double() for x in sampled], rows, mask_mod, score_mod)
    return Expected(
        rows, exact, _textbook(sampled, rows, mask_mod, score_mod), v.abs().max().item()
    )


def indices(batch: int, heads: int, rows: Any, keys: int) -> list[Any]:
    """A mod's index arguments, which broadcast to (batch, heads, rows, keys)."""
    b, h, k = (torch.arange(n, device=rows.device) for n in (batch, heads, keys))
    return [b[:, None, None, None], h[:, None, None], rows[:, None], k]


def _textbook(inputs: list[Any], rows: Any, mask_mod: Mod | None, score_mod: Mod | None) -> Any:
    q, k, v = (x.transpose(1, 2) for x in inputs)
    batch, heads, _, head_dim = q.shape

    def product(a: Any, b: Any) -> Any:
        """The heads of a group go in as further rows, so that K and V need not be repeated."""
        grouped = a.reshape(batch, b.shape[1], -1, a.shape[-1]) @ b
        return grouped.reshape(batch, heads, len(rows), -1)

    scores = product(q, k.mT) / math.sqrt(head_dim)
    where = indices(batch, heads, rows, k.shape[2])
    if score_mod:
        scores = score_mod(scores, *where).to(q.dtype)
    if mask_mod:
        scores.masked_fill_(~mask_mod(*where), -math.inf)
    return product(scores.softmax(-1), v).transpose(1, 2)
