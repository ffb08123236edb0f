"""Builds the `Call` that describes a public function's arguments, and checks its options."""

import numbers
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..arrays.library import Seed
from ..arrays.operands import read_types
from ..mods.functions import Snapshot
from ..plan.capture_gradients import backward_features
from ..plan.dtypes import check_dtypes
from ..spec.call import Call, Operation, Spec, for_training
from ..spec.element import FLOAT8, Element
from ..spec.features import Features
from ..spec.kernel_config import KernelConfig
from ..spec.layout import dtype_name
from ..spec.scalars import Scalars, check_flag, check_probability, check_window
from ..spec.tensors import SCALES
from .captures import capture_function

USER_FUNCTIONS = "score_mod", "score_mod_derivative", "mask_mod"

_CHOICES = {
    "layout": (("bshd", "bhsd"), '"bshd" or "bhsd"'),
    "backend": (("auto", "cuda", "simulator"), '"auto", "cuda" or "simulator"'),
    "causal": (("bottom_right", "top_left"), 'False, True, "bottom_right" or "top_left"'),
}

Named = dict[str, Any]
Types = tuple[tuple[Any, int], ...]
"""The dtype of each array, in its library's own terms, and its number of axes."""


class SummarisedFunction(NamedTuple):
    """The `mask_mod` that a block summary went through, as it was then."""

    snapshot: Snapshot
    is_float64: bool
    arrays: dict[str, Any]  # the caller's own, of which the summary keeps copies
    shapes: tuple[tuple[str, tuple[int, ...]], ...]  # theirs, as the copies drop broadcast axes


def make_call(operation: Operation, tensors: Named, options: Named, stream: Any = None) -> Call:
    """Return the call for arrays and other options, both by their public names."""
    tensors, options = sort_arguments(operation, tensors, options, stream)
    key = operation, tuple(tensors), read_types(tensors, stream), tuple(options), *options.values()
    try:
        spec, scalars = describe_call(*key)
    except TypeError:  # perhaps from an unhashable option, which deserves a better message
        check_options(options)
        raise
    return Call(spec, tensors, scalars)


def sort_arguments(
    operation: Operation, tensors: Named, options: Named, stream: Any
) -> tuple[Named, Named]:
    """Move the seed, and the arrays that functions capture, from the options to the tensors."""
    get = options.get
    if get("window") is not None:  # a cache would not look at the types inside it
        options = options | {"window": check_window("window", options["window"])}
    if get("seed") is not None or get("dropout"):
        tensors, options = _with_seed(operation, tensors, options)
    if not (get("score_mod") is get("mask_mod") is get("score_mod_derivative") is None):
        tensors, options = _with_captures(tensors, options, stream)
    return tensors, options


@lru_cache(maxsize=1024, typed=True)  # `typed` keeps an accepted True from answering for a 1
def describe_call(
    operation: Operation,
    inputs: tuple[str, ...],
    types: Types,
    names: tuple[str, ...],
    *values: Any,
) -> tuple[Spec, Scalars]:
    """Check the options, which come as their names and then their values, and the dtypes."""
    scalars, options = check_options(dict(zip(names, values, strict=True)))
    if options.get("causal"):
        scalars = scalars._replace(window=(scalars.window[0], 0))
    if "k_cache" in inputs:
        _check_cache_options(inputs, scalars, options)
    flags = tuple(scalars.feature_flags().items())
    return _make_spec(operation, inputs, types, flags, **options), scalars


def check_options(given: Named) -> tuple[Scalars, Named]:
    """Check each option by itself, and return the scalars and the others."""
    options = {name: value for name, value in given.items() if name != "seed"}
    scalars = Scalars.take_from(options)
    for name, value in options.items():
        _check_option(name, value)
    return scalars, options


def _check_option(name: str, value: Any) -> None:
    is_flag = isinstance(value, bool | np.bool_)
    if name == "out_dtype":
        if not isinstance(value, Hashable):
            raise TypeError(f"out_dtype is {value!r}; use a dtype or None")
    elif name == "precision":
        if not (value is None or (isinstance(value, str) and value == "tf32")):
            raise ValueError(f'precision is {value!r}; use None or "tf32"')
    elif name in _CHOICES:
        choices, advice = _CHOICES[name]
        if not (value in choices if isinstance(value, str) else is_flag and name == "causal"):
            raise ValueError(f"{name} is {value!r}; use {advice}")
    elif name == "config":
        if not (value is None or isinstance(value, KernelConfig)):
            raise TypeError(f"config is {value!r}; use a numba_fa.KernelConfig, or None")
    elif name not in USER_FUNCTIONS:
        check_flag(name, value)


def _check_cache_options(inputs: tuple[str, ...], scalars: Scalars, options: Named) -> None:
    for pair in ("k", "v"), ("rotary_cos", "rotary_sin"):
        if len(missing := [name for name in pair if name not in inputs]) == 1:
            raise ValueError(f"{missing[0]} is None; pass both {' and '.join(pair)}, or neither")
    for name in ("k", "cu_seqlens_q") * ("cu_seqlens_k" in inputs):
        if name not in inputs:
            raise ValueError(
                f"cu_seqlens_k was given, but {name} is None; it packs new tokens beside packed "
                "queries"
            )
    if scalars.rotary_interleaved and "rotary_cos" not in inputs:
        raise ValueError("rotary_interleaved is True, but rotary_cos is None; pass the tables")
    if scalars.max_seqlen_q is not None and "cu_seqlens_q" not in inputs:
        raise ValueError(
            "max_seqlen_q was given, but cu_seqlens_q is None; it is for packed queries"
        )
    if options.get("batch_invariant") and scalars.num_splits not in (None, 1):
        raise ValueError(
            f"num_splits is {scalars.num_splits}, but batch_invariant splits no keys; leave it out"
        )
    for name in "tree_mask", "rotary_cos":
        if name in inputs and str(options.get("causal")) == "top_left":
            raise ValueError(
                f'causal is "top_left", but {name} takes the queries for the last tokens; '
                "use causal=True"
            )


@lru_cache(maxsize=1024)
def _make_spec(
    operation: Operation,
    inputs: tuple[str, ...],
    types: Types,
    flags: tuple[tuple[str, bool], ...],
    **options: Any,
) -> Spec:
    dtypes = {name: dtype_name(dtype) for name, (dtype, _) in zip(inputs, types, strict=True)}
    elements = check_dtypes(dtypes, options.get("out_dtype"), options.get("precision"))
    real = elements.real
    fields: dict[str, Any] = dict(flags)
    typed = "alibi_slopes", "bias", "sinks", *SCALES
    fields |= {x: Element(dtypes[x]) for x in typed if x in dtypes}
    fields["scaled"] |= any(x in dtypes for x in SCALES)
    for name in filter(options.get, USER_FUNCTIONS):
        captured = [x for x in inputs if x.startswith(f"{name}'s")]
        kinds = tuple((dtypes[x], types[inputs.index(x)][1]) for x in captured)
        fields[name] = options[name].specialise(kinds, real, bool if name == "mask_mod" else real)
    features = Features(
        has_key_range="key_range" in inputs,
        has_mask="mask" in inputs,
        has_tree="tree_mask" in inputs,
        rotary=Element(dtypes["rotary_cos"]) if "rotary_cos" in inputs else None,
        batch_invariant=bool(options.get("batch_invariant")),
        varlen="cu_seqlens_q" in inputs,
        cached="cache_seqlens" in inputs,
        paged="block_table" in inputs,
        **fields,
    )
    has_packed_keys = "cu_seqlens_k" in inputs and not features.cached
    spec = Spec(
        dtypes[inputs[0]],
        operation,
        inputs,
        _results(operation, inputs, options),
        queries="packed" if "cu_seqlens_q" in inputs else "dense",
        keys="paged" if features.paged else "packed" if has_packed_keys else "dense",
        features=features,
        top_left=str(options.get("causal")) == "top_left",
        heads_first=options.get("layout") == "bhsd",
        deterministic=bool(options.get("deterministic")),
        config=options.get("config") or KernelConfig(),
        backend=options.get("backend", "auto"),
        **elements.elements(),
    )
    if operation == "backward":
        check_differentiable(spec)
    return spec


def _results(operation: Operation, inputs: tuple[str, ...], options: Any) -> tuple[str, ...]:
    if operation == "summary":
        return "summary", *(f"copy of {name}" for name in inputs[2:])
    if operation != "backward":
        has_lse = operation == "merge" or bool(options.get("return_lse"))
        return ("out",) * ("out" not in inputs) + ("lse",) * has_lse
    wanted = [name for name in ("bias", "sinks") if options.get(f"return_d{name}")]
    for name in wanted:
        if name not in inputs:
            raise ValueError(
                f"return_d{name} is True, but {name} is None; pass it, or leave it out"
            )
    return "dq", "dk", "dv", *(f"d{name}" for name in wanted)


def check_differentiable(spec: Spec, wanted: tuple[str, ...] = ()) -> None:
    features = spec.features
    if spec.kv_element.is_float8 or features.scaled:
        what = FLOAT8 if spec.kv_element.is_float8 else "q_scale, k_scale or v_scale"
        raise ValueError(
            f"attention with {what} has no backward pass; train on real values of 16 bits or more"
        )
    backward_features(for_training(spec, wanted) if wanted else spec)


def _with_seed(operation: Operation, tensors: Named, options: Named) -> tuple[Named, Named]:
    """Kernels read the seed from memory, so it can change without a new plan, or in a graph."""
    seed, rate = options.get("seed"), check_probability("dropout", options.get("dropout", 0.0))
    if isinstance(seed, bool | float | str):
        raise TypeError(f"seed is {seed!r}; use an integer, an array that holds one, or None")
    if isinstance(seed, numbers.Integral):
        if not 0 <= int(seed) < 2**64:
            raise ValueError(f"seed is {seed}; use 0 to 2**64 - 1")
        seed = Seed(int(seed))
    if rate and seed is None and operation == "backward":
        raise ValueError(f"dropout is {rate}, but seed is None; pass that of the forward pass")
    seeds = {"seed": Seed(None) if seed is None else seed} if rate else {}
    return tensors | seeds, options | {"seed": None}


def _with_captures(tensors: Named, options: Named, stream: Any) -> tuple[Named, Named]:
    """Replace each function by its snapshot, whose floats become scalars."""
    tensors, options = dict(tensors), dict(options)
    if options.get("score_mod_derivative") is not None and options.get("score_mod") is None:
        raise ValueError("score_mod_derivative was given, but no score_mod; pass both, or neither")
    summarised, floats = options.pop("summarised_function", None), []
    for name in USER_FUNCTIONS:
        if options.get(name) is not None:
            snapshot, arrays = capture_function(name, options[name], tensors["q"])
            if summarised and name == "mask_mod":
                _check_unchanged(summarised, snapshot, arrays, is_float64(tensors["q"], stream))
                options["summarised_shapes"] = summarised.shapes
            tensors |= arrays | tensors  # a block summary has brought its own copies
            options[name] = snapshot._replace(floats=("",) * len(snapshot.floats))
            floats.append((name, snapshot.floats))
    return tensors, options | {"captured_floats": tuple(floats)}


def is_float64(q: Any, stream: Any) -> bool:
    return dtype_name(read_types({"q": q}, stream)[0][0]) == "float64"


def _check_unchanged(made: SummarisedFunction, now: Snapshot, arrays: Named, is_wide: bool) -> None:
    for name, array in arrays.items():
        if made.arrays and array is not made.arrays.get(name):
            raise ValueError(f"{name} is not the array that block_summary read; make a new one")
    if now != made.snapshot or is_wide != made.is_float64:
        raise ValueError(
            "block_summary was made for another precision of q, or other values in mask_mod; "
            "make a new one"
        )
