"""A kernel as an ordinary `cuda.jit` dispatcher, for people who launch it themselves."""

from functools import cache
from typing import Any

from cuda.bindings import driver

from ..language.declarations import Config, Kernel
from ._cubins import compiler_required
from ._driver import MAX_DYNAMIC_SHARED, checked


@cache
def get_dispatcher(kernel: Kernel, config: Config, device: int) -> Any:
    with compiler_required():
        from ._compile import jit_kernel

        dispatcher, handle = jit_kernel(kernel, config, device)
    # Numba has no option for more than 48 KB of shared memory.
    checked(driver.cuKernelSetAttribute(MAX_DYNAMIC_SHARED, config.shared_bytes, handle, device))
    return dispatcher
