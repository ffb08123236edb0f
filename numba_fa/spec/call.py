"""The one description of a call, which everything below the public functions reads."""

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from .element import Elements
from .features import Features
from .frozen import frozen
from .kernel_config import KernelConfig
from .scalars import Scalars

Operation = Literal["forward", "backward", "merge", "summary"]
Storage = Literal["dense", "packed", "paged"]


@frozen()
class Spec(Elements):
    """What a call computes. It holds no length, so calls of all sizes share it and its program."""

    operation: Operation
    inputs: tuple[str, ...]  # the names of the caller's arrays, which are keys of `TENSORS`
    results: tuple[str, ...]  # the names of the arrays that the call makes
    queries: Storage
    keys: Storage
    features: Features
    top_left: bool  # the diagonal starts in that corner, and does not end in the opposite one
    heads_first: bool  # the layout is "bhsd"
    deterministic: bool
    config: KernelConfig
    backend: str
    gradients: tuple[str, ...] = ()  # the results of a backward pass that is going to follow

    @cached_property
    def numbers(self) -> dict[str, int]:
        """Each array's place among the call's buffers, where the inputs come before the results."""
        return {name: i for i, name in enumerate(self.inputs + self.results)}

    @cached_property
    def qkv(self) -> tuple[str, str, str]:
        """The names of the arrays that are attended. A block summary is made without V."""
        if "k_cache" in self.inputs:
            return "q", "k_cache", "v_cache"
        return "q", "k", "v" if "v" in self.inputs else "k"

    @cached_property
    def appends(self) -> bool:
        return "k_cache" in self.inputs and "k" in self.inputs

    @cached_property
    def written(self) -> tuple[str, ...]:
        """The names of the user's arrays that the call writes to."""
        is_given_out = self.operation == "forward" and "out" in self.inputs
        return ("k_cache", "v_cache") * self.appends + ("out",) * is_given_out

    @cached_property
    def sized_by_max_seqlen(self) -> str | None:
        """The name of an argument whose size follows from `max_seqlen_q` and `max_seqlen_k`."""
        names = [name for name in ("mask", "bias") if name in self.inputs]
        return names[0] if names else "mask_mod" if self.features.mask_mod else None

    def captured_by(self, function: str) -> list[str]:
        """Return the names of the arrays that one of the user's functions reads."""
        return [name for name in self.inputs if name.startswith(f"{function}'s")]


class Call(NamedTuple):
    spec: Spec
    tensors: dict[str, Any]  # the arrays, of any library, in the order of `spec.inputs`
    scalars: Scalars


@lru_cache(maxsize=1024)
def for_training(spec: Spec, differentiated: tuple[str, ...] = ()) -> Spec:
    """Return a forward spec that also makes the lse, for gradients by the named inputs."""
    candidates = "bias", "sinks", *spec.captured_by("score_mod")  # no other capture moves `out`
    optional = (f"d{name}" for name in candidates if name in differentiated)
    gradients = ("dq", "dk", "dv", *optional) if differentiated else ()
    return replace(spec, results=("out", "lse"), gradients=gradients)


@lru_cache(maxsize=1024)
def backward_of(
    spec: Spec, has_dlse: bool = False, deterministic: bool = False, given: tuple[str, ...] = ()
) -> Spec:
    """Return the spec that makes `spec.gradients`. It also takes dout, out, lse and any dlse.

    The `given` gradients come last among its inputs, as new arrays of any strides to be filled.
    """
    lses = ("lse", "dlse") if has_dlse else ("lse",)
    return replace(
        spec,
        operation="backward",
        inputs=(*spec.inputs, "dout", "out", *lses, *given),
        results=tuple(name for name in spec.gradients if name not in given),
        deterministic=spec.deterministic or deterministic,
        config=backward_config(spec.config),
        gradients=(),
        out_dtype=None,
    )


def backward_config(forward: KernelConfig) -> KernelConfig:
    """Keep only the kernel, since tiles and switches that suit the forward pass would not fit.

    "wgmma" is the default wherever it fits, and its backward pass does not fit every head.
    """
    return KernelConfig(None if forward.kernel == "wgmma" else forward.kernel)
