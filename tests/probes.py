"""For small test kernels that read one array and write another."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numba_fa.language.types import ElementPointer

from .support import run_kernel


@dataclass(frozen=True)
class Probe:
    element: Any = np.uint32
    function: Any = None
    threads: int = 32
    shared_bytes: int = 1024


class Arrays(NamedTuple):
    source: ElementPointer
    target: ElementPointer


def probe(backend, kernel, config, source, target_shape, blocks=1):
    target = np.zeros(target_shape, config.element)
    run_kernel(backend, kernel, config, Arrays(0, 1), [source.copy(), target], blocks)
    return target
