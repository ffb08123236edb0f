"""Drops the checks of a function's indices where a call's sizes show that they cannot fail.

An unchecked read also takes the array's last axis to be contiguous, so that must hold too.
"""

from dataclasses import replace

from ..mods.ranges import arrays_read_in_range
from ..plan.buffers import SizedCall
from ..spec.call import Spec
from ..spec.layout import Layout
from .call import USER_FUNCTIONS


def without_needless_checks(call: SizedCall) -> Spec:
    spec, features = call.spec, call.spec.features
    if features.varlen or features.cached or features.has_key_range:  # the device has the lengths
        return spec
    summarised = dict(call.scalars.summarised_shapes)
    for name in USER_FUNCTIONS:
        if (function := getattr(features, name)) and (arrays := spec.captured_by(name)):
            shapes = [summarised.get(x, call.layout(x).shape) for x in arrays]
            in_range = arrays_read_in_range(function, call.scores_shape, shapes)
            unchecked = tuple(
                i for i in in_range if _has_contiguous_rows(shapes[i], call.layout(arrays[i]))
            )
            changed = {name: function.replaced(function.frozen, unchecked=unchecked)}
            features = replace(features, **changed)
    return replace(spec, features=features)


def _has_contiguous_rows(shape: tuple[int, ...], layout: Layout) -> bool:
    """The function sees `shape`. A summary's copy of a broadcast axis has only one element."""
    return shape[-1:] <= (1,) or layout.strides[-1] == layout.item_bytes
