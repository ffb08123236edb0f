"""The problem that every step of the ladder is given, and the check of its result."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ... import LADDER, reference
from ...plan.families.family import Problem
from ...plan.tiles import specialise
from ...spec.element import Elements
from ...spec.features import Features
from ...spec.gpu import Gpu
from ...spec.layout import numpy_dtype
from ...spec.specialisation import Specialisation

Steps = dict[str, Specialisation]


class LadderCase(NamedTuple):
    dtype: str
    head_dim: int
    causal: bool

    def steps(self, names: Iterable[str], gpu: Gpu) -> tuple[Steps, list[str]]:
        """Return the steps that run on `gpu`, and the reasons why the others do not."""
        steps, reasons, features = {}, [], Features(causal=self.causal)
        problem = Problem(Elements(self.dtype), self.head_dim, self.head_dim, features)
        for name in names:
            try:
                steps[name] = specialise(LADDER[name], gpu, problem)
            except ValueError as error:
                reasons.append(f'Left out "{name}": {str(error).removeprefix("config: ")}')
        return steps, reasons

    def inputs(self, batch: int, tokens: int, heads: int) -> Any:
        shape = 3, batch, tokens, heads, self.head_dim
        values = np.random.default_rng(0).standard_normal(shape, np.float32)
        return values.astype(numpy_dtype(self.dtype))

    def checker(self, inputs: Any) -> Callable[[str, Any], None]:
        """Return a check that allows an error of one unit in the last place of the largest |v|."""
        exact = reference.attention(*inputs, causal=self.causal)
        allowed = np.spacing(np.abs(inputs[2]).max()).astype(float)

        def check(name: str, out: Any) -> None:
            if not (error := np.abs(out - exact).max()) <= allowed:
                raise RuntimeError(f'step "{name}" is wrong: its error is {error}, over {allowed}')

        return check

    def __str__(self) -> str:
        return f"{self.dtype}, head_dim {self.head_dim}, {'' if self.causal else 'not '}causal"
