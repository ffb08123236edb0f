"""Check numba_fa, time it beside FlashAttention-2 and cuDNN, and write the results to a folder."""

import argparse
import json
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numba_fa
from numba_fa._timing import seconds_per_call

from . import report
from .cases import SUITES


def main() -> None:
    options = _parse_options()
    if missing := [name for name in ("torch", "matplotlib", "tqdm") if not find_spec(name)]:
        raise SystemExit(f'The benchmark needs {", ".join(missing)}: pip install ".[bench]"')
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("The benchmark needs a GPU, and PyTorch finds none.")
    from . import host

    hopper = torch.cuda.get_device_capability() == (9, 0)
    options.kernels = options.kernels or (["wgmma", "mma"] if hopper else ["mma"])
    options.output.mkdir(parents=True)
    cudnn = torch.backends.cudnn.version()
    results = {
        "gpu": torch.cuda.get_device_name(),
        "versions": f"numba_fa {numba_fa.__version__}, PyTorch {torch.__version__}, cuDNN {cudnn}",
        **{name: getattr(options, name) for name in ("suite", "dtype", "kernels", "peers")},
        "host": {name: host.measure(name) for name in options.kernels if options.suite == "host"},
        "cells": [] if options.suite == "host" else _time_cases(options),
    }
    text = report.table(results)
    (options.output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (options.output / "table.md").write_text(text)
    if results["cells"]:
        report.plot(results, options.output / "plot.png")
    print(f"{text}\nWritten to {options.output}")


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "suite",
        nargs="?",
        choices=[*SUITES, "host"],
        default="grid",
        help="the standard grid (default), shapes of real models, peaked scores, "
        "or the costs besides the kernel",
    )
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], help="default: bfloat16")
    parser.add_argument(
        "--kernels",
        nargs="+",
        choices=["wgmma", "mma", "simple"],
        help="default: the tensor-core kernels that the GPU runs",
    )
    parser.add_argument("--peers", nargs="+", choices=["FA2", "cuDNN"], help="default: both")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("bench-results", time.strftime("%Y%m%d-%H%M%S")),
        help="a folder that does not exist yet",
    )
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists; name a new folder")
    if options.suite == "host" and (options.dtype or options.peers):
        parser.error("the host suite takes neither --dtype nor --peers")
    if options.suite != "host":
        options.dtype, options.peers = (
            options.dtype or "bfloat16",
            options.peers or ["FA2", "cuDNN"],
        )
    return options


def _time_cases(options: argparse.Namespace) -> list[dict[str, Any]]:
    import torch
    from tqdm import tqdm

    from .contenders import check, random_inputs, repeater

    cells = []
    for case in tqdm(SUITES[options.suite], unit="case"):
        inputs = random_inputs(case, options.dtype)
        calls = {name: repeater(name, case, inputs) for name in [*options.kernels, *options.peers]}
        for name, repeat in calls.items():
            check(name, case, inputs, repeat(1))
        seconds = seconds_per_call(calls, torch.cuda.synchronize)
        tflops = {name: case.flops / each / 1e12 for name, each in seconds.items()}
        cells.append(case._asdict() | {"tflops": tflops})
    return cells


if __name__ == "__main__":
    main()
