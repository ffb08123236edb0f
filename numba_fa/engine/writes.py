"""Checks the caller's arrays that a call writes to: `out`, and a cache that it appends to."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..arrays.operands import library_of
from ..plan.buffers import Buffers
from ..spec.layout import overlap

_LATENT_ADVICE = (
    ", or for a latent cache, a new v that is the same view of the new k, in the cache's dtype and "
    "with no rotary tables"
)


class WriteChecks:
    def __init__(self, call: Buffers) -> None:
        """Make the checks that depend on the layouts alone."""
        for name in call.spec.written:
            if not (layout := call.layout(name)).has_distinct_elements():
                raise ValueError(
                    f"{name} has strides of {layout.strides} bytes, so its elements may share "
                    "memory; pass an array that is not broadcast or overlapping"
                )
        self._call, spans = call, [x.span for x in call.layouts[: len(call.spec.inputs)]]
        # Two arrays' spans meet if the difference of their addresses is between these limits.
        self._pairs = [
            (i, j, spans[i].start - span.stop, spans[i].stop - span.start)
            for i in map(call.spec.numbers.__getitem__, call.spec.written)
            for j, span in enumerate(spans)
            if j != i
        ]

    def __call__(self, tensors: Mapping[str, Any], addresses: Sequence[int]) -> None:
        """Make the other checks, and tell the arrays' libraries of the coming writes."""
        spec, layouts = self._call.spec, self._call.layouts
        libraries = {name: library_of(tensors[name], name) for name in spec.written}
        for name, library in libraries.items():
            if not library.is_writable(tensors[name]):
                raise ValueError(f"{name} is read-only; pass a writable array")
        for i, j, low, high in self._pairs:  # blocks would read what others have overwritten
            is_near = low < addresses[j] - addresses[i] < high
            if (
                is_near
                and not self._is_one_write(i, j, addresses)
                and overlap(layouts[j], addresses[j], layouts[i], addresses[i])
            ):
                advice = _LATENT_ADVICE if {i, j} == {1, 2} and spec.appends else ""
                raise ValueError(
                    f"{spec.inputs[i]} overlaps {spec.inputs[j]} in memory; "
                    f"pass a separate array{advice}"
                )
        for name, library in libraries.items():
            library.note_written(tensors[name])

    def _is_one_write(self, i: int, j: int, addresses: Sequence[int]) -> bool:
        """Return whether these are the caches, and V is part of K both there and in the new tokens.

        Then appending V only repeats what appending K does.
        """
        call, number = self._call, self._call.spec.numbers
        if {i, j} != {1, 2} or call.spec.features.rotary or not call.spec.appends:
            return False
        return call.layout("k").dtype == call.layout("k_cache").dtype and all(
            addresses[number[v]] == addresses[number[k]]
            and call.layout(v).starts_like(call.layout(k))
            for k, v in (("k", "v"), ("k_cache", "v_cache"))
        )
