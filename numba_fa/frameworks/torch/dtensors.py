"""Runs a call on DTensors as a call on each rank's local tensors, with no communication."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ...engine.call import USER_FUNCTIONS
from ...plan.results import lse_shape
from ...spec.call import Operation
from ..sharding import roles_of, why_not_split
from .seed import draw_seed

Named = dict[str, Any]


def call_on_shards(
    call: Callable[..., Any], operation: Operation, tensors: Named, options: Named, stream: Any
) -> list[Any]:
    """Run `call` on this rank's shards, and return its results as DTensors.

    The first array sets the sharding. A plain tensor counts as replicated.
    """
    sharding = _Sharding(operation, tensors, options)
    written = ("out",) * (operation == "forward") + ("k_cache", "v_cache") * ("k" in tensors)
    local = {name: sharding.to_local(name, x, name in written) for name, x in tensors.items()}
    if options.get("dropout"):
        seed = options.get("seed")
        seed = seed.full_tensor() if isinstance(seed, DTensor) else seed
        if seed is None and operation == "forward":
            seed = sharding.on_all_replicas(draw_seed(local["q"].device))
        # Each part counts its own batches and heads from 0, so it needs a seed of its own.
        options = options | {"seed": seed if seed is None else seed ^ sharding.seed_offset()}

    first = next(iter(tensors.values()))
    shapes = {"lse": sharding.lse_shape, "out": first.shape}
    if operation == "backward":
        wanted = ["q", "k", "v", *(x for x in ("bias", "sinks") if options.get(f"return_d{x}"))]
        shapes = {name: tensors[name].shape for name in wanted}
    elif "out" not in tensors:
        shapes = {name: shapes[name] for name in ("out", "lse")}
    made = zip(call(operation, local, options, stream), shapes.items(), strict=False)
    return [
        DTensor.from_local(x, sharding.mesh, sharding.placements(*like, Partial()))
        for x, like in made
    ]


class _Sharding:
    """This records whether each axis of the mesh shards the batch, the heads or nothing."""

    def __init__(self, operation: Operation, tensors: Named, options: Named) -> None:
        name, first = next(iter(tensors.items()))
        if not isinstance(first, DTensor):
            raise TypeError(f"{name} is no DTensor, but another argument is; make it one")
        if operation == "summary":
            raise TypeError("block_summary takes no DTensor; pass the mask to attention itself")
        self.mesh, self._heads_first = first.device_mesh, options.get("layout") == "bhsd"
        self.lse_shape = lse_shape(tuple(first.shape), self._heads_first)
        own = roles_of(name, tuple(first.shape), self._heads_first)
        # An axis of one rank cuts nothing, however it is marked.
        self._sizes = [self.mesh.size(axis) for axis in range(self.mesh.ndim)]
        sizes = zip(first.placements, self._sizes, strict=True)
        placements = [x if size > 1 else Replicate() for x, size in sizes]
        self._roles = [own[x.dim] if type(x) is Shard else None for x in placements]
        has_functions = any(options.get(x) is not None for x in USER_FUNCTIONS)
        for placement, role in zip(placements, self._roles, strict=True):
            reason = not placement.is_replicate() and why_not_split(role, tensors, has_functions)
            if reason:
                more = "" if role else ", or for shards of tokens use context_parallel_attention"
                raise ValueError(
                    f"{name} is placed as {first.placements}, but {reason}; redistribute it{more}"
                )

    def placements(self, name: str, shape: Any, if_whole: Any) -> list[Any]:
        """Return an array's placements, with `if_whole` where it lacks the sharded axis."""
        own, placements = roles_of(name, tuple(shape), self._heads_first), []
        for role in self._roles:
            if role is None or role not in own:
                placements.append(if_whole if role else Replicate())
                continue
            parts = math.prod([self._sizes[i] for i, x in enumerate(self._roles) if x == role])
            if shape[own.index(role)] % parts:
                raise ValueError(
                    f"{name} is {tuple(shape)}, so its {role} cannot make {parts} equal parts"
                )
            placements.append(Shard(own.index(role)))
        return placements

    def to_local(self, name: str, x: Any, is_written: bool) -> Any:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}, beside a DTensor; pass a tensor")
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.mesh, [Replicate()] * self.mesh.ndim)
        wanted = self.placements(name, x.shape, Replicate())
        if x.device_mesh != self.mesh:
            raise ValueError(f"{name} is on {x.device_mesh}; use the others' {self.mesh}")
        if list(x.placements) != wanted:
            pairs = zip(x.placements, wanted, self._sizes, strict=True)
            if all(own == other or size == 1 for own, other, size in pairs):
                x = DTensor.from_local(x.to_local(), self.mesh, wanted)
            elif is_written:  # the call would write to a copy
                raise ValueError(
                    f"{name} is written to, and placed as {x.placements}; use {wanted}"
                )
            x = x.redistribute(self.mesh, wanted)
        return x.to_local(grad_placements=self.placements(name, x.shape, Partial()))

    def on_all_replicas(self, seed: Any) -> Any:
        """Make the ranks that hold the same part agree on a seed, whatever each has drawn."""
        placements = [Replicate() if role else Partial("max") for role in self._roles]
        return DTensor.from_local(seed, self.mesh, placements).full_tensor()

    def seed_offset(self) -> int:
        """Return 31 bits that differ between the parts, and are equal on a part's replicas."""
        part = 0
        for axis, role in enumerate(self._roles):
            if role:
                part = part * self._sizes[axis] + self.mesh.get_local_rank(axis)
        return part * 0x9E3779B9 % 2**31
