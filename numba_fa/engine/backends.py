"""Chooses whether a call runs on a GPU or in the simulator."""

import math
import traceback
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..language.declarations import EDITED_FILES
from ..plan.families import FAMILIES
from ..plan.forward import choose_config
from ..runtime.availability import require_gpu, why_simulate
from ..simulator import launcher as simulator
from ..simulator.settings import current as simulation_settings
from ..spec.call import Spec
from ..spec.kernel_config import switches_of
from ..spec.layout import HOST
from ..spec.specialisation import CELL_TOKENS, round_up

FALLBACK = "fallback"
"""This back end is the simulator, when "auto" had no other choice."""

_FALLBACK_ELEMENTS = 2**24  # for work that has no products, about two minutes of one core
_BACKWARD_COST = 4  # in forward passes

_API = Path(__file__).parents[1] / "api"
_warned: list[bool] = []


def choose_backend(backend: str, device: int, stream: Any) -> tuple[str, int]:
    """Return "cuda", "simulator" or `FALLBACK`, and the device that the kernels run on."""
    if EDITED_FILES and backend == "cuda":
        raise ValueError('backend is "cuda", but learn.edited is for the simulator; leave it out')
    if backend == "auto" and (EDITED_FILES or simulation_settings.get().profiler):
        backend = "simulator"
    if device != HOST:
        return ("simulator" if backend == "simulator" else "cuda"), device

    if backend == "auto":
        backend = FALLBACK if why_simulate() else "cuda"
    if backend == "cuda":
        require_gpu()
        from ..runtime.driver import current_device

        return backend, current_device()
    if stream is not None:
        raise ValueError(
            "stream was given, but the simulator runs host arrays on none; leave it out"
        )
    return backend, HOST


def for_fallback(spec: Spec) -> Spec:
    """Choose "simple" for float32, on which the simulator finishes a small call far sooner."""
    is_open = spec.config.kernel is None and not switches_of(spec.config)
    if spec.splits_operands and is_open:
        return replace(spec, config=replace(spec.config, kernel="simple"))
    return spec


def warn_of_fallback() -> None:
    """Warn once in a process, at the caller's line."""
    if not _warned:
        _warned.append(True)
        files = [frame.filename for frame in reversed(traceback.extract_stack())]
        depth = max((i for i, file in enumerate(files) if Path(file).parent == _API), default=0)
        warnings.warn(
            "numba_fa is running in its CPU simulator, which is very slow, because "
            f'{why_simulate()}. Pass backend="simulator" to ask for that.',
            RuntimeWarning,
            stacklevel=depth + 2,
        )


def check_fallback_size(call: Any) -> None:
    """Refuse a checked call that the simulator would take more than about two minutes over."""
    operation, limit, unit = call.spec.operation, _FALLBACK_ELEMENTS, ""
    if operation == "merge":
        size = len(call.spec.inputs) // 2 * call.layout("out").size
        work = f"outs has {size:,} elements"
    elif operation == "summary":
        size = math.prod(call.layout("summary").shape[:3]) * CELL_TOKENS * call.keys
        work = f"the mask has {size:,} elements"
    else:
        config, _ = choose_config(call, simulator.SIMULATED_GPU)
        family, (entries, tokens, heads, _) = FAMILIES[config.kernel], call.q.layout.shape
        packed = call.group if config.packs_heads else 1
        rows = entries * heads // packed * round_up(tokens * packed, config.block_q)
        size = rows * round_up(max(call.readable_keys, 1), config.block_k)  # in whole tiles
        size *= max(config.head_dim + config.head_dim_v, family.least_work_per_score)
        size *= config.term_products if family.is_fast else 1
        size *= _BACKWARD_COST if operation == "backward" else 1
        q, k = (f"{name} is {call.layout(name).shape}" for name in call.spec.qkv[:2])
        work, limit = f"{q} and {k}: {size:,} multiply-adds", family.simulated_work
        unit = f" in {config.dtype}"
    if size > limit:
        raise ValueError(
            f'{work}, and backend="auto" simulates at most {limit:,}{unit}. It would use the '
            f"simulator because {why_simulate()}. Use smaller arrays or a GPU, or pass "
            'backend="simulator" and wait.'
        )
