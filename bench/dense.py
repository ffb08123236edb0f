"""Times plain and causal attention on equal sequences, beside FlashAttention and cuDNN."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

import numba_fa

from . import report
from .accuracy import causal, expect
from .cases import SUITES, Case
from .contenders import check_and_time, peer_forward, random_inputs, repeater, willing_peers
from .report import Column, Panel, Results

_FASTEST = "fastest peer"

_COLOURS = {
    "wgmma": report.OURS,
    "mma": report.OURS_LIGHT,
    "simple": report.OURS_PALE,
    "cuDNN": report.PEER,
    "FA2": report.OTHER,
    "FA3": "#b2182b",
}


def measure(options: Namespace) -> Results:
    cells, refused = [], list[str]()
    for case in tqdm(SUITES[options.suite], unit="case"):
        inputs = random_inputs(case, options.dtype)
        calls = {
            name: repeater(
                numba_fa.attention, *inputs, causal=case.causal, config=numba_fa.KernelConfig(name)
            )
            for name in options.kernels
        }
        make = partial(peer_forward, case=case, inputs=inputs)
        calls |= willing_peers(options.peers, case, make, refused)
        seconds = check_and_time(calls, case, expect(inputs, causal if case.causal else None))
        cells.append(cell_of(case, case.flops, seconds))
    return {"cells": cells, "refused": refused}


def cell_of(case: Case, flops: float, seconds: dict[str, float]) -> dict[str, Any]:
    tflops = {name: flops / each / 1e12 for name, each in seconds.items()}
    return case._asdict() | {"tflops": tflops}


def table(results: Results) -> list[str]:
    return [*speeds(results), *left_out(results)]


def speeds(results: Results) -> list[str]:
    cells, kernels, peers = results["cells"], results["kernels"], results["peers"]
    tflops = [cell["tflops"] for cell in cells]
    columns = {name: Column([each.get(name) for each in tflops]) for name in [*kernels, *peers]}
    columns |= {f"{a} / {b}": report.ratios(tflops, a, b) for a in kernels for b in peers}
    if len(peers) > 1:
        tflops = [x | _fastest(x, peers) for x in tflops]
        columns |= {f"{a} / {_FASTEST}": report.ratios(tflops, a, _FASTEST) for a in kernels}
    heading = f"TFLOP/s in {results['dtype']}, and their ratios"
    return [heading, "", *report.speed_table(labels_of(cells), columns)]


def _fastest(tflops: dict[str, float], peers: list[str]) -> dict[str, float]:
    timed = [tflops[peer] for peer in peers if peer in tflops]
    return {_FASTEST: max(timed)} if timed else {}


def left_out(results: Results) -> list[str]:
    reasons = [results["why_no_fa3"], *results["wrong"], *results["refused"]]
    items = [f"- {reason}" for reason in reasons if reason]
    return ["", "Not timed, and so in no mean:", "", *items] if items else []


def labels_of(cells: list[Any]) -> dict[str, list[Any]]:
    labels = {key: [cell[key] for cell in cells] for key in ("head_dim", "seq", "batch")}
    labels["heads"] = [f"{cell['heads']}:{cell['kv_heads']}" for cell in cells]
    labels["causal"] = ["yes" if cell["causal"] else "no" for cell in cells]
    return labels


def plot(results: Results, path: Path) -> None:
    plot_cells(results, path, "Attention forward", legend_of(results))


def legend_of(results: Results) -> dict[str, tuple[str, str]]:
    legend = {name: (name, _COLOURS[name]) for name in results["peers"]}
    return legend | {name: (f'numba_fa "{name}"', _COLOURS[name]) for name in results["kernels"]}


def plot_cells(
    results: Results, path: Path, subject: str, legend: dict[str, tuple[str, str]]
) -> None:
    groups: dict[str, list[Any]] = {}
    for cell in sorted(results["cells"], key=lambda cell: cell["causal"]):
        width = f"head_dim {cell['head_dim']}, " if results["suite"] != "models" else ""
        groups.setdefault(width + ("causal" if cell["causal"] else "not causal"), []).append(cell)
    panels = {
        heading: Panel([cell["seq"] for cell in cells], [cell["tflops"] for cell in cells])
        for heading, cells in groups.items()
    }
    title = f"{subject}: {results['gpu']}, {results['dtype']}"
    report.bar_chart(path, title, panels, legend, "tokens per sequence")
