"""Fills in the run-time structs that the forward and the backward kernels share."""

import math
from functools import lru_cache

from ..kernels.common.bias import Bias
from ..kernels.common.captures import (
    Arrays,
    DerivativeCaptures,
    Floats,
    MaskCaptures,
    ScoreCaptures,
)
from ..kernels.common.descale import Descale
from ..kernels.common.divisor import divisor
from ..kernels.common.dropout import dropout_params
from ..kernels.common.faults import Faults
from ..kernels.common.packing import (
    EXTENT_WORDS,
    Packing,
    PackingCheck,
    PackingConfig,
    Starts,
    check_and_rank,
)
from ..kernels.common.pattern import Pattern
from ..kernels.common.rotary import Rotary
from ..kernels.common.scale import split_scale
from ..kernels.common.scoring import Scoring
from ..kernels.common.sequences import Cache, Sequences
from ..kernels.common.tables import PageTable
from ..language.types import ABSENT
from ..mods.captured_arrays import captured_array
from ..runtime.faults import FUNCTIONS
from ..spec.features import Features
from ..spec.launch import FAULT_RECORD, Launch
from ..spec.specialisation import Specialisation
from ..spec.tensors import SCALES
from .buffers import Buffer, SizedCall

_split_scale = lru_cache(maxsize=256)(split_scale)


def faults(call: SizedCall) -> Faults:
    """Return where kernels report a fault, and the public function that its message will name."""
    spec, function = call.spec, "attention"
    if spec.operation == "backward":
        function = "attention_backward"
    elif spec.features.cached:
        function = "attention_with_kvcache"
    elif spec.queries == "packed":
        function = "attention_varlen"
    return Faults(FAULT_RECORD, FUNCTIONS.index(function))


def sequences(call: SizedCall, config: Features) -> Sequences:
    tokens, keys, top_left = call.tokens, call.readable_keys, call.spec.top_left
    diagonal = 0 if top_left else keys - tokens
    if config.transposed:
        tokens, keys, diagonal = keys, tokens, -diagonal
    return Sequences(
        tokens,
        keys,
        diagonal,
        top_left,
        call["key_range"].integers() if config.has_key_range else ABSENT,
        cache(call, config) if config.cached else ABSENT,
        packing(call) if config.varlen else ABSENT,
        faults(call) if config.checks_in_tasks else ABSENT,
    )


def cache(call: SizedCall, config: Features) -> Cache:
    appended = int(call.spec.appends) if config.varlen else call.appended
    pages: PageTable = ABSENT
    if config.paged:
        table, (count, page_size, _, _) = call["block_table"], call.k.layout.shape
        pages = PageTable(table.integers(), table.layout.shape[1], count, divisor(page_size))
    return Cache(call["cache_seqlens"].integers(), appended, call.readable_keys, pages)


def packing(call: SizedCall) -> Packing:
    words = call.shared_scratch("extents", (1 + EXTENT_WORDS * (call.batch + 1),), "int32")
    return Packing(words.number, call.batch)


def packing_check(call: SizedCall) -> PackingCheck:
    q = k = Starts(call["cu_seqlens_q"].integers(), call.q.layout.shape[1], call.tokens, True)
    if call.spec.keys == "packed":
        is_backward = call.spec.operation == "backward"
        k = Starts(call["cu_seqlens_k"].integers(), call.k.layout.shape[1], call.keys, is_backward)
    elif "cu_seqlens_k" in call.spec.inputs:  # otherwise any new keys are packed as the queries are
        k = Starts(call["cu_seqlens_k"].integers(), call.appended, call.appended, True)
    return PackingCheck(packing(call), q, k, faults(call), call.spec.appends)


def packing_launches(call: SizedCall) -> list[Launch]:
    """Return the check of `cu_seqlens`, which must come before any kernel that reads them."""
    if call.spec.queries != "packed":
        return []
    return [Launch(check_and_rank, PackingConfig(), packing_check(call), 1)]


def rotary(call: SizedCall) -> Rotary:
    if not call.spec.features.rotary:
        return ABSENT
    cos, sin = call["rotary_cos"], call["rotary_sin"]
    return Rotary(cos.table(), sin.table(), cos.layout.shape[1], call.scalars.rotary_interleaved)


def scoring(call: SizedCall, config: Specialisation) -> Scoring:
    # A derivative that the user did not write has the captures of `score_mod` itself.
    owner = "score_mod_derivative" if call.spec.features.score_mod_derivative else "score_mod"
    return Scoring(
        _split_scale(config, call.scalars, call.head_dim),
        call["alibi_slopes"].table(trailing_axes=2) if config.alibi_slopes else ABSENT,
        _bias(call["bias"]) if config.bias else ABSENT,
        ScoreCaptures(*captured(call, "score_mod")) if config.score_mod else ABSENT,
        DerivativeCaptures(*captured(call, owner)) if config.score_mod_derivative else ABSENT,
        call["sinks"].table(trailing_axes=2) if config.sinks else ABSENT,
        dropout_params(call["seed"].number, call.scalars) if config.dropout else ABSENT,
        descale(call, config),
    )


def _bias(bias: Buffer) -> Bias:
    (*steps, key), width = bias.strides(4), bias.layout.item_bytes
    is_aligned = math.gcd(bias.layout.misalignment, *steps) % (2 * width) == 0
    return Bias(bias.table(), key == width and is_aligned)


def descale(call: SizedCall, config: Features) -> Descale:
    if not config.scaled:
        return ABSENT
    tables = (call[x].table(trailing_axes=2) if getattr(config, x) else ABSENT for x in SCALES)
    return Descale(call.scalars.k_scale or 1.0, call.scalars.v_scale or 1.0, *tables)


def pattern(call: SizedCall, config: Features) -> Pattern:
    return Pattern(
        call["mask"].table() if config.has_mask else ABSENT,
        MaskCaptures(*captured(call, "mask_mod")) if config.mask_mod else ABSENT,
    )


def captured(call: SizedCall, function: str) -> tuple[Arrays, Floats]:
    shapes, arrays = dict(call.scalars.summarised_shapes), []
    for name in call.spec.captured_by(function):
        number, layout = call[name]
        if not layout.size:  # an index into it fails, but only after reading the first element
            number = call.scratch((1,), "int64").number
        arrays.append(captured_array(number, shapes.get(name, layout.shape), layout.strides))
    floats = dict(call.scalars.captured_floats)[function]
    return tuple(arrays), getattr(call.spec.features, function).float_arguments(floats)
