"""Compiles all cases at once, each in a worker, and then times them in turn."""

import multiprocessing
import os
import tempfile
import time
from argparse import Namespace
from concurrent.futures import Executor, Future, ProcessPoolExecutor, wait
from contextlib import ExitStack
from fnmatch import fnmatchcase

from .. import report
from ..report import Column, Results
from . import worker
from .cases import FLEX_CASES
from .worker import DIRECTIONS, OURS, PEER, Row


def measure(options: Namespace) -> Results:
    names = [x for x in FLEX_CASES if any(fnmatchcase(x, y) for y in options.cases)]
    threads = min(max(2 * len(os.sched_getaffinity(0)) // len(names), 2), 16)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    rows, start = dict[str, dict[str, Row]](), time.monotonic()

    def say(text: str) -> None:
        print(f"[{time.monotonic() - start:3.0f} s] {text}", flush=True)

    with ExitStack() as stack:
        lock = stack.enter_context(tempfile.NamedTemporaryFile()).name
        workers = {name: new_worker() for name in names}
        for process in workers.values():
            stack.callback(process.shutdown, wait=False)  # each takes seconds to end
        compiling = {
            workers[x].submit(worker.prepare, FLEX_CASES[x], options.dtype, lock): x for x in names
        }
        wait(compiling)  # compilers that take all cores would slow the timed calls
        for compiled, name in compiling.items():
            rows[name] = {}
            for direction in DIRECTIONS:
                row = rows[name][direction] = _run(workers[name], compiled, direction)
                say(f"{name}, {direction}: {_describe(row)}")
    wrong = [
        f"{name}, {direction}: {_describe(row)}"
        for name in names
        for direction, row in rows[name].items()
        if OURS not in row.get("seconds", ())
    ]
    return {"rows": rows, "wrong": wrong}


def new_worker() -> Executor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _run(process: Executor, compiled: Future[None], direction: str) -> Row:
    try:
        compiled.result()
        return process.submit(worker.run, direction).result()
    except Exception as error:  # even a crash loses only this case
        return {"failures": {"the worker": worker.describe(error)}}


def _describe(row: Row) -> str:
    seconds = row.get("seconds", {})
    parts = [
        f"{name} {each * 1e6:.0f} µs (host {row['host'][name] * 1e6:.0f})"
        for name, each in seconds.items()
    ]
    if len(seconds) == 2:
        parts.append(f"{seconds[PEER] / seconds[OURS]:.2f} times as fast")
    if "wrong" in row:
        parts.append(f"the results differ by {', '.join(f'{x:.3f}' for x in row['wrong'])}")
    return "; ".join([*parts, *(f"{name} failed with {x}" for name, x in row["failures"].items())])


def table(results: Results) -> list[str]:
    lines = [
        f"{PEER} is compiled FlexAttention, in {results['dtype']}. A block is 128 queries by 128 "
        "keys of one head, of which some are visible."
    ]
    for sizes, is_tuned in dict.fromkeys(FLEX_CASES[x][1:] for x in results["rows"]):
        cases = {x: y for x, y in results["rows"].items() if FLEX_CASES[x][1:] == (sizes, is_tuned)}
        lines += [
            "",
            f"Batch {sizes.batch}, seq {sizes.seq} and {sizes.heads} heads of {sizes.head_dim}, "
            f"{'with' if is_tuned else 'without'} max-autotune:",
        ]
        for direction in DIRECTIONS:
            columns = _columns([x[direction] for x in cases.values()])
            lines += ["", *report.speed_table({direction: list(cases)}, columns)]
    for name, rows in results["rows"].items():
        failed = [x for x in DIRECTIONS if len(rows[x].get("seconds", ())) < 2]
        lines += [f"\nNot compared: {name}, {x}: {_describe(rows[x])}" for x in failed]
    return lines


def _columns(rows: list[Row]) -> dict[str, Column]:
    times = [row.get("seconds", {}) for row in rows]
    columns = {
        f"{name}, µs": Column([x[name] * 1e6 if name in x else None for x in times])
        for name in (OURS, PEER)
    }
    columns[f"{OURS} / {PEER}"] = report.ratios(times, PEER, OURS)
    pairs = zip(times, rows, strict=True)
    each = [x[OURS] * 1e9 / row["blocks"] if OURS in x else None for x, row in pairs]
    return columns | {f"{OURS}, ns per block": Column(each, ".1f")}
