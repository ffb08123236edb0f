"""Chooses the passes that make a call's gradients, and the tiles of each."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ..spec.backward import BackwardSpecialisation
from ..spec.gpu import Gpu
from ..spec.kernel_config import KernelConfig, switches_of
from .families import FAMILIES
from .families.family import Problem
from .tiles import checked_family, does_not_fit, obstacle_to, overridden, usable_families

_FEWEST_COLUMNS = 32  # in a step, or one more pass is quicker


def plan_passes(
    config: KernelConfig, gpu: Gpu, problem: Problem, may_add_dq: bool
) -> list[BackwardSpecialisation]:
    """Return the fastest passes that agree with `config` and fit the GPU."""
    if switches := switches_of(config):
        raise ValueError(
            f"config sets {next(iter(switches))}, which only the forward pass has; leave it out"
        )
    if config.kernel is None:
        *preferred, last_resort = usable_families(gpu, problem)
        for family in preferred:
            with suppress(ValueError):
                return plan_passes(replace(config, kernel=family.name), gpu, problem, may_add_dq)
        return plan_passes(replace(config, kernel=last_resort.name), gpu, problem, may_add_dq)

    family = checked_family(config.kernel, gpu, problem)
    problem = family.padded(problem)
    for plan in family.backward_plans:
        is_last, passes = plan is family.backward_plans[-1], []
        for makes in plan:
            candidates = list(_candidates(config, gpu, problem, makes, is_last))
            best = next((x for x in candidates if not obstacle_to(x, gpu)), None)
            if not best or (best.adds_dq and not (may_add_dq and _can_add_dq(best))):
                break
            passes.append(best)
        else:
            return passes
    last = candidates[-1]
    if config == KernelConfig(config.kernel):
        raise does_not_fit("the backward pass", last, gpu)
    # If no blocks fit, this says so, rather than blame those of the config.
    plan_passes(KernelConfig(config.kernel), gpu, problem, may_add_dq)
    raise ValueError(
        f"config: block_q={last.block_q}, block_k={last.block_k} and warps={last.warps} in the "
        f"backward pass at head_dim {last.head_dim} (V: {last.head_dim_v}) need "
        f"{obstacle_to(last, gpu)}"
    )


def _can_add_dq(config: BackwardSpecialisation) -> bool:
    return config.can_share_dq and not config.refines


def _candidates(
    config: KernelConfig, gpu: Gpu, problem: Problem, makes: str, takes_any: bool
) -> Iterator[BackwardSpecialisation]:
    family, transposed, features = FAMILIES[str(config.kernel)], makes != "q", problem.features
    fields = family.fields(problem, problem.widest)
    if transposed:
        fields |= {"transposed": True, "causal": features.windowed, "windowed": features.causal}
    fields |= {"makes_d_qk": makes != "v", "makes_d_ov": "v" in makes}
    fields |= {"adds_dq": transposed and "q" in makes, "adds_chunks": gpu.capability >= (9, 0)}
    for tiles in family.backward_tiles(problem._replace(adds_dq=fields["adds_dq"]), gpu):
        if takes_any or tiles.block_k >= _FEWEST_COLUMNS:
            sizes = *overridden(tiles, config), problem.head_dim, problem.head_dim_v
            dtype = problem.elements.dtype
            yield family.for_pass(family.backward_config(dtype, family.name, *sizes, **fields))
