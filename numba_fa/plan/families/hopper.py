"""The "wgmma" family, whose persistent blocks load through the TMA of sm_90."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ...kernels.backward.params import BackwardParams, Tensors
from ...kernels.common.forward_params import ForwardParams
from ...kernels.common.matrices import Tensor
from ...kernels.common.schedule import Schedule
from ...kernels.hopper.backward_producer import HopperBackwardParams, Maps
from ...kernels.hopper.backward_wgmma import attention_backward
from ...kernels.hopper.forward_wgmma import attention_forward
from ...kernels.hopper.key_source import clipped_map
from ...kernels.hopper.persistent import PersistentScheduler, TileCounter, plan_scheduler
from ...kernels.hopper.producer import HopperForwardParams, Mapped
from ...kernels.hopper.task_slots import PRODUCER_THREADS
from ...language.tensor_maps import TensorMap
from ...language.types import ABSENT
from ...spec.backward import BackwardSpecialisation
from ...spec.element import Element, Elements
from ...spec.features import Features
from ...spec.gpu import Gpu
from ...spec.hopper import HopperBackward, HopperFloat8, HopperSpecialisation
from ...spec.launch import Launch
from ...spec.layout import Layout
from ...spec.specialisation import WIDEST_SUM, Specialisation
from ..buffers import Buffer, Buffers, SizedCall, task_counter
from ..copies import zero_launch
from .family import Family, Problem, Tiles

_MAX_STRIDE = 2**40
_SHORT_TASK = 1024  # up to so many queries, the start of a backward task counts more than its steps
_SWIZZLE_ROWS = 8  # a box must be a whole number of the swizzle's periods


class Hopper(Family):
    name = "wgmma"
    forward, backward = staticmethod(attention_forward), staticmethod(attention_backward)
    forward_config, backward_config = HopperSpecialisation, HopperBackward
    searched_tiles = (128, 192, 256), (64, 80, 96, 128, 176), (8, 12, 16)
    backward_plans = ("qkv",), ("q", "kv"), ("q", "k", "v")
    relative_time, pairs_tasks = 1, True

    def why_not(self, gpu: Gpu, elements: Elements) -> str | None:
        other = f"runs on sm_90 only, and the GPU is {gpu}" if gpu.capability != (9, 0) else None
        return super().why_not(gpu, elements) or other

    def forward_class(self, problem: Problem) -> type[Specialisation]:
        return HopperFloat8 if _multiplies_float8(problem) else HopperSpecialisation

    def forward_tiles(self, problem: Problem) -> Iterator[Tiles]:
        # In fp8 each step has more fixed work, so steps are as long as the registers allow.
        if _multiplies_float8(problem) and problem.widest <= 128 and _is_plain(problem.features):
            yield Tiles(192, 192, 12) if problem.widest <= 64 else Tiles(128, 256, 8)
        # With narrow heads a softmax takes longer than its products, so more warpgroups must
        # share the tensor cores. Short blocks of keys waste less on the causal diagonal. But a
        # `mask_mod` is usually sparse, and then a task with fewer tokens skips more blocks.
        features = problem.features
        is_sparse = features.mask_mod is not None and not features.packs_heads
        if problem.widest <= 64 and not (problem.elements.converts or is_sparse):
            is_long_diagonal = features.causal and not features.packs_heads
            yield Tiles(256, 64, 16) if is_long_diagonal else Tiles(192, 128, 12)
        warps = 4 if problem.head_dim_v > WIDEST_SUM else 8  # a second column group makes up 8
        yield from (Tiles(16 * warps, keys, warps) for keys in (128, 96, 64, 32, 16))

    def smaller_tiles(self, config: Any) -> Iterator[Tiles]:
        if config.kv_element.bytes != 2:
            return
        if config.block_q > 192:
            yield Tiles(192, 128, 12)
        if config.block_q > 128:
            yield Tiles(128, 128, 8)
        if config.block_q * config.block_k > 128 * 64:
            yield Tiles(128, 64, 8)

    def backward_tiles(self, problem: Problem, gpu: Gpu) -> Iterator[Tiles]:
        # With a look-up for each score, long steps pay only because they can add up dQ.
        if problem.widest <= 64 and (problem.adds_dq or not problem.features.scales_first):
            yield from (Tiles(128, 128, 8), Tiles(128, 96, 8))
        yield from (Tiles(128, columns, 8) for columns in (64, 48, 32))
        if problem.widest <= WIDEST_SUM and (
            problem.elements.splits_operands or _can_share_weights(problem.features)
        ):
            yield from (Tiles(64, columns, 4) for columns in (64, 48, 32))
        yield Tiles(128, 16, 8)

    def for_pass(self, config: Any) -> BackwardSpecialisation:
        has_both = config.makes_d_qk and config.makes_d_ov and not config.adds_dq
        shares = has_both and config.block_q == 64 and _can_share_weights(config)
        return replace(config, shares_weights=shares)

    def for_task_length(self, config: Any, columns: int) -> BackwardSpecialisation:
        return _with_short_tasks(config) if config.adds_dq and columns <= _SHORT_TASK else config

    def fewest_keys_to_add(self, config: Specialisation, has_few_tasks: bool) -> int:
        """Wider sums take longer to clear and to round. That costs less in a small call."""
        return (3 if has_few_tasks else 6) * config.head_dim

    def is_outrun(self, block_k: int | None, problem: Problem) -> bool:
        """Short steps are slow, and so are tiles that a few queries leave mostly empty.

        But "mma" cannot load a tile that holds both K and V while it uses one.
        """
        fewest_keys, fewest_rows = (32, 17) if problem.is_bulky else (64, 65)
        if problem.features.shares_kv and not problem.elements.converts:
            fewest_rows = 0
        return (block_k or fewest_keys) < fewest_keys or 0 < problem.packed_rows < fewest_rows

    def for_pages(self, config: Any, call: SizedCall) -> Specialisation:
        return (
            _with_mapped_pages(config)
            if _box_rows(call, config) and not config.converts
            else config
        )

    def for_uneven_tasks(self, config: Any) -> Specialisation:
        return config if config.dynamic_schedule else _with_counter(config)

    def can_load(self, config: Specialisation, layout: Layout) -> bool:
        """The TMA cannot step along an axis that is reversed or broadcast."""
        shape, strides = layout[:2]
        is_rising = min(strides) >= 0 and max(strides) < _MAX_STRIDE
        return (is_rising and strides.count(0) == shape.count(1)) or 0 in shape or config.converts

    def blocks_at_once(self, config: Specialisation, gpu: Gpu) -> int:
        return gpu.multiprocessors

    def forward_launches(
        self, call: SizedCall, gpu: Gpu, config: Any, params: ForwardParams, qkv: Sequence[Buffer]
    ) -> list[Launch]:
        (q, k, v), maps, box_rows = qkv, [ABSENT] * 3, _box_rows(call, config)
        if config.maps_queries:
            maps[0] = Mapped(_tensor_map(q, 64, config.q_element))
        if config.maps_keys:
            if 0 in k.layout.shape:  # a map cannot be empty, and with no keys these are never read
                k = v = q
            k_map, k_rows = _source(config, k, _tensor_map(k, box_rows, config.kv_element))
            v_map, v_rows = _source(config, v, _tensor_map(v, box_rows, config.kv_element))
            params, maps[1:] = params._replace(k=k_rows, v=v_rows), (Mapped(k_map), Mapped(v_map))
        zero = params.sequences.packing.words if config.varlen else None  # which saves a launch
        zero = params.listed.words if config.lists_tasks else zero
        launches = []
        if config.dynamic_schedule and zero is None:
            zero, launches = task_counter(call).number, [zero_launch(task_counter(call), gpu)]
        scheduler = _scheduler(gpu, config, params.schedule, zero)
        whole = HopperForwardParams(params, scheduler, box_rows, *maps)
        return [*launches, Launch(attention_forward, config, whole, scheduler.blocks)]

    def backward_launches(
        self, call: Buffers, gpu: Gpu, config: Any, params: BackwardParams, inputs: Sequence[Buffer]
    ) -> list[Launch]:
        maps = ABSENT
        if config.maps_queries:
            boxes = zip(inputs, (64, 64, config.block_k, config.block_k), strict=True)
            sources = [_source(config, x, _tensor_map(x, n, config.element)) for x, n in boxes]
            maps, rows = Maps(*(x[0] for x in sources)), [x[1] for x in sources]
            params = params._replace(held=Tensors(*rows[:2]), streamed=Tensors(*rows[2:]))
        zero = task_counter(call).number  # `prepare` has cleared it
        scheduler = _scheduler(gpu, config, params.tasks.schedule, zero)
        whole = HopperBackwardParams(params, scheduler, maps)
        return [Launch(attention_backward, config, whole, scheduler.blocks, True)]


def _can_share_weights(features: Features) -> bool:
    """Return whether dK's warpgroup needs nothing of S but P times any soft cap's derivative."""
    return not (features.score_mod or (features.softcapped and features.bias))


def _multiplies_float8(problem: Problem) -> bool:
    return problem.elements.q_element.is_float8 and problem.widest <= WIDEST_SUM


def _is_plain(features: Features) -> bool:
    """Return whether no score needs a look-up, and the producer gathers nothing."""
    return not (
        features.scales_first or features.patterned or features.dropout or features.packs_heads
    )


@lru_cache(maxsize=1024)
def _with_mapped_pages(config: HopperSpecialisation) -> HopperSpecialisation:
    return replace(config, maps_pages=True)


@lru_cache(maxsize=1024)
def _with_counter(config: HopperSpecialisation) -> HopperSpecialisation:
    return replace(config, has_uneven_tasks=True)


@lru_cache(maxsize=1024)
def _with_short_tasks(config: HopperBackward) -> HopperBackward:
    short = replace(config, has_short_tasks=True)
    return short if short.q_stages > config.q_stages else config


def _box_rows(call: SizedCall, config: HopperSpecialisation) -> int:
    """Return how many keys the TMA copies at once, or 0 if no box would stay within a page."""
    if not config.paged:
        return config.block_k
    if config.block_k > PRODUCER_THREADS:  # a thread looks up each row's page
        return 0
    if call.layout("block_table").shape[1] == 1:
        return config.block_k
    starts_anywhere = config.windowed or config.has_key_range or config.patterned
    rows = math.gcd(config.block_k, call.k.layout.shape[1])
    return 0 if starts_anywhere or rows % _SWIZZLE_ROWS else rows


def _scheduler(
    gpu: Gpu, config: Specialisation, schedule: Schedule, zero: Any
) -> PersistentScheduler:
    """`zero` numbers a buffer whose first word is 0. A dynamic schedule counts its tasks there."""
    scheduler = plan_scheduler(config, schedule, gpu.multiprocessors)
    return scheduler._replace(counter=TileCounter(zero)) if config.dynamic_schedule else scheduler


def _source(config: Specialisation, buffer: Buffer, plain: TensorMap) -> tuple[TensorMap, Tensor]:
    """Return the map and the tensor of a `KeySource`, whose map may have to stop at any key."""
    if not config.per_task_key_range:
        return plain, buffer.tensor()
    clipped = clipped_map(plain)
    # The kernel must step as the map does, even over a single token.
    token_stride = plain.strides[1] // buffer.layout.item_bytes
    return clipped, buffer.tensor()._replace(token_stride=token_stride)


def _tensor_map(buffer: Buffer, box_tokens: int, element: Element) -> TensorMap:
    batch, token, head, _ = buffer.layout.strides
    strides = batch or 16, token or 16, head or 16  # a map needs one even where there is no step
    return TensorMap(
        buffer.number, buffer.layout.shape, strides, box_tokens, element.tensor_map_type
    )
