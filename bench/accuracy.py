"""The check that each contender must pass before it is timed: "Typical errors" in the docs."""

import math
from collections.abc import Callable, Sequence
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

    def fault(self, out: Any) -> str | None:
        """Say how any head of the rows exceeds twice the textbook formula's error, if one does."""
        return _fault(out, (slice(None), self.rows), self.exact, self.plain, 2, self.largest_v)

    def check(self, name: str, case: object, out: Any) -> None:
        if fault := self.fault(out):
            raise SystemExit(f"{name} is wrong on {case}: {fault}")


class ExpectedGradients(NamedTuple):
    """dq, dk and dv of some heads of the last sequence."""

    samples: list[tuple[slice, ...]]
    exact: list[Any]
    plain: list[Any]  # by autograd on the textbook formula in the inputs' dtype

    def fault(self, gradients: Sequence[Any]) -> str | None:
        """Say how they exceed three times the textbook formula's error, if they do."""
        names = "dq", "dk", "dv"
        for name, whole, sample, exact, plain in zip(names, gradients, *self, strict=True):
            largest = exact.abs().max().item()
            if fault := _fault(whole, sample, exact, plain, 3, largest):
                return f"{name}: {fault}"
        return None


def _fault(
    result: Any, sample: Any, exact: Any, plain: Any, factor: int, largest: float
) -> str | None:
    """`exact` and `plain` are of `result[sample]`, which may err `factor` times as much."""
    if not result.isfinite().all():
        return "it is not finite"
    error, plain_error = (result[sample] - exact).abs(), (plain - exact).abs()
    last_place = torch.finfo(result.dtype).eps * 2 ** math.floor(math.log2(largest))
    follows_rule = error.max() <= factor * plain_error.max() + last_place
    # Over many keys most of the result is smaller than that last place, and zeros would pass.
    close_on_average = error.mean() <= factor * plain_error.mean()
    if follows_rule and close_on_average:
        return None
    return (
        f"its largest error is {error.max():.2g} and its mean {error.mean():.2g}, "
        f"the textbook's {plain_error.max():.2g} and {plain_error.mean():.2g}"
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
    exact = textbook([x.double() for x in sampled], rows, mask_mod, score_mod)
    return Expected(rows, exact, textbook(sampled, rows, mask_mod, score_mod), v.abs().max().item())


def expect_gradients(dout: Any, inputs: list[Any], mask_mod: Mod | None) -> ExpectedGradients:
    """dk and dv need every row, so this samples the first and last head, or the last group."""
    heads, kv_heads = dout.shape[2], inputs[1].shape[2]
    of_q = of_kv = slice(None, None, max(heads - 1, 1))
    if heads > kv_heads:
        of_q, of_kv = slice(-(heads // kv_heads), None), slice(-1, None)
    samples: list[Any] = [(slice(-1, None), slice(None), x) for x in (of_q, of_kv, of_kv)]
    sampled = dout[samples[0]], [x[y] for x, y in zip(inputs, samples, strict=True)], mask_mod
    exact, plain = (textbook_gradients(*sampled, x) for x in (torch.float64, dout.dtype))
    return ExpectedGradients(samples, exact, plain)


def textbook_gradients(dout: Any, inputs: list[Any], mask_mod: Mod | None, dtype: Any) -> list[Any]:
    """Return dq, dk and dv by autograd on the textbook formula in `dtype`."""
    leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
    out = textbook(leaves, torch.arange(dout.shape[1], device=dout.device), mask_mod, None)
    return list(torch.autograd.grad(out, leaves, dout.to(dtype)))


def indices(batch: int, heads: int, rows: Any, keys: int) -> list[Any]:
    """A mod's index arguments, which broadcast to (batch, heads, rows, keys)."""
    b, h, k = (torch.arange(n, device=rows.device) for n in (batch, heads, keys))
    return [b[:, None, None, None], h[:, None, None], rows[:, None], k]


def textbook(inputs: list[Any], rows: Any, mask_mod: Mod | None, score_mod: Mod | None) -> Any:
    """Attention by the textbook formula. q holds only the `rows`."""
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
