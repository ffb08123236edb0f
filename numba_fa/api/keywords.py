"""The types of the public keywords, and the keywords that other functions pass on to attention."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict

import numpy as np

from ..spec.scalars import Window
from ..spec.tensors import SCALES, TENSORS
from .block_summary import BlockSummary, MaskMod, add_summary
from .dispatch import Axes

Causal = bool | Literal["bottom_right", "top_left"]
Precision = Literal["tf32"] | None
ScoreMod = Callable[[Any, int, int, int, int], Any]

_ELEMENT_KEYWORDS = *SCALES, "out_dtype", "precision"
_MARKS_OF_ARRAYS = "shape", "__dlpack__", "__cuda_array_interface__"


class Keywords(TypedDict, total=False):
    """The keywords of `attention` for masks, scores and types."""

    scale: float | None
    causal: Causal
    window: Window | None
    key_range: Any
    mask: Any
    bias: Any
    softcap: float | None
    alibi_slopes: Any
    sinks: Any
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None
    block_summary: BlockSummary | None
    layout: Axes
    q_scale: Any
    k_scale: Any
    v_scale: Any
    out_dtype: Any
    precision: Precision


def add_keywords(
    tensors: dict[str, Any], options: dict[str, Any], keywords: Mapping[str, Any]
) -> None:
    """Sort `Keywords` into a call's tensors and its other options."""
    for name, value in keywords.items():
        if name not in Keywords.__annotations__:
            known = ", ".join(Keywords.__annotations__)
            raise TypeError(f"there is no keyword {name!r}; those of attention are {known}")
        if name in _ELEMENT_KEYWORDS:
            continue
        if name not in TENSORS:
            options[name] = value
        elif value is not None and name != "block_summary":
            tensors[name] = value
    add_elements(tensors, options, *map(keywords.get, _ELEMENT_KEYWORDS))
    if (summary := keywords.get("block_summary")) is not None:
        add_summary(tensors, options, summary)


def add_elements(tensors: dict[str, Any], options: dict[str, Any], *values: Any) -> None:
    """Add those of the scales, `out_dtype` and `precision` that were given."""
    for name, value in zip(_ELEMENT_KEYWORDS, values, strict=True):
        if value is not None:
            (tensors if name in SCALES and _is_array(value) else options)[name] = value


def _is_array(value: Any) -> bool:
    if isinstance(value, (int, float, np.generic)):  # Dynamo cannot ask a symbol for attributes
        return False
    return any(hasattr(value, mark) for mark in _MARKS_OF_ARRAYS)
