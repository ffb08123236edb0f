"""Times the backward pass alone over the grid or real models' shapes, beside the peers'."""

import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import numba_fa
from numba_fa.engine.timing import Repeater, seconds_per_call

from . import dense, report
from .accuracy import causal, expect_gradients
from .cases import BACKWARD_SUITES, Case
from .contenders import peer_backward, random_inputs, repeater, willing_peers
from .report import Column, Results

_WORK = 2.5  # five matrix products against the forward pass's two, however many a contender runs
_SPAN = 0.1  # seconds

_DETERMINISTIC_COLOURS = {"wgmma": "#1b7837", "mma": "#7fbf7b", "simple": "#d9f0d3"}


def measure(options: Namespace) -> Results:
    """Time each case, leaving out any contender that refuses it or gets it wrong."""
    results: Results = {"cells": [], "refused": [], "wrong": []}
    for case in tqdm(BACKWARD_SUITES[options.suite], unit="case"):
        inputs = random_inputs(case, options.dtype)
        dout = torch.randn_like(inputs[0])
        calls = _ours(options.kernels, case, dout, inputs)
        make = partial(peer_backward, case=case, dout=dout, inputs=inputs)
        calls |= willing_peers(options.peers, case, make, results["refused"])

        expected = expect_gradients(dout, inputs, causal if case.causal else None)
        for name in list(calls):
            if fault := expected.fault(calls[name](1)):
                results["wrong"].append(f"{name} is wrong on {case}: {fault}")
                tqdm.write(results["wrong"][-1], sys.stderr)
                del calls[name]
        seconds = seconds_per_call(calls, torch.cuda.synchronize, _SPAN)
        cell = dense.cell_of(case, _WORK * case.flops, seconds)
        results["cells"].append(cell)
        figures = ", ".join(f"{name} {tflops:.0f}" for name, tflops in cell["tflops"].items())
        tqdm.write(f"{case}: {figures}", sys.stderr)  # in case the run is interrupted
    return results


def _ours(kernels: list[str], case: Case, dout: Any, inputs: list[Any]) -> dict[str, Repeater]:
    q, k, v = inputs
    out, lse = numba_fa.attention(q, k, v, causal=case.causal, return_lse=True)
    return {
        _deterministic(kernel) if deterministic else kernel: repeater(
            numba_fa.attention_backward,
            *(dout, q, k, v, out, lse),
            causal=case.causal,
            deterministic=deterministic,
            config=numba_fa.KernelConfig(kernel),
        )
        for kernel in kernels
        for deterministic in (False, True)
    }


def _deterministic(kernel: str) -> str:
    return f"{kernel} deterministic"


def table(results: Results) -> list[str]:
    cells, columns = results["cells"], {}
    tflops = [cell["tflops"] for cell in cells]
    for kernel in results["kernels"]:
        name = _deterministic(kernel)
        columns[name] = Column([each.get(name) for each in tflops])
        columns[f"time / {kernel}'s"] = report.ratios(tflops, kernel, name)
    return [
        f"The backward pass alone, counted as {_WORK} times the forward pass's FLOPs.",
        *dense.speeds(results),
        "",
        "TFLOP/s with deterministic=True, and its time over the default's",
        "",
        *report.speed_table(dense.labels_of(cells), columns, ("geometric mean", "highest")),
        *dense.left_out(results),
    ]


def plot(results: Results, path: Path) -> None:
    legend = dense.legend_of(results)
    for kernel in results["kernels"]:
        label = f'"{kernel}", deterministic'
        legend[_deterministic(kernel)] = label, _DETERMINISTIC_COLOURS[kernel]
    dense.plot_cells(results, path, "Attention backward", legend)
