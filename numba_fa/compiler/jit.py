"""Compiles a kernel with Numba. This is slow to import, so only a cache miss imports it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc
from numba import cuda
from numba.cuda import types
from numba.cuda.compiler import kernel_fixup
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import nvvm
from numba.cuda.cudadrv.nvrtc import compile as compile_cuda_c

from ..language.declarations import Config, Kernel
from .linker import Compiled, start_linker
from .lowering.calls import as_numba_kernel
from .lowering.constants import Constant
from .lowering.mods import short_errors
from .lowering.pipeline import compile_function
from .lowering.signatures import kernel_signature


def compile_cubin(kernel: Kernel, config: Config, capability: tuple[int, int]) -> Compiled:
    """Return a kernel's machine code for an architecture. This needs no GPU and no driver."""
    _check_supported(capability)
    # Hopper's own instructions need the variant of its architecture that only it can run.
    target = (*capability, "a") if capability == (9, 0) else capability
    with start_linker() as link:
        with global_compiler_lock, short_errors():
            arguments = kernel_signature(kernel, config).args
            descriptor, library = compile_function(kernel, arguments, is_kernel=True)
            entry = library.get_function(descriptor.llvm_func_name)
            kernel_fixup(entry, debug=False)
            nvvm.set_launch_bounds(entry, (config.threads, getattr(config, "resident_blocks", 1)))
            parts = [library.get_ltoir(target), *_compile_instructions(library, target)]
        return link([bytes(part) for part in parts], "sm_" + "".join(map(str, target)))


def _compile_instructions(library: Any, target: tuple[Any, ...]) -> Iterator[bytes]:
    """Yield as LTO IR the .cu files that a library calls, with only the `wgmma` widths in use."""
    widths = "|".join(set(re.findall(r'@"wgmma_\w+_(\d+)"', library.get_llvm_str())))
    for path in map(Path, sorted(library._linking_files)):
        source = re.sub(rf"(?m)^DEFINE_WIDTH\((?!({widths}),).*", "", path.read_text())
        yield compile_cuda_c(source, path.name, target, ltoir=True)[0].code


def jit_kernel(kernel: Kernel, config: Config, device: int) -> tuple[Any, Any]:
    """Return an ordinary `cuda.jit` dispatcher for a GPU, and the driver's handle of its code."""
    with global_compiler_lock, cuda.gpus[device], short_errors():
        _check_supported(tuple(cuda.get_current_device().compute_capability))
        signature = kernel_signature(kernel, config)
        # These are explicit, so that Numba's environment variables do not change the code.
        options = {"launch_bounds": (config.threads, 1), "debug": False, "opt": True}
        jit = cuda.jit(signature, lto=True, extensions=[_SkipConstants()], **options)
        dispatcher = jit(as_numba_kernel(kernel))
        return dispatcher, dispatcher.compile(signature).library.get_cufunc().handle


def _check_supported(capability: tuple[int, int]) -> None:
    """Refuse an architecture that the compiler does not know, since its own error is obscure."""
    wanted, known = 10 * capability[0] + capability[1], nvrtc.nvrtcGetSupportedArchs()[1]
    if wanted in known:
        return
    _, major, minor = nvrtc.nvrtcVersion()
    if wanted < min(known):
        advice = "for a GPU before sm_75, install numba_fa with its cu12 extra"
    else:
        advice = (
            "install numba_fa with its cu13 extra, and with pip's --upgrade and "
            "--upgrade-strategy=eager to get the newest compiler"
        )
    raise RuntimeError(
        f"the compiler of CUDA {major}.{minor} cannot compile for sm_{wanted}, and knows only "
        f"{', '.join(f'sm_{x}' for x in known)}: {advice}"
    )


class _SkipConstants:
    """Tells the dispatcher that a config takes no room among the launch's arguments."""

    def prepare_args(self, kind: Any, value: Any, **_: Any) -> tuple[Any, Any]:
        return (types.Tuple(()), ()) if isinstance(kind, Constant) else (kind, value)
