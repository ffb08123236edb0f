"""Report the GPU, the versions of what is installed, and what is missing."""

import platform
from contextlib import suppress
from importlib.util import find_spec

from .. import __version__
from ..compiler import toolchain
from ..compiler.cubin_cache import cache_folder, why_unwritable
from ..compiler.cubins import compiler_required
from ..engine import autotune_cache
from ..kernels.passes.copy import CopyConfig, copy_rows
from ..plan.families.family import Problem
from ..plan.tiles import specialise
from ..runtime.availability import why_no_gpu
from ..spec.element import Elements
from ..spec.features import Features
from ..spec.kernel_config import KernelConfig

_BASE = ("numpy", "greenlet", "ml_dtypes")
_ARRAY_LIBRARIES = ("cupy", "cupy-cuda12x", "cupy-cuda13x", "torch", "jax")


def run() -> int:
    _show("numba_fa", __version__)
    _show("Python", platform.python_version())
    for name in (*_BASE, *_ARRAY_LIBRARIES):
        if version := toolchain.package_version(name):
            _show(name, version)
    for name, version in toolchain.compiler_versions().items():
        if not name.startswith("lib"):
            _show(name, version)
    with suppress(RuntimeError):  # there is no home folder; the warning below says so
        _show("Cubin cache", str(cache_folder()))
    if reason := why_unwritable(cache_folder) or why_unwritable(autotune_cache.folder):
        _show("Warning", f"numba_fa {reason}")

    missing = [why_no_gpu()]
    if missing[0] is None:
        capability = _show_gpus()
        if not find_spec("cupy"):
            missing.append(f"CuPy, which the demo times with: {toolchain.INSTALL_HINT}")
    else:
        capability = (8, 0)
        _show("GPU", "none in use; host arrays run in the simulator")
    if not toolchain.missing_packages():
        missing.append(_why_no_compiler(capability))
    for problem in list(filter(None, missing)) or ["nothing"]:
        _show("Missing", problem)
    return 0


def _show(label: str, value: str) -> None:
    print(f"{label:<24}{value}")


def _show_gpus() -> tuple[int, int]:
    """Print the driver and the GPUs, and return the lowest compute capability."""
    from ..runtime import driver

    _show("Driver", f"up to CUDA {driver.driver_version()}")
    gpus = [driver.describe_device(device) for device in range(driver.device_count())]
    for device, gpu in enumerate(gpus):
        kernel = specialise(
            KernelConfig(), gpu, Problem(Elements("float16"), 64, 64, Features())
        ).kernel
        shared = f"{gpu.shared_bytes // 1024} KB of shared memory per block"
        _show(f"GPU {device}", f'{gpu}, {shared}; float16 runs on "{kernel}"')
    return min(gpu.capability for gpu in gpus)


def _why_no_compiler(capability: tuple[int, int]) -> str | None:
    """Compile a small kernel, since a package can be installed without the libraries it loads."""
    try:
        with compiler_required():
            from cuda.bindings import nvrtc

            from ..compiler.jit import compile_cubin

            nvrtc.nvrtcVersion()
            compile_cubin(copy_rows, CopyConfig.for_bytes(1, 1), capability)
    except RuntimeError as error:
        return str(error)
    return None
