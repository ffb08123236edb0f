"""Gives the backward pass a `score_mod`'s derivatives, and memory for its arrays' gradients."""

from dataclasses import replace

import numpy as np

from ..kernels.backward.capture_sums import CaptureSums, GradientCaptures
from ..mods.captured_arrays import captured_array
from ..mods.derivatives import derivative_of, gradients_of
from ..mods.functions import UserFunction
from ..spec.call import Spec
from ..spec.features import Features
from ..spec.gpu import Gpu
from ..spec.launch import Launch
from .bias_gradient import gradient_sums
from .buffers import SizedCall
from .params import captured


def backward_features(spec: Spec) -> Features:
    features = spec.features
    if features.score_mod is None or features.score_mod_derivative:
        return features
    return replace(features, score_mod_derivative=derivative_of(features.score_mod))


def _wanted(spec: Spec) -> dict[int, str]:
    made = spec.results + spec.gradients
    return {i: name for i, name in enumerate(spec.captured_by("score_mod")) if f"d{name}" in made}


def capture_gradients(spec: Spec) -> UserFunction | None:
    """Return the function that adds up the gradients of the arrays, if any are wanted."""
    if not (wanted := _wanted(spec)):
        return None
    if spec.deterministic:
        raise ValueError(
            f"{wanted[min(wanted)]} needs a gradient, which is added up in no fixed order, but the "
            "call must be deterministic; pass its values as bias, or detach it"
        )
    return gradients_of(spec.features.score_mod, tuple(wanted), np.dtype(spec.total).name)


def capture_sums(call: SizedCall, gpu: Gpu) -> tuple[CaptureSums, list[Launch], list[Launch]]:
    """Return where the pass adds its terms, the launches before the pass, and those after it."""
    (arrays, floats), before, after = captured(call, "score_mod"), list[Launch](), list[Launch]()
    for name in _wanted(call.spec).values():
        sums, clear, finish = gradient_sums(call, gpu, name)
        shape, before, after = call.layout(name).shape, before + clear, after + finish
        number = sums.number if sums.layout.size else call.scratch((1,), "int64").number
        arrays += (captured_array(number, shape, sums.layout.strides[4 - len(shape) :]),)
    return CaptureSums(GradientCaptures(arrays, floats)), before, after
