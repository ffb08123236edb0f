"""Times steps on a paged cache beside FlashAttention-3, and dense calls beside SDPA."""

import warnings
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

import numba_fa
from numba_fa.spec.gpu import Gpu

from .. import fa3, report
from ..cases import Case
from ..compiling import compile_kernels, find_gpu, kernels_of
from ..contenders import PEERS, sdpa
from ..graphs import seconds_per_replayed_call
from ..report import Column, Results
from .cases import HEAD_DIM, STEPS, Step, matching
from .checks import faults
from .inputs import Arguments, as_append, layers, random_arguments

Contender = Callable[..., Any]
"""A function that takes the keywords of numba_fa's call, and returns the output."""

_OURS, _INVARIANT, _APPEND = "numba_fa", "batch_invariant", "append"
_FA3, _SDPA = fa3.NAME, "SDPA"
_SPAN = 0.08  # seconds
_L2_MULTIPLE = 4  # the calls of a graph read at least so many times L2 before they start again


def measure(options: Namespace) -> Results:
    steps, (device, gpu) = {name: STEPS[name] for name in matching(options.cases)}, find_gpu()
    if why_no_fa3 := fa3.why_missing():
        print(why_no_fa3)
    torch.manual_seed(0)
    plain = ((step, random_arguments(step, device)) for step in steps.values())
    calls = (x | keywords for step, x in plain for keywords in _our_keywords(step, x).values())
    compile_kernels(kernel for arguments in calls for kernel in kernels_of(arguments, gpu))

    timed, wrong = [], []
    for name, step in steps.items():
        found, seconds = _check_and_time(step, random_arguments(step, device), gpu)
        wrong += [f"{name}: {fault}" for fault in found]
        times = {contender: each * 1e6 for contender, each in seconds.items()}
        if times:
            timed.append({"name": name, **step._asdict(), "microseconds": times})
        # A run that is cut short still leaves its figures.
        print(
            name, *found, *(f"{x} {each:.1f} µs" for x, each in times.items()), sep=", ", flush=True
        )
    return {"dtype": "bfloat16", "steps": timed, "wrong": wrong, "why_no_fa3": why_no_fa3}


def _our_keywords(step: Step, arguments: Arguments) -> dict[str, Arguments]:
    """Return the keywords that each of our contenders adds to `arguments`, or replaces."""
    if step.page_size is None:
        return {_OURS: {}}
    return {_OURS: {}, _INVARIANT: {"batch_invariant": True}, _APPEND: as_append(step, arguments)}


def _ours(step: Step, keywords: Arguments, **arguments: Any) -> Any:
    function = numba_fa.attention_with_kvcache if step.page_size else numba_fa.attention
    return function(**arguments | keywords)


def _check_and_time(
    step: Step, arguments: Arguments, gpu: Gpu
) -> tuple[list[str], dict[str, float]]:
    """Return what is wrong with the outputs, or if nothing is, each contender's seconds."""
    contenders: dict[str, Contender] = {
        name: partial(_ours, step, x) for name, x in _our_keywords(step, arguments).items()
    }
    if step.page_size is None:
        contenders |= _sdpa_back_ends(step, arguments)
    elif not fa3.why_missing():
        contenders[_FA3] = fa3.attend
    outputs = {name: contender(**arguments) for name, contender in contenders.items()}
    if found := list(faults(step, arguments, outputs)):
        return found, {}
    copies = layers(arguments, -(-_L2_MULTIPLE * gpu.l2_bytes // step.kv_bytes))
    calls = {name: [partial(each, **x) for x in copies] for name, each in contenders.items()}
    return [], seconds_per_replayed_call(calls, _SPAN)


def _sdpa_back_ends(step: Step, arguments: Arguments) -> dict[str, Contender]:
    """Return those that take the call."""
    case = Case(len(step.keys), step.keys[0], step.heads, step.kv_heads, HEAD_DIM, causal=False)

    def attend(peer: str, q: Any, k: Any, v: Any) -> Any:
        return sdpa(peer, case, [q, k, v])(1)

    taken: dict[str, Contender] = {}
    for peer in PEERS:
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            attend(peer, **arguments)
            taken[peer] = partial(attend, peer)
    return taken


def table(results: Results) -> list[str]:
    lines = [f"bfloat16 at head_dim {HEAD_DIM}. Times are in µs, and ratios are of speed."]
    if paged := [x for x in results["steps"] if x["page_size"]]:
        times = [x["microseconds"] for x in paged]
        labels = _labels(paged) | {"page": [x["page_size"] for x in paged]}
        costs = {f"time with {x}": report.ratios(times, x, _OURS) for x in (_INVARIANT, _APPEND)}
        columns = _columns(times, _FA3) | costs
        lines += ["", results["why_no_fa3"] or "FA3 is FlashAttention-3.", ""]
        lines += report.speed_table(labels, columns, ("geometric mean", "lowest", "highest"))
    if dense := [x for x in results["steps"] if not x["page_size"]]:
        times = [x["microseconds"] for x in dense]
        best = [min(x.keys() & PEERS, key=x.get, default="") for x in times]
        times = [x | {_SDPA: x[peer]} if peer else x for x, peer in zip(times, best, strict=True)]
        lines += ["", "Dense calls, beside the fastest of SDPA's back ends.", ""]
        lines += report.speed_table(_labels(dense) | {"back end": best}, _columns(times, _SDPA))
    if results["wrong"]:
        lines += ["", "Wrong, and not timed:", "", *(f"- {x}" for x in results["wrong"])]
    return lines


def _labels(steps: list[Results]) -> dict[str, list[Any]]:
    return {
        "case": [x["name"] for x in steps],
        "batch": [len(x["requests"]) for x in steps],
        "queries": [sum(queries for queries, _ in x["requests"]) for x in steps],
        "keys": [sum(keys for _, keys in x["requests"]) for x in steps],
        "heads": [f"{x['heads']}:{x['kv_heads']}" for x in steps],
    }


def _columns(times: list[dict[str, float]], peer: str) -> dict[str, Column]:
    columns = {name: Column([x.get(name) for x in times], ".1f") for name in (_OURS, peer)}
    return columns | {f"{_OURS} / {peer}": report.ratios(times, peer, _OURS)}
