"""`numba_fa.autotune`."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from ..arrays.operands import Operands
from ..compiler.cubins import KernelSpec, compile_all
from ..compiler.toolchain import INSTALL_HINT
from ..engine import autotune_cache
from ..engine.call import make_call
from ..engine.timing import Repeater, repeat, seconds_per_call
from ..frameworks.torch import detached
from ..plan.buffers import SizedCall
from ..plan.families import FAMILIES
from ..plan.forward import choose_config, with_v_in_k
from ..plan.operations import check_call
from ..plan.search import Complete, neighbours, tilings
from ..runtime.availability import require_gpu
from ..spec.gpu import Gpu
from ..spec.kernel_config import KernelConfig, given_fields
from ..spec.layout import HOST, layout_of
from ..spec.specialisation import Specialisation
from .attention import attention
from .keywords import Keywords, add_keywords

_QUICK_SECONDS = 0.02
_FINALISTS = 3
_LEAST_GAIN = 1.01  # less is noise
_MOST_SWITCH_CHANGES = 3

Fastest = Callable[[list[Specialisation]], Specialisation]


def autotune(
    q: Any,
    k: Any,
    v: Any,
    *,
    config: KernelConfig | None = None,
    refresh: bool = False,
    progress: bool = True,
    **features: Unpack[Keywords],
) -> KernelConfig:
    """The fastest config for `attention` with these arguments. Pass it there as `config`.

    The result is remembered on disk for this GPU and problems like this one, so only the first
    call searches. That compiles and times some dozens of kernels, and waits for the GPU.

    Args:
        q, k, v: As for `attention`, and on a GPU.
        config: Fields that are set stay fixed, and the others are searched.
        refresh: Search even if a result is remembered.
        progress: Show a progress bar on standard error.
        features: The keywords of `attention` from `scale` to `precision`.
    """
    for name, flag in ("refresh", refresh), ("progress", progress):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} is {flag!r}; use True or False")
    q, k, v = map(detached, (q, k, v))
    tensors, options = {"q": q, "k": k, "v": v}, {"config": config}
    add_keywords(tensors, options, features)
    spec, tensors, scalars = make_call("forward", tensors, options)
    operands = Operands(tensors, None)
    layouts = list(map(layout_of, operands.descriptions))
    spec = with_v_in_k(spec, layouts) if operands.is_aliased else spec
    call, device = check_call(spec, scalars, layouts), layouts[0].device
    if device == HOST:
        raise TypeError("q is on the host, and only a GPU can be timed; pass arrays on a GPU")
    if 0 in (layouts[0].size, layouts[1].size):
        raise ValueError(
            f"q is {layouts[0].shape} and k is {layouts[1].shape}; pass some work to time"
        )
    require_gpu()
    from ..runtime.driver import describe_device, wait_for_device

    gpu = describe_device(device)

    def complete(config: KernelConfig) -> Specialisation:
        wished = SizedCall(replace(spec, config=config), scalars, layouts)
        return choose_config(wished, gpu)[0]

    problem = problem_class(call, gpu)
    if not refresh and (saved := autotune_cache.recall(problem)):
        with suppress(ValueError):  # tuned by a release with other limits
            return complete(saved).as_kernel_config()

    def repeater(candidate: Specialisation) -> Repeater:
        attend = partial(attention, q, k, v, backend="cuda", **features)  # "auto" can simulate
        run = partial(repeat, partial(attend, config=candidate.as_kernel_config()))
        return lambda times: _started(run(times))

    wait = partial(wait_for_device, device)
    fastest = partial(_fastest, gpu, repeater, wait, progress)
    best = search(spec.config, complete, fastest).as_kernel_config()
    autotune_cache.remember(problem, best)
    return best


def problem_class(call: SizedCall, gpu: Gpu) -> autotune_cache.ProblemClass:
    """Return what a result is saved under. Sizes are rounded up to powers of two."""
    spec, (left, right) = call.spec, call.scalars.window
    sizes = {"seq_q": call.tokens, "seq_k": call.keys, "heads": call.batch * call.heads}
    sizes |= {"group": call.group} | ({} if left is None else {"window_left": left + 1})
    sizes |= {"window_right": right} if right else {}
    used = [x for x in spec.inputs if x in Keywords.__annotations__ and x != "block_summary"]
    used += ["softcap"] * spec.features.softcapped + ["shares_kv"] * spec.features.shares_kv
    used += [name for name in ("score_mod", "mask_mod") if getattr(spec.features, name)]
    return {
        "gpu": str(gpu),
        "multiprocessors": gpu.multiprocessors,
        "dtype": spec.q_element.dtype,
        **{name: x for name, x in spec.elements().items() if x},
        "head_dim": call.head_dim,
        "head_dim_v": call.head_dim_v,
        "causal": right == 0,
        **dict.fromkeys(used, True),
        **{name: 1 << (size - 1).bit_length() for name, size in sizes.items()},
        "fixed": given_fields(spec.config),
    }


def search(fixed: KernelConfig, complete: Complete, fastest: Fastest) -> Specialisation:
    """Try all tilings, and then change one switch at a time for as long as that gains."""
    best = fastest(tilings(fixed, complete))
    for _ in range(_MOST_SWITCH_CHANGES):
        best, before = fastest(neighbours(best, fixed, complete)), best
        if best == before:
            break
    return best


def _fastest(
    gpu: Gpu,
    repeater: Callable[[Specialisation], Repeater],
    wait: Callable[[], None],
    progress: bool,
    candidates: list[Specialisation],
) -> Specialisation:
    """Return the first candidate, unless another clearly beats it."""
    if len(candidates) == 1:
        return candidates[0]
    bar = partial(_progress_bar, total=len(candidates), shown=progress)
    kernels = [KernelSpec(FAMILIES[x.kernel].forward, x, gpu.capability) for x in candidates]
    list(bar(compile_all(kernels), "compiling"))

    quick: dict[Specialisation, float] = {}
    for candidate in bar(candidates, "timing"):
        quick |= seconds_per_call({candidate: repeater(candidate)}, wait, _QUICK_SECONDS)
    finalists = candidates[0], *sorted(quick, key=quick.__getitem__)[:_FINALISTS]
    seconds = seconds_per_call({candidate: repeater(candidate) for candidate in finalists}, wait)
    seconds[candidates[0]] /= _LEAST_GAIN
    return min(seconds, key=seconds.__getitem__)


def _started(result: Any) -> None:
    """JAX starts its work some time after the call, so a wait for the GPU could come too soon."""
    if hasattr(result, "block_until_ready"):
        result.block_until_ready()


def _progress_bar(items: Iterable[Any], stage: str, total: int, shown: bool) -> Iterable[Any]:
    if not shown:
        return items
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise RuntimeError(f"the progress bar needs tqdm: {INSTALL_HINT}") from error
    return tqdm(items, f"autotune, {stage}", total, unit="config")
