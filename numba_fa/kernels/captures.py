"""The arrays that the caller's own functions read."""

from typing import Annotated, NamedTuple

from ..language.types import Repeated
from ..language.user_functions import CapturedArray


class ScoreCaptures(NamedTuple):
    arrays: Annotated[tuple[CapturedArray, ...], Repeated(CapturedArray, "score_mod.array_count")]


class DerivativeCaptures(NamedTuple):
    arrays: Annotated[
        tuple[CapturedArray, ...], Repeated(CapturedArray, "score_mod_derivative.array_count")
    ]


class MaskCaptures(NamedTuple):
    arrays: Annotated[tuple[CapturedArray, ...], Repeated(CapturedArray, "mask_mod.array_count")]
