"""Turns a forward call into launches: the attention kernel, and all that goes around it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from ..kernels.common.divisor import divisor
from ..kernels.common.forward_params import ForwardParams
from ..kernels.common.results import LogSumExp
from ..kernels.passes.merge_splits import merge_splits
from ..language.declarations import Config, Kernel
from ..language.types import ABSENT
from ..spec.call import Spec
from ..spec.element import Elements
from ..spec.gpu import Gpu
from ..spec.kernel_config import KernelConfig, switches_of
from ..spec.launch import Launch
from ..spec.layout import Layout
from ..spec.specialisation import WIDEST_SUM, Specialisation
from .buffers import SizedCall, check_blocks
from .copies import append_launch, copy_launch, staged
from .estimates import Choice, Estimates
from .families import FAMILIES
from .families.family import Problem
from .merge import merge_config, merge_splits_launch
from .params import packing_launches, rotary, scoring, sequences
from .splits import count_splits, partials, schedule, task_list
from .summaries import mask_params
from .tiles import for_short_sequences, obstacle_to, specialise

FEW_TOKENS = 16
"""With no more queries in a sequence than this, a call counts as decoding."""

_FEW_ROWS = 16, 64  # the kernel for decoding depends only on which of these a GQA group fits
# Another kernel has to be compiled, so it must save so many microseconds and this share besides.
_LEAST_GAIN, _LEAST_SHARE = 1.5, 0.01


def plan_forward(call: SizedCall, gpu: Gpu, choice: Choice | None = None) -> list[Launch]:
    config, splits = choice or choose_config(call, gpu)
    appends = call.spec.appends and call.layout("k").size
    if 0 in call.q.layout.shape:
        if not appends:
            return packing_launches(call)
        listed, listing = task_list(call, config, 1, 0, gpu)  # for its checks alone
        return [listing, append_launch(call, gpu, listed)]

    order, listed = schedule(call, config, splits, gpu), ABSENT
    check_blocks(order.tasks(), "q", call.layouts[0].shape)
    if config.lists_tasks:
        listed, listing = task_list(call, config, splits, order.tasks_per_head, gpu)
    launches = [listing] if config.lists_tasks else packing_launches(call)
    if appends:
        launches.append(append_launch(call, gpu, listed))

    family, arrays = FAMILIES[config.kernel], [call.q, call.k, call.v]
    for i, width in enumerate((config.head_dim, config.head_dim, config.head_dim_v)):
        if not (
            family.can_address(arrays[i].layout, width)
            and family.can_load(config, arrays[i].layout)
        ):
            given, arrays[i] = arrays[i], staged(call, arrays[i], width)
            launches.append(copy_launch(given, arrays[i], gpu))
    given = out = call.rows("out")
    if not family.can_address(out.layout, config.head_dim_v):
        out = staged(call, out, config.head_dim_v)

    mask, summaries = mask_params(call, config)
    q, k, v = arrays
    params = ForwardParams(
        q.tensor(),
        k.tensor(),
        v.tensor(),
        out.tensor(),
        _log_sum_exp(call),
        scoring(call, config),
        mask,
        order,
        sequences(call, config),
        divisor(call.group),
        rotary(call),
        partials(call, config, splits, gpu) if config.splits_keys else ABSENT,
        listed,
    )
    launches += summaries + family.forward_launches(call, gpu, config, params, arrays)
    # After an append, an early start measures slower if several blocks share a multiprocessor.
    waits = appends and family.blocks_at_once(config, gpu) > gpu.multiprocessors
    if config.dynamic_schedule and gpu.overlaps_kernels and not waits:
        launches[-1] = launches[-1]._replace(starts_early=True)
    if splits > 1:
        launches.append(merge_splits_launch(config, params, out, gpu))
    return launches if out is given else [*launches, copy_launch(out, given, gpu)]


def with_v_in_k(spec: Spec, layouts: Sequence[Layout]) -> Spec:
    """Return the spec for a K and a V that start at one address, as in latent attention.

    Narrow heads gain too little to be worth another kernel, and V must end with a panel.
    """
    k, v = layouts[1:3]
    if spec.operation != "forward" or spec.gradients or not (v.shape and v.starts_like(k)):
        return spec
    if k.shape[-1] <= WIDEST_SUM or v.shape[-1] % 128 or switches_of(spec.config):
        return spec
    return replace(spec, features=replace(spec.features, shares_kv=True))


def choose_config(call: SizedCall, gpu: Gpu) -> Choice:
    """Return the usual config, unless a counter, smaller tiles, packed heads or splits pay."""
    config = _usual_config(call, gpu)
    if config.splits_keys:
        return Choice(config, count_splits(call, config, gpu))
    estimates = Estimates(call, gpu)
    usual = Choice(_balanced(config, gpu) if estimates.balancing_pays(config) else config)
    times = {x: estimates.microseconds(x) for x in (usual, *_alternatives(estimates, config))}
    times[usual] -= _LEAST_GAIN + _LEAST_SHARE * times[usual]
    return _with_most_splits(call, min(times, key=times.__getitem__), gpu)


def all_choices(call: SizedCall, gpu: Gpu) -> list[Choice]:
    """Return every choice that this call could get, with similar sizes or on another GPU."""
    config = _usual_config(call, gpu)
    if config.splits_keys:
        return [choose_config(call, gpu)]
    others = _alternatives(Estimates(call, gpu), config)
    choices = Choice(config), Choice(_balanced(config, gpu)), *others
    return [_with_most_splits(call, x, gpu) for x in dict.fromkeys(choices)]


def _usual_config(call: SizedCall, gpu: Gpu) -> Specialisation:
    rows = _decoding_rows(call, _likely_tokens(call))
    return _config_for_arrays(call, gpu, rows, shares=rows > 0 or call.spec.features.cached)


def _balanced(config: Specialisation, gpu: Gpu) -> Specialisation:
    """Return `config` with a counter of tasks, if the tasks can be uneven and the kernel fits."""
    if not (config.windowed or config.triangular):
        return config
    balanced = FAMILIES[config.kernel].for_uneven_tasks(config)
    return config if obstacle_to(balanced, gpu) else balanced


def _alternatives(estimates: Estimates, config: Specialisation) -> Iterator[Choice]:
    call = estimates.call
    yield from map(Choice, _smaller_tilings(call.spec, config))
    if not config.dropout:
        shared = _config_for_arrays(call, estimates.gpu, 0, shares=True)
        yield from (x for x in estimates.splits_to_try(shared) if x.splits > 1 or call.group > 1)


def _with_most_splits(call: SizedCall, choice: Choice, gpu: Gpu) -> Choice:
    """An estimate takes the likely splits of listed tasks, but the plan needs a limit on them."""
    config = choice.config
    return Choice(config, count_splits(call, config, gpu)) if config.lists_tasks else choice


@lru_cache(maxsize=1024)
def _smaller_tilings(spec: Spec, config: Specialisation) -> tuple[Specialisation, ...]:
    if config.per_task_key_range or spec.config != KernelConfig(spec.config.kernel):
        return ()
    smaller = FAMILIES[config.kernel].smaller_tiles(config)
    return tuple(replace(config, **tiles._asdict()) for tiles in smaller)


def kernels_for_more_keys(call: SizedCall, gpu: Gpu) -> Iterator[tuple[Kernel, Config]]:
    """Yield the kernel that the same queries add once their keys are many enough to split."""
    config, _ = choose_config(call, gpu)
    if config.splits_keys and call.scalars.num_splits != 1 and not config.batch_invariant:
        yield merge_splits, merge_config(config)


def kernels_for_decoding(call: SizedCall, gpu: Gpu) -> Iterator[tuple[Kernel, Config]]:
    """If the call looks like the prompt of a generation, yield the kernels of its later steps."""
    features, rows = call.spec.features, _decoding_rows(call, 1)
    if rows and (features.causal or features.cached) and not call.spec.gradients:
        config = _config_for_arrays(call, gpu, rows, shares=True)
        yield FAMILIES[config.kernel].forward, config
        yield merge_splits, merge_config(config)


def _likely_tokens(call: SizedCall) -> int:
    """Return the most queries of a sequence, if none is empty. A hint must not change any bit."""
    if call.spec.queries == "dense":
        return call.tokens
    return max(call.q.layout.shape[1] - call.batch + 1, 1)


def _decoding_rows(call: SizedCall, tokens: int) -> int:
    """Return 0 unless so many queries count as decoding, and else a class of their group's rows."""
    features = call.spec.features
    if tokens > FEW_TOKENS or call.spec.keys == "packed" or features.dropout:
        return 0
    if features.batch_invariant:  # one kernel must serve all numbers of queries
        return 0
    return next((x for x in _FEW_ROWS if tokens * call.group <= x), _FEW_ROWS[-1] + 1)


def _config_for_arrays(call: SizedCall, gpu: Gpu, rows: int, shares: bool) -> Specialisation:
    spec, features = call.spec if rows else for_short_sequences(call, gpu), call.spec.features
    has_ranges = features.has_key_range and not call.scalars.num_splits
    lists = shares and (features.varlen or features.cached or has_ranges)
    problem = gpu, call.head_dim, call.head_dim_v, rows, shares, lists
    config = _config(spec, *problem)
    family = FAMILIES[config.kernel]
    if spec.config.kernel is None and not config.batch_invariant:
        widths = config.head_dim, config.head_dim, config.head_dim_v
        for (_, layout), width in zip((call.q, call.k, call.v), widths, strict=True):
            if not family.can_load(config, layout) and family.can_address(layout, width):
                return _config(spec, *problem, "mma")  # which needs no copy
    return family.for_pages(config, call) if config.paged else config


@lru_cache(maxsize=1024)
def _config(
    spec: Spec,
    gpu: Gpu,
    head_dim: int,
    head_dim_v: int,
    rows: int,
    shares: bool,
    lists: bool,
    kernel: str | None = None,
) -> Specialisation:
    """A kernel that `shares` both packs a GQA group into its tiles and can split their keys."""
    features = replace(
        spec.features,
        packs_heads=shares,
        splits_keys=shares,
        lists_tasks=lists,
        score_mod_derivative=None,
    )
    wish = replace(spec.config, kernel=kernel) if kernel else spec.config
    elements = Elements(spec.dtype, **spec.elements())
    return specialise(wish, gpu, Problem(elements, head_dim, head_dim_v, features, rows))


def _log_sum_exp(call: SizedCall) -> LogSumExp:
    if "lse" in call.spec.results:
        return LogSumExp(call["lse"].number, call.heads, call.q.layout.shape[1])
    return LogSumExp(call.q.number, call.heads, 0)  # never written
