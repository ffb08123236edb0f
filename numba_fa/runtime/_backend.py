"""Runs `Work` on a GPU, straight through the driver: Numba's dispatcher takes ten times as long."""

import threading
from collections.abc import Sequence
from typing import Any

from cuda.bindings.driver import cuCtxGetCurrent, cuLaunchKernel

from .._work import Launch, Runner, Work
from ..language.declarations import Config, Kernel
from . import _driver
from ._arguments import ArgumentPacker
from ._cubins import get_cubin

_load_lock = threading.Lock()  # threads that want the same new kernel compile it once
_functions: dict[tuple[Kernel, Config, int], Any] = {}


def prepare(work: Work, device: int) -> Runner:
    """Compile and load all that `work` needs, so that running it only launches."""
    context = int(_driver.primary_context(device))
    launches = [_ready_launch(launch, device) for launch in work.launches]

    def launch_all(addresses: Sequence[int], stream: int) -> None:
        for start, function, blocks, threads, shared_bytes, pack in launches:
            _driver.checked(
                start(
                    function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, pack(addresses), 0
                )
            )

    def run(addresses: Sequence[int], stream: int) -> None:
        if int(cuCtxGetCurrent()[1]) == context:
            launch_all(addresses, stream)
        else:
            with _driver.on_device(device):
                launch_all(addresses, stream)

    return run


def _ready_launch(launch: Launch, device: int) -> tuple[Any, ...]:
    config = launch.config
    function = _function(launch.kernel, config, device)
    start = _driver.launch_early if launch.starts_early else cuLaunchKernel
    pack = ArgumentPacker(launch).pack
    return start, function, launch.blocks, config.threads, config.shared_bytes, pack


def _function(kernel: Kernel, config: Config, device: int) -> Any:
    key = kernel, config, device
    if key not in _functions:
        with _load_lock, _driver.sparing_any_capture():
            if key not in _functions:
                cubin = get_cubin(kernel, config, _driver.describe_device(device).capability)
                _functions[key] = _driver.load_function(cubin, device, config.shared_bytes)
    return _functions[key]
