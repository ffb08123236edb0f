"""The operators in `torch.ops.numba_fa`, for `torch.compile`, export and dispatch modes.

Each takes a list of tensors, and then the options as `encoding` gives them.
"""

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils.flop_counter import register_flop_formula

from ...engine.call import make_call
from ...engine.program import run
from ...plan.results import result_type
from ...spec import call as calls
from ...spec.call import Call, Operation, Spec, backward_of, for_training
from ...spec.kernel_config import KernelConfig
from ...spec.layout import HOST, Layout, dtype_name, layout_of
from ...spec.scalars import Scalars
from .cache_views import caches_of, guard_offsets, refill_copies, write_to_bases
from .encoding import Encoded, decode, encode
from .flops import count_flops
from .gradients import (
    backward_tensors,
    gradients_by_input,
    merge_gradients,
    no_second_derivative,
    save_attention,
)
from .lifted import rebuild_functions
from .seed import draw_seed

Named = dict[str, Any]

_PARAMETERS = "Tensor[] tensors, str options, SymInt[] integers, float[] reals"
_CACHE_PARAMETERS = ", Tensor(a!)[] written, Tensor[] originals, SymInt[] k_view, SymInt[] v_view"

call_untraced = torch.compiler.disable(
    lambda function, *arguments: function(*arguments),
    reason="numba_fa keeps score_mod, mask_mod, out, stream, NumPy values and bad arguments out "
    "of a graph",
)


def call_operator(operation: Operation, tensors: Named, options: Named) -> Any:
    """Call the operator for arguments that fit a graph. `torch.compile` traces this."""
    seed, rate = options.get("seed"), options.get("dropout")
    has_dropout = isinstance(rate, (int, float, torch.SymFloat)) and rate > 0
    if has_dropout and seed is None and operation == "forward":
        seed = draw_seed(tensors["q"].device)
    if isinstance(seed, torch.Tensor):
        tensors, options = {**tensors, "seed": seed}, {**options, "seed": None}
    return _invoke(operation, tensors, encode(list(tensors), options))


@dataclass(eq=False)
class _Opaque:
    """A call that no graph can hold. Its operator gets a key, and autograd keeps this alive."""

    spec: Spec
    scalars: Scalars
    seed: Any


_opaque_calls: WeakValueDictionary[int, _Opaque] = WeakValueDictionary()
_keys = count()  # never used twice, so that an old key cannot find another call


def call_opaque_operator(call: Call) -> Any:
    tensors = {name: x for name, x in call.tensors.items() if isinstance(x, torch.Tensor)}
    seed, key = None if "seed" in tensors else call.tensors.get("seed"), next(_keys)
    opaque = _opaque_calls[key] = _Opaque(call.spec, call.scalars, seed)
    return _invoke(opaque.spec.operation, tensors, encode(list(tensors), {"key": key}))


def _find_opaque(key: int) -> _Opaque:
    if (opaque := _opaque_calls.get(key)) is None:
        raise RuntimeError(
            "a traced or exported graph cannot hold score_mod or mask_mod; use bias or mask in "
            "their place"
        )
    return opaque


def _invoke(operation: Operation, tensors: Named, encoded: Encoded) -> Any:
    given = list(tensors.values())
    if "k_cache" not in tensors:
        return _OPERATORS[operation](given, *encoded)
    if "k" not in tensors:
        return _with_kvcache(given, *encoded, [], [], [], [])
    for cache in given[1:3]:
        guard_offsets(cache)
    return _with_kvcache(given[:1] + given[3:], *encoded, given[1:3], [], [], [])


def unpack(arguments: tuple[Any, ...]) -> tuple[Named, Named]:
    """Return an operator's tensors by name, and its options."""
    given, text, integers, reals, *written = arguments
    options, caches = decode(text, integers, reals), caches_of(*written) if written else []
    return dict(zip(options.pop("inputs"), [given[0], *caches, *given[1:]], strict=True)), options


def _call_of(operation: Operation, tensors: Named, options: Named) -> Call:
    if "key" in options:
        opaque = _find_opaque(options["key"])
        tensors = {name: tensors.get(name, opaque.seed) for name in opaque.spec.inputs}
        call = Call(opaque.spec, tensors, opaque.scalars)
    else:
        if options.get("config") is not None:
            options["config"] = _config_of(**options["config"])
        if "seed" in tensors:
            options["seed"] = tensors.pop("seed")
        rebuild_functions(tensors, options)
        more = options.pop("capture_gradients", ())
        call = make_call(operation, tensors, options)
        if more:
            call = call._replace(spec=replace(call.spec, results=call.spec.results + more))
    return call._replace(spec=for_training(call.spec)) if operation == "forward" else call


_config_of = lru_cache(maxsize=256)(KernelConfig)


def _run(operation: Operation, *arguments: Any) -> Any:
    if caches := arguments[4:6]:
        refill_copies(*caches)
    call = _call_of(operation, *unpack(arguments))
    if operation == "backward" and torch.are_deterministic_algorithms_enabled():
        call = call._replace(spec=replace(call.spec, deterministic=True))
    results = run(call)
    return tuple(results) if operation in ("forward", "merge") else results


def _outline(operation: Operation, tensors: Named, options: Named) -> Call:
    """Return the call without its numbers, which may be symbols, and shape no result."""
    if "key" not in options:
        flags = {name: x for name, x in options.items() if name.startswith("return_") and x is True}
        layout = "bhsd" if options.get("layout") == "bhsd" else "bshd"
        kept = {name: options.get(name) for name in ("out_dtype", "capture_gradients")}
        options = flags | kept | {"layout": layout}
    return _call_of(operation, dict(tensors), options)


def _fake(operation: Operation, *arguments: Any) -> Any:
    tensors, options = unpack(arguments)
    # One meta tensor sends a call here, where the results hold nothing.
    if len(devices := sorted({str(x.device) for x in tensors.values()})) > 1:
        raise ValueError(f"the tensors are on {' and '.join(devices)}; use one device")
    spec, given, _ = _outline(operation, tensors, options)
    layouts = [_symbolic_layout(tensors.get(name, arguments[0][0]), operation) for name in given]
    types = [result_type(spec, layouts, name) for name in spec.results]
    results = [arguments[0][0].new_empty(shape, dtype=getattr(torch, x)) for shape, x in types]
    return tuple(results) if operation in ("forward", "merge") else results


def _symbolic_layout(x: Any, operation: Operation) -> Layout:
    """Only a summary's shape depends on strides, and reading them puts guards on the sizes."""
    if operation == "summary":
        return layout_of.__wrapped__((x.shape, x.stride(), False, x.dtype, HOST, 0))
    return Layout(tuple(x.shape), (), dtype_name(x.dtype), x.element_size(), HOST, 0)


def _flops(operation: Operation, *arguments: Any, out_val: Any = None) -> int:
    tensors, options = unpack(arguments)
    spec, _, scalars = _outline(operation, tensors, options)
    return count_flops(spec, tensors, options.get("max_seqlen_k", scalars.max_seqlen_k))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    tensors, ctx.options = unpack(inputs)
    ctx.wanted = tuple(name for name, x in tensors.items() if x.requires_grad)
    ctx.opaque = _find_opaque(ctx.options["key"]) if "key" in ctx.options else None
    save_attention(ctx, tensors, *output)


def _gradients(ctx: Any, dout: Any, dlse: Any) -> tuple[Any, ...]:
    tensors, options = backward_tensors(ctx, dout, dlse), dict(ctx.options)
    if ctx.opaque:
        spec = backward_of(for_training(ctx.opaque.spec, ctx.wanted), dlse is not None)
        tensors = {name: tensors.get(name, ctx.opaque.seed) for name in spec.inputs}
        names, made = spec.results, call_opaque_operator(Call(spec, tensors, ctx.opaque.scalars))
    else:
        optional = [name for name in ("bias", "sinks") if name in ctx.wanted]
        kernel = (options["config"] or {}).get("kernel")
        options |= {f"return_d{name}": True for name in optional} | {"out_dtype": None}
        options["config"] = calls.backward_config(KernelConfig(kernel))
        more = [f"d{name}" for name in ctx.wanted if name.startswith("score_mod's")]
        made = call_operator("backward", tensors, options | {"capture_gradients": more})
        names = "dq", "dk", "dv", *(f"d{name}" for name in optional), *more
    return _with_no_others(ctx, gradients_by_input(ctx, names, made))


def _with_no_others(ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
    """Return the tensors' gradients, and None in the shape of each other argument."""
    others = ctx.needs_input_grad[1:]
    return gradients, *([None] * len(x) if isinstance(x, list) else None for x in others)


def _save_merge(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.heads_first = _outline("merge", *unpack(inputs)).spec.heads_first
    ctx.save_for_backward(*inputs[0])


def _define(name: str, operation: Operation, writes_caches: bool = False) -> Any:
    results = "(Tensor, Tensor)" if operation in ("forward", "merge") else "Tensor[]"
    more = _CACHE_PARAMETERS * writes_caches
    operator = torch.library.custom_op(
        f"numba_fa::{name}",
        lambda *arguments: _run(operation, *arguments),
        mutates_args=["written"] * writes_caches,
        schema=f"({_PARAMETERS}{more}) -> {results}",
    )
    operator.register_fake(partial(_fake, operation))
    if operation in ("forward", "backward"):
        packet = getattr(torch.ops.numba_fa, name)
        register_flop_formula(packet, get_raw=True)(partial(_flops, operation))
    return operator


_with_kvcache = _define("attention_with_kvcache", "forward", writes_caches=True)
_with_kvcache.register_torch_dispatch(FunctionalTensorMode, write_to_bases)
_OPERATORS = {
    "forward": _define("attention", "forward"),
    "backward": _define("attention_backward", "backward"),
    "merge": _define("merge_attention", "merge"),
    "summary": _define("block_summary", "summary"),
}
_OPERATORS["forward"].register_autograd(_gradients, setup_context=_save)
_OPERATORS["backward"].register_autograd(no_second_derivative)
_OPERATORS["merge"].register_autograd(
    lambda ctx, *gradients: _with_no_others(ctx, merge_gradients(ctx, *gradients)),
    setup_context=_save_merge,
)
