"""Turns a call for gradients into launches: the passes, and what goes around them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ..kernels.backward.finish import QueryGradient, SinkGradient, finish_dq, finish_dsinks
from ..kernels.backward.notes import Preparation, RowStats, prepare
from ..kernels.backward.params import BackwardParams, Parts, Tensors
from ..kernels.backward.query_sums import QuerySums
from ..kernels.backward.tasks import Tasks
from ..kernels.common.gate import Gate
from ..kernels.common.scale import LOG2_E, Scale
from ..kernels.common.schedule import Schedule, section_size
from ..language.types import ABSENT
from ..spec.backward import BackwardSpecialisation, Helper
from ..spec.call import Spec
from ..spec.element import Elements
from ..spec.gpu import Gpu
from ..spec.kernel_config import KernelConfig
from ..spec.launch import Launch
from ..spec.layout import Layout
from ..spec.scalars import Scalars
from ..spec.specialisation import Specialisation
from .bias_gradient import bias_sums
from .buffers import LONGEST_SKEW, SizedCall, ceil_div, check_blocks, task_counter
from .capture_gradients import backward_features, capture_sums
from .checks import check_attention
from .copies import copy_launch, staged, zero_launch
from .estimates import room_for
from .families import FAMILIES
from .families.family import Problem
from .key_gradients import QuerySplits, fewest_section_heads, key_sums, query_splits
from .params import packing_launches, scoring, sequences
from .passes import plan_passes
from .results import lse_shape
from .summaries import mask_params
from .tiles import for_short_sequences

_LOADED, _GRADIENTS = ("q", "k", "v", "dout"), ("dq", "dk", "dv")
_TYPICAL_SKEW = 2  # a typical task's sequence is about so many times as long as the mean
_FEW_WAVES = 2  # a call has few tasks if its tiles of queries fill the GPU at most so many times


def check_backward(spec: Spec, scalars: Scalars, layouts: Sequence[Layout]) -> SizedCall:
    call = check_attention(spec, scalars, layouts)
    out = call.layout("out").shape
    lse = lse_shape(out, spec.heads_first)
    for name, wanted in ("dout", out), ("lse", lse), ("dlse", lse):
        if name in spec.inputs and (shape := call.layout(name).shape) != wanted:
            raise ValueError(f"{name} is {shape}; out is {out}, so use {wanted}")
    return call


def plan_backward(call: SizedCall, gpu: Gpu) -> list[Launch]:
    return _Planner(call, gpu).launches()


def _choose_passes(call: SizedCall, gpu: Gpu) -> tuple[BackwardSpecialisation, ...]:
    spec, dims = for_short_sequences(call, gpu), (call.head_dim, call.head_dim_v)
    is_short = spec is not call.spec
    passes = _passes(spec, gpu, dims, not (spec.deterministic or is_short))
    if not passes[-1].follows_gate:
        return passes
    adder, (entries, tokens, heads, _) = passes[1], call.q.layout.shape
    has_few_tasks = entries * tokens * heads <= _FEW_WAVES * adder.block_q * gpu.multiprocessors
    fewest_keys = FAMILIES[adder.kernel].fewest_keys_to_add(adder, has_few_tasks)
    fewest_keys //= 3 if adder.dropout else 2 if adder.score_mod else 1  # two passes repeat these
    if _keys_per_query(call, _TYPICAL_SKEW) < fewest_keys:
        return _passes(spec, gpu, dims, False)
    return passes


@lru_cache(maxsize=1024)
def _passes(
    spec: Spec, gpu: Gpu, head_dims: tuple[int, int], may_add_dq: bool
) -> tuple[BackwardSpecialisation, ...]:
    elements = Elements(spec.dtype, **spec.elements())
    problem = gpu, Problem(elements, *head_dims, backward_features(spec))
    passes = plan_passes(spec.config, *problem, may_add_dq)
    adds_dq = passes[0].adds_dq
    passes = [replace(x, follows_gate=adds_dq) for x in passes]
    if adds_dq:  # Only a query pass can correct a huge lse, so one runs if the gate opens.
        passes.insert(0, plan_passes(KernelConfig(passes[0].kernel), *problem, False)[0])
    return tuple(
        replace(x, adds_dbias="dbias" in spec.results)
        if x.transposed and x.makes_d_qk  # this pass alone adds dS to any sums
        else replace(x, capture_gradients=None, sums_diagonals=False)
        for x in passes
    )


@lru_cache(maxsize=1024)
def _splitting_queries(config: BackwardSpecialisation) -> BackwardSpecialisation:
    return replace(config, splits_queries=config.transposed)


def _keys_per_query(call: SizedCall, skew: int = 1, is_last: bool = False) -> int:
    """Estimate the keys of a typical query or of the last, in a sequence `skew` times the mean."""
    tokens, keys, (left, right) = call.tokens, call.keys, call.scalars.window
    if call.spec.queries == "packed":
        tokens, keys = (call.guess_length(x.layout.shape[1], skew) for x in (call.q, call.k))
    if right is not None:
        diagonal = min(tokens, keys)
        end = diagonal if call.spec.top_left else keys
        keys = min(keys, right + end - (0 if is_last else diagonal // 2))
    return keys if left is None or right is None else min(keys, left + right + 1)


@lru_cache(maxsize=1024)
def _helper(main: BackwardSpecialisation, rows: int, warps: int = 4, **fields: Any) -> Helper:
    """Return a small kernel's config. It has only what shapes that, so other calls can share it."""
    fields |= {x: getattr(main, x) for x in ("varlen", "has_key_range", "adds_chunks")}
    fields |= {"passes_refine": main.refines, "passes_move_chunks": main.moves_chunks}
    dims = main.head_dim, main.head_dim_v
    return Helper(main.dtype, "helper", rows, 16, warps, *dims, **fields)


class _Planner:
    def __init__(self, call: SizedCall, gpu: Gpu) -> None:
        self.call, self.gpu, self.passes = call, gpu, _choose_passes(call, gpu)
        self.main = main = self.passes[self.passes[-1].follows_gate]  # the first that always runs
        self.family, self.scale = FAMILIES[main.kernel], call.scalars.softmax_scale(call.head_dim)
        self.given = {name: call.rows(name) for name in (*_LOADED, "out", *_GRADIENTS)}
        self.splits = self._query_splits()
        if self.splits.total > 1:
            self.passes = tuple(map(_splitting_queries, self.passes))
        elif not main.varlen:
            columns = call.tokens * call.group
            self.passes = tuple(self.family.for_task_length(x, columns) for x in self.passes)
        self.used = dict(self.given)
        for name, buffer in self.given.items():
            width = main.head_dim if name in ("q", "k", "dq", "dk") else main.head_dim_v
            can_load = name not in _LOADED or self.family.can_load(main, buffer.layout)
            if not (can_load and self.family.can_address(buffer.layout, width)):
                self.used[name] = staged(call, buffer, width)

        unit = math.lcm(16, *(x.block_k for x in self.passes if x.transposed))
        entry_rows = self._tiles("q", unit) * unit
        self.rows = rows = call.q.layout.shape[0] * entry_rows  # of each head
        stats = call.scratch((call.heads, rows, main.notes), main.real.__name__)
        rare = stats if main.refines else call.scratch((call.heads, rows, 2), "float32")
        self.stats = RowStats(stats.number, rare.number, rows, entry_rows, unit)
        self.query_sums, self.gate = ABSENT, Gate(stats.number, can_shut=False)
        if main.adds_dq:
            sums = call.scratch((call.heads, rows, main.head_dim), "float32")
            self.query_sums = QuerySums(sums.number)
            self.gate = Gate(call.scratch((1,), "int32").number, can_shut=True)

    def launches(self) -> list[Launch]:
        call, gpu, given, used = self.call, self.gpu, self.given, self.used
        copied = [name for name, x in used.items() if x is not given[name]]
        launches = [copy_launch(given[x], used[x], gpu) for x in copied if x not in _GRADIENTS]
        sums, before, after = self._score_sums()
        launches += [*before, *packing_launches(call), self._prepare()]

        has_scores = call.q.layout.size and call.k.layout.size
        unwritten: tuple[str, ...] = () if has_scores else _GRADIENTS
        if has_scores and call.spec.features.has_key_range:
            unwritten = "dk", "dv"
        parts, finishes = ABSENT, list[Launch]()
        if self.splits.total > 1:
            parts, clear, finish = key_sums(call, used["dk"], used["dv"], self.splits.total, gpu)
            launches, unwritten, finishes = launches + clear, (), [finish]
        launches += [zero_launch(used[name], gpu) for name in unwritten]
        for config in self.passes if has_scores else ():
            launches += self._pass(config, sums, parts)
        launches += finishes
        if has_scores and self.main.adds_dq:
            launches.append(self._finish_dq())
        if "dsinks" in call.spec.results:
            launches.append(self._finish_dsinks(bool(has_scores)))
        launches += [copy_launch(used[x], given[x], gpu) for x in copied if x in _GRADIENTS]
        return [launch for launch in (*launches, *after) if launch.blocks]

    def _score_sums(self) -> tuple[tuple[Any, Any], list[Launch], list[Launch]]:
        """Return the sums for a bias and for captured arrays, and the launches around them."""
        bias, arrays, before, after = ABSENT, ABSENT, list[Launch](), list[Launch]()
        if "dbias" in self.call.spec.results:
            bias, before, after = bias_sums(self.call, self.gpu)
        if any(x.capture_gradients for x in self.passes):
            arrays, clear, finish = capture_sums(self.call, self.gpu)
            before, after = before + clear, after + finish
        return (bias, arrays), before, after

    def _pass(self, config: BackwardSpecialisation, sums: Any, parts: Parts) -> list[Launch]:
        if config.transposed:
            names = "k", "v", "q", "dout", "dk", "dv"
        else:
            names = "q", "dout", "k", "v", "dq", "dq"
        arrays = [self.used[name] for name in names]
        held, streamed, made = (
            Tensors(arrays[i].tensor(), arrays[i + 1].tensor()) for i in (0, 2, 4)
        )
        is_optional = config.gated and self.gate.can_shut
        mask, launches = mask_params(self.call, config, self.gate if is_optional else ABSENT)
        params = BackwardParams(
            held,
            streamed,
            made,
            self.scale,
            scoring(self.call, config),
            mask,
            self._tasks(config, self._schedule(config)),
            self.stats,
            self.query_sums if config.adds_dq else ABSENT,
            sums[0] if config.adds_dbias else ABSENT,
            sums[1] if config.capture_gradients else ABSENT,
            self.gate if config.reads_gate else ABSENT,
            parts if config.splits_queries else ABSENT,
        )
        launches += self.family.backward_launches(self.call, self.gpu, config, params, arrays[:4])
        return launches

    def _schedule(self, config: BackwardSpecialisation) -> Schedule:
        call, (held, streamed) = self.call, "kq" if config.transposed else "qk"
        entries, columns, _, _ = self.given[streamed].layout.shape
        # The tasks of a GQA group stream the same keys, but each split streams its own queries.
        splits, group = (self.splits.total, 1) if config.transposed else (1, call.group)
        heads, tiles, section = call.kv_heads * splits, self._tiles(held, config.block_q), 1
        if config.varlen:
            columns = call.guess_length(columns, LONGEST_SKEW)
        if config.triangular or config.varlen:
            row_bytes = (config.head_dim + config.head_dim_v) * call.q.layout.item_bytes
            row_bytes += 4 * config.head_dim * config.adds_dq  # the float32 sums of dQ
            head_bytes = columns * row_bytes // ceil_div(splits, call.group)
            wanted = self._fewest_section_heads(config, entries * heads * tiles)
            section = section_size(entries * heads, head_bytes, self.gpu.l2_bytes, wanted)
        return Schedule(heads * group, entries * heads * group, section * group, tiles)

    def _fewest_section_heads(self, config: BackwardSpecialisation, tasks: int) -> int:
        if not config.transposed:
            return 1
        call, keys = self.call, self.call.k.layout.shape[1]
        keys = call.guess_length(keys, _TYPICAL_SKEW) if config.varlen else keys
        tiles = ceil_div(max(keys, 1), config.block_q)
        task_heads = ceil_div(call.group, self.splits.total)
        return fewest_section_heads(tasks, tiles, task_heads, room_for(config, self.gpu))

    def _prepare(self) -> Launch:
        call, main = self.call, self.main
        warps = max(n for n in range(1, 9) if self.stats.unit % (8 * n) == 0)
        config = _helper(main, self.stats.unit, warps, clears_dq=main.adds_dq, sinks=main.sinks)
        has_dlse = "dlse" in call.spec.inputs
        lse, dlse = (call[x].table(trailing_axes=1) for x in ("lse", "dlse" if has_dlse else "lse"))
        tasks = self._query_tasks(config)
        q, dout, out = (self.used[name].tensor() for name in ("q", "dout", "out"))
        sinks = call["sinks"].table(trailing_axes=2) if config.sinks else ABSENT
        scratch = self.stats, self.gate, self.query_sums, task_counter(call).number
        params = Preparation(q, dout, out, lse, dlse, has_dlse, sinks, tasks, *scratch)
        return Launch(prepare, config, params, tasks.schedule.tasks(), self.gpu.overlaps_kernels)

    def _finish_dq(self) -> Launch:
        config = _helper(self.main, 64)
        tasks, dq = self._query_tasks(config), self.used["dq"].tensor()
        params = QueryGradient(self.query_sums, dq, self.scale, tasks, self.stats, self.gate)
        blocks = tasks.schedule.tasks()
        return Launch(finish_dq, config.qk, params, blocks, self.gpu.overlaps_kernels)

    def _finish_dsinks(self, has_scores: bool) -> Launch:
        sinks, dsinks = self.call["sinks"].table(trailing_axes=2), self.call["dsinks"].number
        # With no query pass, the bases are still lses.
        scale = scoring(self.call, self.main).scale if has_scores else Scale(1.0, LOG2_E, 0.0, 1.0)
        params = SinkGradient(sinks, dsinks, scale, self.stats, self.rows)
        config = _helper(self.main, 16, sinks=self.main.sinks)
        return Launch(finish_dsinks, config, params, self.call.heads)

    def _query_tasks(self, config: Specialisation) -> Tasks:
        """Neighbouring blocks take neighbouring heads, as they lie in memory."""
        entries, _, heads, _ = self.call.q.layout.shape
        tiles = self._tiles("q", config.block_q)
        return self._tasks(config, Schedule(heads, entries * heads, heads, tiles))

    def _tasks(self, config: Specialisation, schedule: Schedule) -> Tasks:
        name = "k" if config.transposed else "q"
        check_blocks(schedule.tasks(), name, self.call.layout(name).shape)
        group, (heads, steps) = self.call.group, self.splits
        return Tasks(schedule, sequences(self.call, config), group, group // heads, steps)

    def _query_splits(self) -> QuerySplits:
        call, last = self.call, self.passes[-1]
        if not (call.q.layout.size and call.k.layout.size):
            return QuerySplits()
        entries, keys, heads, _ = call.k.layout.shape
        tokens = call.q.layout.shape[1]
        typical = _keys_per_query(call, _TYPICAL_SKEW) * tokens // keys
        longest = _keys_per_query(call, LONGEST_SKEW, is_last=True) * tokens // keys
        tiles = ceil_div(keys, last.block_q) + last.varlen * call.batch // 2
        return query_splits(call, entries * heads * tiles, (typical, longest), last, self.gpu)

    def _tiles(self, name: str, rows: int) -> int:
        """Return how many tiles of so many rows cover one head of one entry of an array."""
        tokens = self.given[name].layout.shape[1]
        if self.call.spec.queries == "packed":
            return tokens // rows + self.call.batch + 1
        return ceil_div(tokens, rows)
