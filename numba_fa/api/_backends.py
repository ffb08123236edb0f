"""Chooses where a request runs, and makes a job of it there."""

import warnings
from functools import cache
from typing import Any

from ..arrays._layout import HOST, Layout
from ..arrays._library import Job
from ..config._specialisation import round_up
from ..language.declarations import EDITED_FILES
from ..runtime import _cache  # noqa: F401 - it notes the sources as they are at import
from ..runtime._tools import require_gpu, why_simulate
from ..simulator._settings import current as simulation_settings
from ._forward import Forward, plan_forward
from ._request import Request

FALLBACK = "fallback"
"""The simulator, when "auto" had no other choice."""

# Multiply-adds, counting whole tiles: about two minutes of one core.
_FALLBACK_LIMITS = {"simple": 2**24, "mma": 2**28, "wgmma": 2**28}


def choose_backend(backend: Any, device: int, stream: Any) -> tuple[str, int]:
    """One of "cuda", "simulator" and `FALLBACK`, and the device that the kernels run on."""
    if backend not in ("auto", "cuda", "simulator"):
        raise ValueError(f'backend is {backend!r}; use "auto", "cuda" or "simulator"')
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
        from ..runtime._driver import current_device

        return backend, current_device()
    if stream is not None:
        raise ValueError(
            "stream was given, but the simulator runs host arrays on none; leave it out"
        )
    return backend, HOST


def make_job(request: Request, out_is_new: bool, backend: str, device: int) -> Job:
    results = request.layouts[3 if out_is_new else 4 :]
    if backend == "cuda":
        return _gpu_job(request, results, device)

    from ..simulator._backend import SIMULATED_GPU, prepare

    forward = plan_forward(request, SIMULATED_GPU)
    if backend == FALLBACK:
        _check_fallback_size(request, forward)
    run = prepare(forward.work)
    if device != HOST:
        require_gpu()
        from ..arrays._transfer import via_host

        run = via_host(run, device, (*request.layouts, *forward.scratch))
    return Job((*results, *forward.scratch), run)


@cache
def warn_of_fallback_once() -> None:
    warnings.warn(
        f"numba_fa is running in its CPU simulator, which is very slow, because {why_simulate()}. "
        'Pass backend="simulator" to ask for that.',
        RuntimeWarning,
        stacklevel=3,
    )


def _gpu_job(request: Request, results: tuple[Layout, ...], device: int) -> Job:
    require_gpu()
    from ..arrays._transfer import via_gpu
    from ..runtime._backend import prepare
    from ..runtime._driver import describe_device

    gpu = describe_device(device)
    if request.q.device == HOST:
        forward = plan_forward(request.contiguous_on(device), gpu)
        run = prepare(forward.work, device)
        return Job(results, via_gpu(run, device, request.layouts, forward.scratch))
    forward = plan_forward(request, gpu)
    return Job((*results, *forward.scratch), prepare(forward.work, device))


def _check_fallback_size(request: Request, forward: Forward) -> None:
    config = forward.config
    batch, queries, heads, _ = request.in_bshd_order(request.q).shape
    keys = max(request.in_bshd_order(request.k).shape[1], 1)
    scores = batch * heads * round_up(queries, config.block_q) * round_up(keys, config.block_k)
    # However narrow the heads, each score costs its softmax.
    size = scores * max(
        config.head_dim + config.head_dim_v, 32 if config.kernel == "simple" else 128
    )
    limit = _FALLBACK_LIMITS[config.kernel]
    if size > limit:
        raise ValueError(
            f"q is {request.q.shape} and k is {request.k.shape}: {size:,} multiply-adds, and "
            f'backend="auto" simulates at most {limit:,} in {config.dtype}. It would use the '
            f"simulator because {why_simulate()}. Use smaller arrays or a GPU, "
            'or pass backend="simulator" and wait.'
        )
