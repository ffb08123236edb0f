"""Lets XLA cut a call by batch and by head, where it is XLA that chooses the shardings.

XLA lowers a shard's call after the program's list of callbacks is closed. So the callback is listed
beforehand, the shard's call names it by its index, and it finds the job for its arrays' shapes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)

from ...arrays.jax import new_types, run_job
from ...arrays.library import Job
from ...engine.call import USER_FUNCTIONS
from ...spec.call import Spec
from ..sharding import BATCH, HEADS, Roles, roles_of, why_not_split

Jobs = dict[int, Job]  # by device


def why_not_partitioned(spec: Spec, role: str | None) -> str | None:
    if "seed" in spec.inputs or spec.operation == "summary":
        return "dropout and summaries count batches and heads in the whole arrays"
    return why_not_split(role, spec.inputs, any(getattr(spec.features, x) for x in USER_FUNCTIONS))


def shard_count(mesh: Any, axes: Any) -> int:
    """Return how many shards an entry of a `PartitionSpec` makes."""
    return math.prod(mesh.shape[axis] for axis in jax.tree.leaves(axes))


def partitioned(context: Any, spec: Spec, bind: Callable[[Sequence[Any]], Jobs]) -> Any:
    """Return the function to lower for several devices. `bind` takes a shard's inputs."""
    inputs, bound = len(spec.inputs), dict[Any, Jobs]()
    types, names = [*context.avals_in, *context.avals_out], spec.inputs + spec.results
    roles = [
        tuple(
            None if why_not_partitioned(spec, x) else x
            for x in roles_of(n, t.shape, spec.heads_first)
        )
        for n, t in zip(names, types, strict=True)
    ]

    def callback(execution: Any, *buffers: Any) -> tuple[()]:
        run_job(bound[_shapes(buffers[:inputs])], execution, buffers[inputs:], *buffers[:inputs])
        return ()

    context.module_context.add_host_callback(callback)
    index = np.uint64(len(context.module_context.host_callbacks) - 1)
    platform = "cpu" if "cpu" in context.module_context.platforms else "gpu"
    target = f"xla_buffer_python_{platform}_callback"

    def run(*arrays: Any) -> list[Any]:
        jobs = bound[_shapes(arrays)] = bind(arrays)
        return jax.ffi.ffi_call(target, new_types(jobs))(*arrays, index=index)[: len(spec.results)]

    def partition(mesh: Any, given: Sequence[Any], _: Any) -> tuple[Any, ...]:
        cuts = _even_cuts(mesh, getattr(given[0].sharding, "spec", ()), roles, types)
        shardings = [jax.NamedSharding(mesh, jax.P(*map(cuts.get, own))) for own in roles]

        def on_one_shard(*arrays: Any) -> list[Any]:
            # The gradient by an array that several shards hold is the sum of their terms.
            shared = ([x for role, x in cuts.items() if role not in own] for own in roles[inputs:])
            made = zip(run(*arrays), shared, strict=True)
            return [jax.lax.psum(x, tuple(jax.tree.leaves(axes))) for x, axes in made]

        return mesh, on_one_shard, shardings[inputs:], tuple(shardings[:inputs])

    function = custom_partitioning(run)
    function.def_partition(partition, sharding_rule=_rule(roles, types, inputs))
    return function


def _shapes(arrays: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(tuple(x.shape) for x in arrays)


def _sizes(role: str, roles: Sequence[Roles], types: Sequence[Any]) -> list[int]:
    return [x.shape[own.index(role)] for own, x in zip(roles, types, strict=True) if role in own]


def _even_cuts(
    mesh: Any, first: Any, roles: Sequence[Roles], types: Sequence[Any]
) -> dict[Any, Any]:
    """Return the mesh axes that cut each role, as in the first array, if they cut all evenly."""
    cuts = {}
    for role, axes in zip(roles[0], first, strict=False):
        if role and axes and math.gcd(*_sizes(role, roles, types)) % shard_count(mesh, axes) == 0:
            cuts[role] = axes
    return cuts


def _rule(roles: Sequence[Roles], types: Sequence[Any], inputs: int) -> Any:
    """Tell Shardy which axes go together. Q's heads are those of K, times their groups."""
    heads = math.gcd(*_sizes(HEADS, roles, types))
    mappings, whole, sizes = [], list[str](), dict[str, Any]()
    for own, x in zip(roles, types, strict=True):
        factors: list[Any] = []
        for role, size in zip(own, x.shape, strict=True):
            if role == HEADS and size != heads:
                factors.append(CompoundFactor(HEADS, "group"))
                if "group" not in whole:  # Shardy wants them in the order of their first use
                    whole.append("group")
                sizes["group"] = size // heads
            elif role in (BATCH, HEADS):
                factors.append(role)
            else:
                whole.append(f"whole_{len(whole)}")
                factors.append(whole[-1])
        mappings.append(ArrayMapping(*factors))
    operands, results = tuple(mappings[:inputs]), tuple(mappings[inputs:])
    return SdyShardingRule(operands, results, need_replication_factors=(*whole,), **sizes)
