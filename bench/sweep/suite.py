"""Runs the sweep, and sums up its ratios."""

import sys
from argparse import Namespace
from collections import Counter
from statistics import geometric_mean

from .. import fa3, report
from ..compiling import compile_kernels, find_gpu, kernels_of
from ..report import Column, Results
from .calls import Call, draw_calls
from .contenders import OURS
from .inputs import learnt, random_arguments
from .trial import ALL, Outcome
from .worker import outcomes

_WORST = 20


def measure(options: Namespace) -> Results:
    calls, (device, gpu) = draw_calls(options.seed, options.count), find_gpu()
    if why_no_fa3 := fa3.why_missing():
        print(why_no_fa3)
    compile_kernels(
        kernel for x in calls for kernel in kernels_of(random_arguments(x, device), gpu, learnt(x))
    )
    rows, told = list[Results](), set[tuple[str, str]]()
    for outcome in outcomes(calls, device):
        for peer, why in sorted(outcome.refused.items() - told):
            print(
                f"{peer} refuses call {len(rows)}, and perhaps later ones: {why}", file=sys.stderr
            )
        told |= outcome.refused.items()
        rows.append(_row(len(rows), calls[len(rows)], outcome))
        print(_line(rows[-1]), flush=True)  # a run that is cut short still leaves its figures
    wrong = [text for row in rows for text in _failures(row, of_peers=False)]
    if len(rows) < len(calls):
        wrong.append(f"calls {len(rows)} to {len(calls) - 1} were not run, after too many crashes")
    return {"seed": options.seed, "calls": rows, "wrong": wrong, "why_no_fa3": why_no_fa3}


def _row(number: int, call: Call, outcome: Outcome) -> Results:
    times = outcome.microseconds
    peer = min(times.keys() - {OURS}, key=times.__getitem__, default=None)
    row = {"number": number, "call": str(call), "kinds": call.kinds, **outcome._asdict()}
    return row | {"peer": peer, "ratio": times[peer] / times[OURS] if peer else None}


def _line(row: Results) -> str:
    ratio = f"{row['ratio']:.2f} over {row['peer']}" if row["peer"] else "no ratio"
    times = [f"{name} {each:.1f} µs" for name, each in row["microseconds"].items()]
    failures = [f"{name} failed: {why}" for name, why in row["failed"].items()]
    return f"{row['number']:3} {ratio:19} | {row['call']} | {', '.join(times + failures)}"


def _failures(row: Results, of_peers: bool) -> list[str]:
    return [
        f"call {row['number']} ({row['call']}), {name}: {why}"
        for name, why in row["failed"].items()
        if (name not in (OURS, ALL)) == of_peers
    ]


def table(results: Results) -> list[str]:
    rows = results["calls"]
    rated = sorted((x for x in rows if x["peer"]), key=lambda x: x["ratio"])
    alone = [
        f"call {x['number']} ({x['call']})" for x in rows if x["microseconds"].keys() == {OURS}
    ]
    lines = [
        f"Seed {results['seed']}. Ratios are of numba_fa's speed over each call's fastest peer.",
        results["why_no_fa3"] or "FA3 is FlashAttention-3.",
    ]
    for heading, items in (
        ("No peer ran these, so they are in no mean:", alone),
        (
            "A peer failed, and was left out:",
            [x for y in rows for x in _failures(y, of_peers=True)],
        ),
        ("Wrong, and not timed:", results["wrong"]),
    ):
        lines += ["", heading, "", *(f"- {x}" for x in items)] if items else []
    if rated:
        lines += ["", "By kind:", "", *_by_kind(rated)]
        lines += ["", "The worst calls:", "", *_worst(rated[:_WORST])]
        lines += ["", *_summary(rated, len(rows))]
    return lines


def _by_kind(rated: list[Results]) -> list[str]:
    """`rated` starts with the lowest ratio, so the kinds come in the order of their worst calls."""
    kinds: dict[str, list[Results]] = {}
    for row in rated:
        for kind in row["kinds"]:
            kinds.setdefault(kind, []).append(row)
    labels: dict[str, list[object]] = {
        "kind": list(kinds),
        "calls": [len(x) for x in kinds.values()],
        "worst call": [x[0]["number"] for x in kinds.values()],
    }
    columns = {
        "geometric mean": Column([_mean(x) for x in kinds.values()], ".2f"),
        "lowest": Column([x[0]["ratio"] for x in kinds.values()], ".2f"),
    }
    return report.speed_table(labels, columns, summaries=())


def _worst(rows: list[Results]) -> list[str]:
    labels = {key: [x[key] for x in rows] for key in ("number", "call", "peer")}
    columns = {
        f"{OURS}, µs": Column([x["microseconds"][OURS] for x in rows], ".1f"),
        "peer, µs": Column([x["microseconds"][x["peer"]] for x in rows], ".1f"),
        "ratio": Column([x["ratio"] for x in rows], ".2f"),
    }
    return report.speed_table(labels, columns, summaries=())


def _summary(rated: list[Results], count: int) -> list[str]:
    ran = Counter(name for x in rated for name in x["microseconds"] if name != OURS)
    won = Counter(x["peer"] for x in rated)
    shares = ", ".join(f"{name} on {won[name]} of {n}" for name, n in ran.items())
    return [
        f"The fastest peer, among the calls that it ran: {shares}.",
        f"{len(rated)} of {count} calls have a ratio: geometric mean {_mean(rated):.3f}, "
        f"lowest {rated[0]['ratio']:.3f}.",
    ]


def _mean(rows: list[Results]) -> float:
    return geometric_mean(x["ratio"] for x in rows)
