"""Checks and times each case, and reports its speed and its error beside the fastest peer's."""

import warnings
from argparse import Namespace
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch

from numba_fa.engine.timing import seconds_per_call

from .. import report
from ..accuracy import textbook
from ..compiling import compile_kernels, find_gpu, kernels_of
from ..contenders import repeater
from ..report import Column, Results
from .cases import CASES, KINDS, Case
from .contenders import OURS, Arguments, forward_call, in_pages, random_arguments

_SPAN = 0.1  # seconds
_SAMPLED_ROWS = 32


def measure(options: Namespace) -> Results:
    device, gpu = find_gpu()
    cases = [x for x in CASES if any(fnmatchcase(x.name, pattern) for pattern in options.cases)]
    with torch.no_grad():
        compile_kernels(
            kernel
            for x in cases
            for kernel in kernels_of(
                in_pages(x, random_arguments(x, device)), gpu, ("q",) * x.is_backward
            )
        )
    results: Results = {"rows": [], "wrong": [], "refused": []}
    for case in cases:
        calls, errors = _checked_calls(case, random_arguments(case, device), results)
        repeaters = {name: repeater(call) for name, call in calls.items()}
        seconds = seconds_per_call(repeaters, torch.cuda.synchronize, _SPAN) if calls else {}
        row = {"name": case.name, **case._asdict(), "flops": case.flops}
        results["rows"].append(row | {"seconds": seconds, "errors": errors})
        print(case.name, *(f"{x} {each * 1e6:.1f} µs" for x, each in seconds.items()), flush=True)
    return results


def _checked_calls(
    case: Case, dense: Arguments, results: Results
) -> tuple[dict[str, Callable[[], Any]], dict[str, float]]:
    """Return the calls that run and are right, and their errors. Note the others in `results`."""
    arguments, calls, errors = in_pages(case, dense), {}, {}
    for name in OURS, *KINDS[case.kind].peers:
        try:
            with warnings.catch_warnings(action="ignore"):  # SDPA explains each refusal in one
                out = (call := forward_call(name, arguments))()
        except (ImportError, RuntimeError) as error:
            if name == OURS:
                raise
            results["refused"].append(f"{name} on {case.name}: {' '.join(str(error).split())}")
            continue
        if case.is_backward:
            leaves = [dense[x] for x in "qkv"]
            call = partial(torch.autograd.grad, out, leaves, dense["q"].detach(), retain_graph=True)
        errors[name] = _error(case, dense, call()[0] if case.is_backward else out)
        if errors[name] <= KINDS[case.kind].tolerance:
            calls[name] = call
        else:
            results["wrong"].append(f"{name} on {case.name}: its error is {errors[name]:.2g}")
    return calls, errors


def _error(case: Case, dense: Arguments, result: Any) -> float:
    """Return the relative error of some rows of the last sequence's output, or of its dQ."""
    q, k, v = (dense[x][-1:].detach().double() for x in "qkv")
    rows = torch.linspace(0, case.queries - 1, _SAMPLED_ROWS, device=q.device).long().unique()
    q = q[:, rows].requires_grad_()

    def sees(batch: Any, head: Any, i: Any, j: Any) -> Any:
        return j <= i + case.keys - case.queries

    def biased(score: Any, batch: Any, head: Any, i: Any, j: Any) -> Any:
        return score + dense["bias"][0, head, i, j]

    exact = textbook(
        [q, k, v], rows, sees if case.causal else None, biased if case.has_bias else None
    )
    if case.is_backward:
        [exact] = torch.autograd.grad(exact, q, q.detach())
    return float(
        (result[-1:].detach().double()[:, rows] - exact.detach()).norm() / exact.detach().norm()
    )


def table(results: Results) -> list[str]:
    lines = ["Times are in µs, ratios are of speed, and errors are relative, by the norm."]
    for kind, (_, _, peers, _, _) in KINDS.items():
        if rows := [x for x in results["rows"] if x["kind"] == kind]:
            lines += ["", *_table_of(rows, peers)]
    left_out = [f"- {reason}" for reason in (*results["wrong"], *results["refused"])]
    return lines + (["", "Not timed, and so in no mean:", "", *left_out] if left_out else [])


def _table_of(rows: list[Results], peers: tuple[str, ...]) -> list[str]:
    best = [min(x["seconds"].keys() & peers, key=x["seconds"].get, default="") for x in rows]

    def pairs(figure: str, unit: float) -> list[dict[str, float]]:
        named = (
            {OURS: x[figure].get(OURS), "peer": x[figure].get(peer)}
            for x, peer in zip(rows, best, strict=True)
        )
        return [{name: y * unit for name, y in x.items() if y is not None} for x in named]

    times, errors = pairs("seconds", 1e6), pairs("errors", 1)
    rates = [x["flops"] / x["seconds"][OURS] / 1e12 if OURS in x["seconds"] else None for x in rows]
    columns = {name: Column([x.get(name) for x in times], ".1f") for name in (OURS, "peer")}
    columns |= {"TFLOP/s": Column(rates), f"{OURS} / peer": report.ratios(times, "peer", OURS)}
    columns |= {f"error of {x}": Column([y.get(x) for y in errors], ".1e") for x in (OURS, "peer")}
    return report.speed_table({"case": [x["name"] for x in rows], "fastest peer": best}, columns)
