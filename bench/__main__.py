"""Check numba_fa, time it beside its peers, and write the results to a folder."""

import argparse
import json
import time
from fnmatch import fnmatchcase
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numba_fa

from . import fa3
from .cases import BACKWARD_SUITES, SUITES
from .elements.cases import CASES
from .flex.cases import FLEX_CASES
from .serving.cases import STEPS

# Each suite's module, and the options that it takes. A module has measure(options),
# table(results) and, if its results have cells, plot(results, path).
_SUITES = {
    **dict.fromkeys(SUITES, ("dense", ("dtype", "kernels", "peers"))),
    **dict.fromkeys(BACKWARD_SUITES, ("backward", ("dtype", "kernels", "peers"))),
    "large-scores": ("large_scores", ("kernels",)),
    "typical-errors": ("typical_errors", ("kernels", "activations")),
    "memory": ("memory", ("dtype",)),
    "decode": ("decode", ("dtype",)),
    "serving": ("serving.suite", ("cases",)),
    "sweep": ("sweep.suite", ("seed", "count")),
    "elements": ("elements.suite", ("cases",)),
    "variants": ("variants", ("dtype",)),
    "flex": ("flex.suite", ("dtype", "cases")),
    "ring": ("ring", ("dtype",)),
    "varlen": ("varlen", ("dtype",)),
    "llama": ("llama", ()),
    "host": ("host", ("kernels", "parts")),
    "soak": ("soak", ("dtype",)),
}
_CASE_NAMES = {"serving": [*STEPS], "elements": [x.name for x in CASES], "flex": [*FLEX_CASES]}
_HOST_PARTS = ["first", "calls", "generate"]
_PEERS = ["FA2", "cuDNN", fa3.NAME]


def main() -> None:
    options = _parse_options()
    if missing := [name for name in ("torch", "matplotlib", "tqdm") if not find_spec(name)]:
        raise SystemExit(f'The benchmark needs {", ".join(missing)}: pip install ".[bench]"')
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("The benchmark needs a GPU, and PyTorch finds none.")
    module, taken = _SUITES[options.suite]
    suite = import_module(f".{module}", __package__)

    hopper = torch.cuda.get_device_capability() == (9, 0)
    kernels = ["wgmma", "mma"] if hopper else ["mma"]
    defaults: dict[str, object] = {"dtype": "bfloat16", "kernels": kernels, "peers": _PEERS}
    defaults |= {"parts": _HOST_PARTS, "cases": ["*"], "seed": 0, "count": 200}
    defaults["activations"] = []
    for name in taken:
        setattr(options, name, getattr(options, name) or defaults[name])
    why_no_fa3 = fa3.why_missing() if fa3.NAME in (options.peers or ()) else None
    if why_no_fa3:
        print(why_no_fa3)
        options.peers = [name for name in options.peers if name != fa3.NAME]
    options.output.mkdir(parents=True)
    cudnn = torch.backends.cudnn.version()
    results = {
        "gpu": torch.cuda.get_device_name(),
        "versions": f"numba_fa {numba_fa.__version__}, PyTorch {torch.__version__}, cuDNN {cudnn}",
        **{name: getattr(options, name) for name in ("suite", "dtype", "kernels", "peers")},
        "why_no_fa3": why_no_fa3,
        "host": {},
        "cells": [],
        "wrong": [],
        **suite.measure(options),
    }
    (options.output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    text = "\n".join([f"{results['gpu']}; {results['versions']}", "", *suite.table(results), ""])
    (options.output / "table.md").write_text(text)
    if results["cells"]:
        suite.plot(results, options.output / "plot.png")
    print(f"{text}\nWritten to {options.output}")
    if results["wrong"]:
        raise SystemExit("Some results were wrong, and were not timed. The table lists them.")


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "suite",
        nargs="?",
        choices=list(_SUITES),
        default="grid",
        help="the standard grid (default), shapes of real models, peaked scores, the backward pass "
        "on the grid or on real models, the memory of training, decoding from a KV cache, "
        "a server's steps, random calls beside the fastest peer of each, float32, fp8 and wide "
        "heads, masks and score modifications, the same through flex_attention with the backward "
        "pass, one rank of a ring, packed "
        "sequences of mixed lengths, a Llama model in transformers, the costs besides the kernel, "
        "memory over 100,000 calls, or the errors on ordinary data and at large scores",
    )
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], help="default: bfloat16")
    parser.add_argument(
        "--kernels",
        nargs="+",
        choices=["wgmma", "mma", "simple"],
        help="default: the tensor-core kernels that the GPU runs",
    )
    parser.add_argument(
        "--peers", nargs="+", choices=_PEERS, help="default: all that are installed"
    )
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=_HOST_PARTS,
        help="of the host suite: the first calls of a process, host time per call, or generate on "
        "the Llama model; default: all",
    )
    parser.add_argument(
        "--cases",
        nargs="+",
        metavar="NAME",
        help="of the serving, elements or flex suite, by name or by a pattern such as 'mixed-*'; "
        "default: all",
    )
    parser.add_argument(
        "--activations",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="more inputs for typical-errors: .npz files with q, k, v, causal and scale",
    )
    parser.add_argument("--seed", type=int, help="of the sweep's calls; default: 0")
    parser.add_argument("--count", type=int, help="of the sweep's calls; default: 200")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("bench-results", time.strftime("%Y%m%d-%H%M%S")),
        help="a folder that does not exist yet",
    )
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists; name a new folder")
    _, taken = _SUITES[options.suite]
    for name in ("dtype", "kernels", "peers", "parts", "cases", "seed", "count", "activations"):
        if getattr(options, name) is not None and name not in taken:
            parser.error(f"the {options.suite} suite does not take --{name}")
    if options.count is not None and options.count < 1:
        parser.error(f"--count is {options.count}; use 1 or more")
    names = _CASE_NAMES.get(options.suite, [])
    for pattern in options.cases or ():
        if not any(fnmatchcase(name, pattern) for name in names):
            parser.error(f"no case matches {pattern!r}; the cases are {', '.join(names)}")
    return options


if __name__ == "__main__":
    main()
