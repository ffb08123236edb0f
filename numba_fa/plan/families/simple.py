"""The "simple" family, which runs on any GPU and in any dtype."""

from collections.abc import Iterator
from typing import Any

from ...kernels.simple.backward_simple import attention_backward
from ...kernels.simple.forward_simple import attention_forward
from ...spec.element import Elements
from ...spec.gpu import Gpu
from ...spec.simple import SimpleBackward, SimpleSpecialisation
from .family import Family, Problem, Tiles, decoding_tiles

_TILES = Tiles(64, 32, 4), Tiles(32, 16, 2), Tiles(16, 8, 1)


class Simple(Family):
    name = "simple"
    forward, backward = staticmethod(attention_forward), staticmethod(attention_backward)
    forward_config, backward_config = SimpleSpecialisation, SimpleBackward
    alignment, is_fast = 1, False
    searched_tiles = (32, 64, 128), (16, 32, 64), (2, 4, 8)
    backward_plans = (("q", "kv"),)
    simulated_work, least_work_per_score = 2**24, 32

    def why_not(self, gpu: Gpu, elements: Elements) -> None:
        return None

    def forward_tiles(self, problem: Problem) -> Iterator[Tiles]:
        if problem.packed_rows:
            yield decoding_tiles(32, problem.packed_rows)
        yield from _TILES

    def backward_tiles(self, problem: Problem, gpu: Gpu) -> Iterator[Tiles]:
        yield from _TILES

    def fields(self, problem: Problem, columns: int) -> dict[str, Any]:
        return problem.features.features() | problem.elements.elements() | {"shares_kv": False}

    def padded(self, problem: Problem) -> Problem:
        return problem
