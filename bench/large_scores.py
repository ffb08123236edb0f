"""The error of the gradients at scaled scores from 1e2 to 1e9, beside FlashAttention-2's."""

import math
from argparse import Namespace
from itertools import product
from typing import Any

import torch
from tqdm import tqdm

import numba_fa

from .accuracy import causal, textbook_gradients
from .cases import Case
from .contenders import peer_backward, random_inputs
from .report import Results, markdown

_PEER = "FA2"
_GRADIENTS = "dq", "dk", "dv"
_DTYPES = "bfloat16", "float16"
_DATA = "spread", "offset", "equal"
_SCORES = [10.0**power for power in range(2, 10)]
# The short sequences give dQ a pass of its own. The long ones add it up, unless deterministic.
_CASES = Case(8, 64, 8, 8, 128, True), Case(1, 2048, 4, 4, 128, True)
_OFFSET_COLUMNS = 16  # fewer would not reach the largest score within float16's range
_DOUT_SIZE = 2**-6  # so that the exact gradients stay within float16's range
_NOISE = 1.1  # two equally good kernels round differently, and their errors differ by a little


def measure(options: Namespace) -> Results:
    rows = []
    for dtype, data, case, score in tqdm(list(product(_DTYPES, _DATA, _CASES, _SCORES))):
        torch.manual_seed(0)
        inputs = _inputs(case, data, score, getattr(torch, dtype))
        dout = torch.randn_like(inputs[0]) * _DOUT_SIZE
        exact = textbook_gradients(dout, inputs, causal, torch.float64)
        gradients = {_PEER: peer_backward(_PEER, case, dout, inputs)(1)}
        for kernel, deterministic in product(options.kernels, (False, True)):
            name = f"{kernel} deterministic" if deterministic else kernel
            gradients[name] = _both_passes(kernel, deterministic, dout, inputs)
        errors = {name: list(map(_error, each, exact)) for name, each in gradients.items()}
        problem = {"dtype": dtype, "data": data, "tokens": case.seq, "score": score}
        sizes = [x.square().mean().sqrt().item() for x in exact]
        rows.append(problem | {"errors": errors, "exact": sizes})
    return {"large_scores": rows}


def _inputs(case: Case, data: str, score: float, dtype: Any) -> list[Any]:
    """Return q, k and v whose largest scaled score is about `score`.

    "spread" multiplies normal q and k, so that one key comes to take all of a row's weight.
    "offset" adds the same large number to ordinary scores. "equal" has that number alone.
    """
    q, k, v = random_inputs(case, "float32")
    product_needed = score * math.sqrt(case.head_dim)
    if data == "spread":
        largest = torch.einsum("bqhd,bkhd->bhqk", q, k).tril().max()
        q, k = (x * (product_needed / largest).sqrt() for x in (q, k))
    else:
        for x in q, k:
            x *= data != "equal"
            x[..., :_OFFSET_COLUMNS] = math.sqrt(product_needed / _OFFSET_COLUMNS)
    limit = torch.finfo(dtype).max
    return [x.clamp(-limit, limit).to(dtype) for x in (q, k, v)]


def _both_passes(kernel: str, deterministic: bool, dout: Any, inputs: list[Any]) -> Any:
    """Return the gradients from the kernel's own output and log-sum-exp, as training gets them."""
    q, k, v = inputs
    config = numba_fa.KernelConfig(kernel)
    out, lse = numba_fa.attention(q, k, v, causal=True, return_lse=True, config=config)
    return numba_fa.attention_backward(
        dout, q, k, v, out, lse, causal=True, deterministic=deterministic, config=config
    )


def _error(gradient: Any, exact: Any) -> float:
    """Return the root mean square. It is not relative, since the exact dq and dk can be 0."""
    if not gradient.isfinite().all():
        return math.inf
    return (gradient.double() - exact).square().mean().sqrt().item()


def _ratio(row: dict[str, Any], name: str, gradient: int) -> float:
    """Return a contender's error over the peer's. Errors too small for the dtype count as equal."""
    limits = torch.finfo(getattr(torch, row["dtype"]))
    ours, theirs = (
        max(row["errors"][x][gradient], limits.smallest_normal * limits.eps) for x in (name, _PEER)
    )
    return math.inf if math.isinf(ours) else ours / theirs


def table(results: Results) -> list[str]:
    rows = results["large_scores"]
    ours = [name for name in rows[0]["errors"] if name != _PEER]

    def labels(row: dict[str, Any]) -> list[str]:
        return [row["dtype"], row["data"], str(row["tokens"]), f"{row['score']:.0e}"]

    details = []
    for row in rows:
        details.append(labels(row))
        for i in range(len(_GRADIENTS)):
            worst = max(_ratio(row, name, i) for name in ours)
            details[-1] += [f"{row['errors'][_PEER][i]:.1e}", f"{worst:.3g}"]
    summary = []
    for name, (i, gradient) in product(ours, enumerate(_GRADIENTS)):
        ratios = [_ratio(row, name, i) for row in rows]
        where = ", ".join(labels(rows[ratios.index(max(ratios))]))
        worse = sum(ratio > _NOISE for ratio in ratios)
        summary.append([name, gradient, f"{worse} of {len(rows)}", f"{max(ratios):.3g}", where])

    figures = [title for x in _GRADIENTS for title in (f"{_PEER}'s {x}", f"ours / {_PEER}")]
    return [
        "An error is the root mean square distance from float64, and is inf if any element is not "
        "finite. Each ratio is that of our least accurate kernel.",
        "",
        *markdown(["dtype", "data", "tokens", "score", *figures], details),
        "",
        *markdown(["kernel", "gradient", f"ratios over {_NOISE}", "highest", "at"], summary),
    ]
