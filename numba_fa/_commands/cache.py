"""Show what the cache holds, or clear it."""

import argparse
from collections import defaultdict

from ..runtime import _cache, _winners
from ..runtime._cache import File


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--clear",
        nargs="?",
        const="kernels",
        action="append",
        choices=["kernels", "autotune", "all"],
        help="remove the compiled kernels (the default), autotune's results, or both",
    )


def run(*, clear: list[str] | None) -> int:
    _show("Folder", str(_cache.cache_folder()))
    if {"kernels", "all"} & set(clear or ()):
        _show("Removed kernels", _amount(_cache.clear()))
    if {"autotune", "all"} & set(clear or ()):
        _show("Removed autotune results", _amount(_winners.clear()))

    entries, by_architecture = _cache.entries(), defaultdict(list)
    for entry in entries:
        by_architecture[_cache.architecture_of(entry)].append(entry)
    _show("Kernels", _amount(entries))
    for architecture in sorted(by_architecture, key=lambda name: (len(name), name)):
        _show(f"  {architecture}", _amount(by_architecture[architecture]))
    _show("Autotune results", _amount(_winners.saved()))
    return 0


def _show(label: str, value: str) -> None:
    print(f"{label:<26}{value}")


def _amount(files: list[File]) -> str:
    kilobytes = -(-sum(file.size for file in files) // 1024)
    return f"{len(files)} ({kilobytes:,} KB)" if files else "0"
