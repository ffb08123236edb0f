"""Completes a `KernelConfig` for a call and a GPU, or says why that cannot be done."""

from contextlib import suppress
from dataclasses import replace

from ..spec.call import Spec
from ..spec.gpu import Gpu
from ..spec.kernel_config import KernelConfig, switches_of
from ..spec.specialisation import Specialisation
from .buffers import SizedCall
from .families import FAMILIES
from .families.family import Family, Problem, Tiles

_SHORT = 64  # a short sequence has at most so many tokens, and a narrow head so many columns
_SHORT_MEAN = 48  # packed sequences differ, so their mean length must be lower
_FEWEST_SHORT = 128  # with a smaller batch x heads, the gain is not worth another kernel
_SHORT_CONFIG = KernelConfig("mma", block_q=_SHORT, block_k=_SHORT)


def for_short_sequences(call: SizedCall, gpu: Gpu) -> Spec:
    """Return the call's spec, with small tiles if it has many short sequences of narrow heads.

    Such a task is mostly waiting, and "mma" runs many of them at once on each multiprocessor.
    """
    spec, tokens = call.spec, max(call.q.layout.shape[1], call.k.layout.shape[1])
    suits = (
        tokens <= (_SHORT_MEAN * call.batch if spec.queries == "packed" else _SHORT)
        and max(call.head_dim, call.head_dim_v) <= _SHORT
        and call.batch * call.heads >= _FEWEST_SHORT
        and spec.kv_element.bytes == 2
        and not spec.features.cached
        and spec.config == KernelConfig()
        and gpu.capability >= (8, 0)
    )
    return replace(spec, config=_SHORT_CONFIG) if suits else spec


def specialise(config: KernelConfig, gpu: Gpu, problem: Problem) -> Specialisation:
    """Return the fastest kernel and tiles that agree with `config` and fit the GPU."""
    switches = switches_of(config)
    name = config.kernel or ("mma" if switches else None)  # only that kernel has switches
    if name is None:
        *preferred, last = usable_families(gpu, problem)
        for family in preferred:
            with suppress(ValueError):
                chosen = specialise(replace(config, kernel=family.name), gpu, problem)
                if not family.is_outrun(None if config.block_k else chosen.block_k, problem):
                    return chosen
        return specialise(replace(config, kernel=last.name), gpu, problem)

    family = checked_family(name, gpu, problem, " and no switch" if switches else "")
    problem = family.padded(problem)
    dtype, dims = problem.elements.dtype, (problem.head_dim, problem.head_dim_v)
    fields, misfits = family.fields(problem, problem.head_dim_v) | switches, []
    for tiles in family.forward_tiles(problem):
        sizes = *overridden(tiles, config), *dims
        candidate = family.forward_class(problem)(dtype, name, *sizes, **fields)
        if not (obstacle := obstacle_to(candidate, gpu)):
            if not (switches and (misfit := family.why_switches_misfit(candidate))):
                return candidate
            misfits.append(misfit)
    if misfits:
        raise ValueError(f"config: {misfits[0]}")
    if config == KernelConfig(name):
        raise does_not_fit("the forward pass", candidate, gpu)
    raise ValueError(
        f"config: block_q={candidate.block_q}, block_k={candidate.block_k} and "
        f"warps={candidate.warps} at head_dim {dims[0]} (V: {dims[1]}) need {obstacle}"
    )


def does_not_fit(what: str, smallest: Specialisation, gpu: Gpu) -> ValueError:
    need = str(obstacle_to(smallest, gpu)).partition("; use ")[0]
    sizes = f"head_dim {smallest.head_dim} (V: {smallest.head_dim_v}) in {smallest.dtype}"
    reason = f"does not fit at {sizes}: its smallest blocks need {need}"
    if FAMILIES[smallest.kernel].is_fast:
        return ValueError(f'config: {what} of "{smallest.kernel}" {reason}; use kernel=None')
    return ValueError(f"{what} {reason}; use a smaller head_dim or a narrower dtype")


def usable_families(gpu: Gpu, problem: Problem) -> list[Family]:
    """Return the families to choose from, fastest first. A slow one is only a last resort."""
    usable = [x for x in FAMILIES.values() if not x.why_not(gpu, problem.elements)]
    return usable if problem.is_bulky else [x for x in usable if x.is_fast] or usable


def checked_family(name: str, gpu: Gpu, problem: Problem, advice: str = "") -> Family:
    if reason := FAMILIES[name].why_not(gpu, problem.elements):
        other = usable_families(gpu, problem)[0].name
        raise ValueError(f'config: kernel "{name}" {reason}; use kernel="{other}"{advice}')
    return FAMILIES[name]


def overridden(tiles: Tiles, config: KernelConfig) -> Tiles:
    """Return the tiles nearest to these that have the sizes that `config` sets."""
    warp_rows = tiles.block_q // tiles.warps
    warps = config.warps or tiles.warps
    block_q = config.block_q or warps * warp_rows
    if config.block_q and not config.warps:
        # Take as few rows as possible beyond the preferred, and then the nearest number of warps.
        counts = [n for n in range(1, 17) if block_q % (16 * n) == 0]
        warps = min(counts, key=lambda n: (max(block_q // n, warp_rows), abs(n - tiles.warps)))
    return Tiles(block_q, config.block_k or tiles.block_k, warps)


def obstacle_to(config: Specialisation, gpu: Gpu) -> str | None:
    """Return what a config needs and the GPU lacks, or None if it fits."""
    if config.multiplies_float8 and config.block_k % config.operand.mma_k:
        return f"whole tiles of {config.operand.mma_k} keys in fp8; use a multiple for block_k"
    if config.shared_bytes > gpu.shared_bytes:
        return (
            f"{config.shared_bytes:,} bytes of shared memory, and {gpu} has {gpu.shared_bytes:,} "
            "for a block; use a smaller block_q or block_k"
        )
    for needed, available in config.register_demands:
        if needed > available:
            return (
                f"at least {needed} registers per thread, and a thread has {available}; "
                "use a smaller block_q or block_k"
            )
    return None
