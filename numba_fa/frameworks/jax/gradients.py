"""Reverse mode for every operation: its gradients, or the reason why it has none.

That error waits for the backward pass, since the loss may turn out not to depend on the results.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ...engine.call import check_differentiable
from ...spec.call import Spec, backward_of, for_training
from ...spec.tensors import has_gradient
from .primitive import Static, run

_with_rules = jax.custom_vjp(run, nondiff_argnums=(0,))
# Without `jit`, a `custom_vjp` fails in an eager `shard_map`, and inside its own rules if `vmap`
# was given a NumPy array.
differentiable = jax.jit(_with_rules, static_argnums=0)


def _run_and_save(static: Static, *primals: Any) -> Any:
    arrays = [x.value for x in primals]
    # The names are a dict's keys, because JAX does not trace those.
    wanted = {
        name: None
        for name, x in zip(static.spec.inputs, primals, strict=True)
        if x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating)
    }
    results = differentiable(static, *arrays)  # so that a second derivative gets its error
    return results, (wanted, arrays, results)


def _gradients(static: Static, saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    wanted, arrays, results = saved
    given = [None if isinstance(x, SymbolicZero) else x for x in cotangents]
    if not wanted or all(x is None for x in given):
        return (None,) * len(arrays)
    if static.spec.operation not in ("forward", "merge"):
        raise TypeError(
            "numba_fa's gradients have no gradient of their own; take no second derivative"
        )
    dout, dlse = given
    if dout is None:
        dout = jnp.zeros_like(results[0])
    if static.spec.operation == "merge":
        return _of_merge(arrays, dout, dlse, static.spec.heads_first)
    _check_wanted(static.spec, wanted)
    spec = backward_of(for_training(static.spec, tuple(wanted)), dlse is not None)
    dtype = arrays[0].dtype  # the kernels take dout and out in q's, whatever `out_dtype` was
    more = dout.astype(dtype), results[0].astype(dtype), results[1], *[dlse] * (dlse is not None)
    made = differentiable(Static(spec, static.scalars), *arrays, *more)
    gradients = dict(zip(spec.results, made, strict=True))
    return tuple(gradients.get(f"d{name}") for name in static.spec.inputs)


def _check_wanted(spec: Spec, wanted: Collection[str]) -> None:
    for name in spec.inputs:
        if name in wanted and not has_gradient(spec.operation, spec.inputs, name):
            raise ValueError(
                f"{name} needs a gradient, which numba_fa has only for q, k, v, bias, sinks and "
                "captured arrays of attention and attention_varlen, and for merge_attention; pass "
                "it through jax.lax.stop_gradient"
            )
    check_differentiable(spec, tuple(wanted))


def _of_merge(parts: Sequence[Any], dout: Any, dlse: Any, heads_first: bool) -> tuple[Any, ...]:
    """Return a merge's gradients. It is a softmax over the lses, applied to the outputs."""
    outs, lses = jnp.stack(parts[: len(parts) // 2]), jnp.stack(parts[len(parts) // 2 :])
    real = jnp.float64 if outs.dtype == jnp.float64 else jnp.float32

    def other_order(x: Any) -> Any:
        """Turn the axes of an lse into those of an output's rows, or back."""
        return x.mT if dout.ndim == 3 or (dout.ndim == 4 and not heads_first) else x

    has_keys = ~jnp.isinf(lses)  # the output of any other part may hold anything
    weights = jax.nn.softmax(lses.astype(real), axis=0, where=has_keys)
    outs = jnp.where(other_order(has_keys)[..., None], outs, 0)
    dweights = other_order((outs.astype(real) * dout.astype(real)[None]).sum(-1))
    dlses = dweights - (weights * dweights).sum(0, keepdims=True)
    if dlse is not None:
        dlses += dlse.astype(real)[None]
    douts = other_order(weights)[..., None] * dout.astype(real)[None]
    return *douts.astype(outs.dtype), *(weights * dlses).astype(jnp.float32)


_with_rules.defvjp(_run_and_save, _gradients, symbolic_zeros=True)
