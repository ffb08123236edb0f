"""Gives the backward pass a `score_mod`'s derivatives, and memory for its arrays' gradients."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..kernels.backward.capture_sums import CaptureSums, GradientCaptures
from ..mods.captured_arrays import captured_array
from ..mods.derivatives import derivative_of, gradients_of
from ..spec.call import Spec
from ..spec.features import Features
from ..spec.gpu import Gpu
from ..spec.launch import Launch
from .bias_gradient import gradient_sums
from .buffers import SizedCall
from .params import captured


def backward_features(spec: Spec) -> Features:
    """Return the call's features, with the functions that differentiate any `score_mod`."""
    features = spec.features
    if features.score_mod is None:
        return features
    derivative = features.score_mod_derivative or derivative_of(features.score_mod)
    return replace(features, score_mod_derivative=derivative, **_capture_gradients(spec))


def _wanted(spec: Spec) -> dict[int, str]:
    made = spec.results + spec.gradients
    return {i: name for i, name in enumerate(spec.captured_by("score_mod")) if f"d{name}" in made}


def _capture_gradients(spec: Spec) -> dict[str, Any]:
    """Return the features that add up the gradients of the arrays, if any are wanted."""
    if not (wanted := _wanted(spec)):
        return {}
    if spec.deterministic:
        raise ValueError(
            f"{wanted[min(wanted)]} needs a gradient, which is added up in no fixed order, but the "
            "call must be deterministic; pass its values as bias, or detach it"
        )
    score_mod, total = spec.features.score_mod, np.dtype(spec.total).name
    function, sums_diagonals = gradients_of(score_mod, tuple(wanted), total)
    return {"capture_gradients": function, "sums_diagonals": sums_diagonals}


def capture_sums(call: SizedCall, gpu: Gpu) -> tuple[CaptureSums, list[Launch], list[Launch]]:
    """Return where the pass adds its terms, the launches before the pass, and those after it."""
    (arrays, floats), before, after = captured(call, "score_mod"), list[Launch](), list[Launch]()
    for name in _wanted(call.spec).values():
        sums, clear, finish = gradient_sums(call, gpu, name)
        shape, before, after = call.layout(name).shape, before + clear, after + finish
        number = sums.number if sums.layout.size else call.scratch((1,), "int64").number
        arrays += (captured_array(number, shape, sums.layout.strides[4 - len(shape) :]),)
    return CaptureSums(GradientCaptures(arrays, floats)), before, after
