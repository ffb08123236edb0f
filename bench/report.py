"""Results as a table and as a plot."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

Results = dict[str, Any]
"""What results.json holds. Each of its "cells" is a case's fields and "tflops" by contender."""

_COLOURS = {"wgmma": "#1b5e9e", "mma": "#6baed6", "simple": "#c6dbef", "cuDNN": "#e08214"}


def table(results: Results) -> str:
    lines = [f"{results['gpu']}; {results['versions']}", ""]
    if results["cells"]:
        lines += [
            f"TFLOP/s in {results['dtype']}, and their ratios",
            "",
            *_speed_table(results),
            "",
        ]
    for kernel, figures in results["host"].items():
        rows = [[name, f"{value:.3g}"] for name, value in figures.items()]
        lines += [*_markdown([f'"{kernel}"', ""], rows), ""]
    return "\n".join(lines)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    panels: dict[str, list[Any]] = {}
    for cell in sorted(results["cells"], key=lambda cell: cell["causal"]):
        width = f"head_dim {cell['head_dim']}, " if results["suite"] != "models" else ""
        panels.setdefault(width + ("causal" if cell["causal"] else "not causal"), []).append(cell)

    figure = Figure(figsize=(12, 6.5), layout="constrained")
    all_axes = figure.subplots(2, len(panels) // 2, sharey=True, squeeze=False)
    names = [*results["peers"], *results["kernels"]]
    for axes, (title, cells) in zip(all_axes.flat, panels.items(), strict=True):
        for i, name in enumerate(names):
            places = [j + (i + 0.5) * 0.84 / len(names) - 0.42 for j in range(len(cells))]
            label = name if name in results["peers"] else f'numba_fa "{name}"'
            heights = [cell["tflops"][name] for cell in cells]
            colour = _COLOURS.get(name, "#999999")
            bars = axes.bar(places, heights, 0.84 / len(names), label=label, color=colour)
            axes.bar_label(bars, fmt="%.0f", fontsize=6.5)
        axes.set_xticks(range(len(cells)), [cell["seq"] for cell in cells])
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("tokens per sequence", fontsize=10)
    figure.supylabel("TFLOP/s", fontsize=10)
    title = f"Attention forward: {results['gpu']}, {results['dtype']}"
    handles, labels = all_axes[0, 0].get_legend_handles_labels()
    figure.legend(
        handles, labels, loc="outside upper center", ncols=len(names), title=title, frameon=False
    )
    figure.savefig(path, dpi=110)


def _speed_table(results: Results) -> list[str]:
    cells, names = results["cells"], [*results["kernels"], *results["peers"]]
    ratios = {
        f"{kernel} / {peer}": [cell["tflops"][kernel] / cell["tflops"][peer] for cell in cells]
        for kernel in results["kernels"]
        for peer in results["peers"]
    }
    rows = [
        [str(cell[key]) for key in ("head_dim", "seq", "batch")]
        + [f"{cell['heads']}:{cell['kv_heads']}", "yes" if cell["causal"] else "no"]
        + [f"{cell['tflops'][name]:.0f}" for name in names]
        + [f"{column[i]:.2f}" for column in ratios.values()]
        for i, cell in enumerate(cells)
    ]
    summaries: dict[str, Any] = {"geometric mean": geometric_mean, "lowest": min}
    for title, summary in summaries.items():
        speeds = [f"{summary([cell['tflops'][name] for cell in cells]):.0f}" for name in names]
        rows.append([title, *[""] * 4, *speeds, *(f"{summary(x):.3f}" for x in ratios.values())])
    return _markdown(["head_dim", "seq", "batch", "heads", "causal", *names, *ratios], rows)


def _markdown(header: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * (width - 1) + ":" for width in widths]
    return [
        "| " + " | ".join(text.rjust(width) for text, width in zip(row, widths, strict=True)) + " |"
        for row in (header, rule, *rows)
    ]
