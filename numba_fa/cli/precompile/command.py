"""Fill the cache with the kernels that some kinds of call will need. Needs no GPU."""

import argparse
import re
import stat
from itertools import product
from typing import Any

from ...compiler.cubin_cache import cache_folder
from ...compiler.cubins import KernelSpec
from ...plan.checks import MAX_HEAD_DIM, MAX_HEAD_DIM_V
from ...plan.families import FAMILIES
from ...runtime.availability import why_no_gpu
from ...spec.element import ITEM_BYTES
from ...spec.gpu import ARCHITECTURES, Gpu
from . import features as feature_names
from .features import FeatureSet
from .filling import fill, is_cached
from .labels import label
from .planning import MOST_QUERIES, kernels_for
from .workload import CACHED_FORMS, FORMS, TRAINED_FORMS, Workload, lacking

_DEFAULTS: dict[str, Any] = {
    "dtype": ["float16", "bfloat16"],
    "head_dim": ["64", "128"],
    "form": ["dense"],
    "features": [feature_names.NO_FEATURES, "causal"],
    "kernel": ["auto"],
}


def add_options(parser: argparse.ArgumentParser) -> None:
    def add_list(name: str, meaning: str, default: str = "", **more: Any) -> None:
        meaning += f" (default: {default or ' '.join(_DEFAULTS[name])})"
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, nargs="+", action="extend", help=meaning, **more)

    def add_flag(flag: str, meaning: str) -> None:
        parser.add_argument(flag, action="store_true", help=meaning)

    parser.epilog = "It compiles for every combination of the values given."
    add_list("arch", ", ".join(ARCHITECTURES), "those of the GPUs here")
    add_list("dtype", "%(choices)s", choices=list(ITEM_BYTES), metavar="DTYPE")
    add_list("head_dim", "such as 128, or 192:128 where V's is 128", metavar="N[:N]")
    add_list("form", "%(choices)s", choices=FORMS, metavar="FORM")
    add_list(
        "features",
        f"each what one call uses, joined by commas: {', '.join(feature_names.NAMES)}. "
        "Those from bias on may name their dtype, as in sinks:float32",
        metavar="SET",
    )
    add_flag("--causal", "add causal to every SET")
    add_flag("--append", "kvcache and paged calls may bring new keys")
    add_flag("--packed", "kvcache and paged calls have cu_seqlens_q")
    add_flag("--backward", "dense and varlen calls get a backward pass")
    add_flag("--deterministic", "of the backward pass, only what deterministic=True needs")
    add_list("queries", "only these lengths of q", "all", type=int, metavar="N")
    add_list("kernel", "%(choices)s", choices=["auto", *reversed(FAMILIES)], metavar="KERNEL")
    parser.add_argument(
        "-j", "--jobs", type=int, metavar="N", help="processes (default: one a core, up to 16)"
    )
    add_flag("--dry-run", "list the kernels and whether each is cached, and compile none")


def run(*, arch: list[str] | None, jobs: int | None, dry_run: bool, **options: Any) -> int:
    if jobs is not None and jobs < 1:
        raise ValueError(f"--jobs is {jobs}; use 1 or more")
    given = {name: value for name, value in options.items() if value is not None}
    workloads = _workloads(**_DEFAULTS | given)
    gpus = [_named_gpu(name) for name in arch] if arch else _gpus_here()
    planned = (x for gpu in gpus for workload in workloads for x in _plan(workload, gpu))
    cached = {spec: is_cached(spec) for spec in dict.fromkeys(planned)}

    missing = [spec for spec, is_there in cached.items() if not is_there]
    if dry_run:
        for spec, is_there in cached.items():
            print(f"{'cached ' if is_there else 'missing'}  {label(spec)}")
    print(f"Kernels: {len(cached)}, of which {cache_folder()} lacks {len(missing)}.", flush=True)
    if not dry_run:
        _compile(missing, jobs)
    return 0


def _plan(workload: Workload, gpu: Gpu) -> list[KernelSpec]:
    try:
        return kernels_for(workload, gpu)
    except (
        TypeError,
        ValueError,
    ) as error:  # its advice is about a config, which this command does not take
        reason = str(error).removeprefix("config: ").partition("; use ")[0]
        options = {
            "arch": gpu.architecture,
            "dtype": workload.dtype,
            "head-dim": ":".join(map(str, dict.fromkeys(workload.head_dims))),
            "form": workload.form,
            "features": workload.features,
            "kernel": workload.kernel or "auto",
        }
        words = " ".join(f"--{name} {value}" for name, value in options.items())
        raise ValueError(
            f"cannot compile for {words}: {reason}; change one of these options"
        ) from error


def _compile(specs: list[KernelSpec], jobs: int | None) -> None:
    total = str(len(specs))
    for number, spec in enumerate(fill(specs, jobs), 1):
        print(f"[{number:>{len(total)}}/{total}]  {label(spec)}", flush=True)
    if not cache_folder().stat().st_mode & stat.S_IXOTH:
        print(
            "The folder is private. For other users, set NUMBA_FA_CACHE_DIR to one they can read."
        )


def _workloads(
    *,
    dtype: list[str],
    head_dim: list[str],
    form: list[str],
    features: list[str],
    kernel: list[str],
    causal: bool,
    append: bool,
    packed: bool,
    backward: bool,
    deterministic: bool,
    queries: list[int] | None = None,
) -> list[Workload]:
    if (append or packed) and not set(form) & set(CACHED_FORMS):
        raise ValueError(
            f"--{'append' if append else 'packed'} needs a cache; add --form kvcache or paged"
        )
    if backward and not set(form) & set(TRAINED_FORMS):
        raise ValueError("a cache has no backward pass; add dense or varlen to --form")
    if deterministic and not backward:
        raise ValueError("--deterministic is for the backward pass; add --backward")
    if queries and not 1 <= min(queries) <= max(queries) <= MOST_QUERIES:
        raise ValueError(f"--queries is {' '.join(map(str, queries))}; use 1 to {MOST_QUERIES}")
    head_dims = [_parse_head_dims(text) for text in head_dim]
    calls = _possible_calls(form, [FeatureSet.parse(text, causal) for text in features])
    kernels = [None if name == "auto" else name for name in kernel]
    return [
        Workload(
            each_dtype,
            dims,
            *call,
            name,
            append,
            packed,
            backward,
            deterministic,
            (*(queries or ()),),
        )
        for each_dtype, dims, call, name in product(dtype, head_dims, calls, kernels)
    ]


def _possible_calls(forms: list[str], sets: list[FeatureSet]) -> list[tuple[str, FeatureSet]]:
    """Return the pairs that exist, and print the others. Refuse a form or set that is in none."""
    calls = list(dict.fromkeys(product(forms, sets)))
    possible = [call for call in calls if not lacking(*call)]
    used = {part for call in possible for part in call}
    for form, features in calls:
        if names := lacking(form, features):
            reason = f"--form {form} has no {' and no '.join(names)}"
            if not {form, features} <= used:
                raise ValueError(f"{reason}, and --features has {features}; change one of them")
            print(f"Left out {form} with {features}: {reason}.")
    return possible


def _parse_head_dims(text: str) -> tuple[int, int]:
    if match := re.fullmatch("([0-9]+)(?::([0-9]+))?", text):
        dims = int(match[1]), int(match[2] or match[1])
        if 1 <= dims[0] <= MAX_HEAD_DIM and 1 <= dims[1] <= MAX_HEAD_DIM_V:
            return dims
    raise ValueError(
        f"--head-dim has {text!r}; use 1 to {MAX_HEAD_DIM_V}, or Q's and V's as in 192:128, where "
        f"Q's may reach {MAX_HEAD_DIM}"
    )


def _named_gpu(name: str) -> Gpu:
    """Return the GPU that "sm_90", "90" or "9.0" names."""
    if gpu := ARCHITECTURES.get(re.sub(r"^(\d+)\.?(\d)$", r"sm_\1\2", name)):
        return gpu
    raise ValueError(f"--arch has {name!r}; use {', '.join(ARCHITECTURES)}")


def _gpus_here() -> list[Gpu]:
    if reason := why_no_gpu():
        raise RuntimeError(
            f"pass --arch with any of {', '.join(ARCHITECTURES)}. There is no GPU to take it from: "
            f"{reason}"
        )
    from ...runtime.driver import describe_device, device_count

    return [describe_device(device) for device in range(device_count())]
