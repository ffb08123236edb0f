"""A user's own Numba kernels and this package's are compiled apart from each other."""

import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from numba_fa import KernelConfig
from numba_fa.compiler import resources
from numba_fa.compiler.linker import start_linker
from numba_fa.plan.families import FAMILIES
from numba_fa.spec.features import Features

from ..gpus import GPUS
from ..support.planning import specialise

pytestmark = pytest.mark.compiler

COMPILE_OURS = """
from numba_fa.compiler.jit import compile_cubin
from numba_fa.kernels.passes.copy import CopyConfig, copy_rows
cubin = compile_cubin(copy_rows, CopyConfig.for_bytes(2, 2), (8, 0)).cubin
"""


def run(*parts):
    return subprocess.check_output([sys.executable, "-c", "\n".join(parts)])


def test_a_users_kernel_compiles_to_the_same_ptx_after_one_of_ours():
    before = """
import collections, math, re, numpy
vars(numpy).setdefault("row_stack", numpy.vstack)  # as a user of NumPy 2.5 must
from numba import cuda
from numba.cuda import dispatcher, types
from numba.cuda.core.rewrites import rewrite_registry

Pair = collections.namedtuple("Pair", "flag scale")

def kernel(out, pair):
    for i in range(cuda.threadIdx.x, len(out), 32):
        if pair.flag:
            out[i] = cuda.shfl_sync(-1, math.exp(out[i] * pair.scale), 0) + min(i, 3) // 2

def observe():
    signature = types.float32[:], types.NamedTuple([types.boolean, types.float32], Pair)
    ptx, _ = cuda.compile(kernel, signature, device=False, abi="numba", cc=(8, 0))
    rewrites = {stage: [*classes] for stage, classes in rewrite_registry.rewrites.items()}
    # Each name holds a count of the functions compiled so far.
    return re.sub(r"B\\d+v\\d+", "", ptx), rewrites, dict(vars(dispatcher))

before = observe()
"""
    run(before, COMPILE_OURS, "assert observe() == before")


def test_ours_load_no_extension_of_a_user_and_leave_numpy_as_it_was():
    before = """
import operator, sys, numpy
from numba.cuda.extending import overload

vars(numpy).pop("row_stack", None)  # as in NumPy 2.5
overload(operator.mul)(lambda a, b: sys.exit("the user's overload was tried"))
"""
    after = """
assert b"copy_rows" in cubin
assert not hasattr(numpy, "row_stack")
assert "numba.cuda.np.arraymath" not in sys.modules  # Numba's own contexts import it, and SciPy
"""
    run(before, COMPILE_OURS, after)


def test_numbas_environment_variables_do_not_change_the_code(monkeypatch):
    show = """
from numba_fa.compiler import resources
print(resources.disassemble(resources.Compiled(cubin, "")))
"""
    plain = run(COMPILE_OURS, show)
    for name in "BOUNDSCHECK", "DEBUGINFO", "CUDA_DEBUGINFO", "CUDA_ENABLE_NRT":
        monkeypatch.setenv(f"NUMBA_{name}", "1")
    monkeypatch.setenv("NUMBA_OPT", "0")
    assert run(COMPILE_OURS, show) == plain


@pytest.mark.parametrize("family", FAMILIES)
def test_a_dispatcher_has_the_same_instructions(family, monkeypatch):
    from numba import cuda
    from numba.cuda.codegen import CUDACodeLibrary

    from numba_fa.compiler import jit

    if not resources.find_disassembler():
        pytest.skip("needs nvdisasm")
    # Stand in for a GPU, and stop before Numba links the kernel and loads it.
    gpu, target = SimpleNamespace(compute_capability=(9, 0)), (9, 0, "a")
    for module in cuda, cuda.dispatcher:
        monkeypatch.setattr(module, "get_current_device", lambda: gpu)
    monkeypatch.setattr(cuda, "gpus", [nullcontext()])
    monkeypatch.setattr(CUDACodeLibrary, "_ensure_cc", lambda self, cc: target)
    monkeypatch.setattr(CUDACodeLibrary, "get_cufunc", lambda self: SimpleNamespace(handle=self))
    monkeypatch.setattr(cuda.dispatcher._Kernel, "bind", lambda self: None)

    kernel = FAMILIES[family].forward
    config = specialise(KernelConfig(family), GPUS["sm_90"], "float16", 64, 64, Features())
    dispatcher, library = jit.jit_kernel(kernel, config, 0)
    assert dispatcher.py_func.__name__ == kernel.__name__
    parts = [library.get_ltoir(), *jit._compile_instructions(library, target)]
    with start_linker() as link:
        wrapped = link([bytes(part) for part in parts], "sm_90a")
    direct = jit.compile_cubin(kernel, config, (9, 0))
    assert resources.disassemble(wrapped) == resources.disassemble(direct)
