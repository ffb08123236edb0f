"""Launching, against a stand-in for a driver with two GPUs."""

import ctypes
import math
import sys
import threading
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from numba_fa.compiler.cubins import compiler_required, get_cubin
from numba_fa.engine.call import describe_call
from numba_fa.language.types import Float32, Float32Pointer, Int32, Int64
from numba_fa.plan.operations import check_call
from numba_fa.runtime.arguments import ParameterOffsets
from numba_fa.spec.launch import Launch
from numba_fa.spec.layout import Layout

from ..probes import Probe


class Inner(NamedTuple):
    count: Int32
    data: Float32Pointer


class Arguments(NamedTuple):
    first: Float32Pointer
    inner: Inner
    offset: Int64
    factor: Float32


LAUNCH = Launch(print, Probe(), Arguments(1, Inner(-7, 0), -(2**40), 0.5), blocks=3)
C_TYPES = ctypes.c_uint64, ctypes.c_int32, ctypes.c_uint64, ctypes.c_int64, ctypes.c_float


def unpack(table):
    entries = (ctypes.c_void_p * len(C_TYPES)).from_address(table)
    return [kind.from_address(entry).value for kind, entry in zip(C_TYPES, entries, strict=True)]


def test_each_thread_packs_its_own_arguments():
    pack = ParameterOffsets(LAUNCH.config, LAUNCH.params).bind(LAUNCH.params)
    table = pack([2**47, 16])
    other = threading.Thread(target=pack, args=([1, 2],))
    other.start()
    other.join()
    assert unpack(table) == [16, -7, 2**47, -(2**40), 0.5]


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("current", "used"),
    [(0, 101), (100, 101), (101, 101), (200, 101), (201, 201), (301, 101)],
    ids=["no context", "GPU 0", "GPU 1", "green on GPU 0", "green on GPU 1", "another on GPU 1"],
)
def test_runs_in_the_context_of_the_arrays_gpu(monkeypatch, current, used):
    from numba_fa.runtime import driver as _driver
    from numba_fa.runtime import launcher, modules

    contexts, launches = [current], []

    def launch(function, blocks, *rest):
        launches.append((function, blocks, contexts[-1], rest[-3], unpack(rest[-2])[0]))
        return (0,)

    driver = SimpleNamespace(
        cuCtxPushCurrent=lambda context: (contexts.append(context),),
        cuCtxPopCurrent=contexts.pop,
        cuCtxGetCurrent=lambda: (0, contexts[-1]),
        cuCtxGetDevice=lambda: (0, contexts[-1] % 100),
        cuDriverGetVersion=lambda: (0, 13000),
        cuStreamGetGreenCtx=lambda stream: (0, contexts[-1] // 100 == 2) if current else (1, None),
    )
    monkeypatch.setattr(_driver, "driver", driver)
    monkeypatch.setattr(_driver, "primary_context", lambda device: 100 + device)
    monkeypatch.setattr(launcher, "cuCtxGetCurrent", lambda: (0, contexts[-1]))
    monkeypatch.setattr(launcher, "cuLaunchKernel", launch)
    monkeypatch.setattr(
        launcher, "module_of", lambda *key: modules.Module(f"loaded on GPU {key[2]}", True)
    )

    run = launcher.Launcher(1).prepare([LAUNCH])
    run([0, 32], 555)
    run([0, 48], 0)  # the legacy stream, whatever the bindings take 0 for

    assert launches == [("loaded on GPU 1", 3, used, 555, 32), ("loaded on GPU 1", 3, used, 1, 48)]
    assert contexts == [current]


def test_a_number_beyond_float32_is_packed_as_infinity():
    pack = ParameterOffsets(LAUNCH.config, LAUNCH.params).bind(LAUNCH.params._replace(factor=-1e39))
    assert unpack(pack([0, 0]))[-1] == -math.inf


def test_arrays_on_two_gpus_are_refused():
    described = describe_call("forward", ("q", "k", "v"), (("float16", 2),) * 3, ())
    layouts = [Layout.contiguous((4, 8), "float16", device) for device in (1, 0, 1)]
    with pytest.raises(ValueError, match="q is on GPU 1, k is on GPU 0 and v is on GPU 1"):
        check_call(*described, layouts)


def test_a_missing_compiler_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba_fa.compiler.jit", None)
    with pytest.raises(RuntimeError, match=r'pip install "\.\[cu12\]"'):
        get_cubin(print, Probe(), (8, 0))


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("capability", "advice"),
    [((99, 0), "cu13 extra.*--upgrade"), ((9, 9), "cu13 extra"), ((3, 0), "cu12 extra")],
)
def test_a_gpu_that_the_compiler_does_not_know_gets_advice(capability, advice):
    name = "sm_{}{}".format(*capability)
    with pytest.raises(RuntimeError, match=f"cannot compile for {name}.*sm_90.*{advice}"):
        get_cubin(print, Probe(), capability)


def test_a_linker_older_than_the_compiler_names_the_install_command():
    log = "ERROR 4 in nvvmAddNVVMContainerToProgram, may need newer version of nvJitLink library"
    with pytest.raises(RuntimeError, match=r"older than its.*pip install"), compiler_required():
        raise RuntimeError(f"CUDA's linker failed with ERROR_INTERNAL (6)\n{log}")


@pytest.mark.compiler
def test_tensor_maps_are_encoded_at_multiples_of_64_bytes(monkeypatch):
    from numba_fa.language.tensor_maps import TensorMap
    from numba_fa.runtime import tensor_maps

    def encode(target, dtype, rank, address, *geometry):
        assert ctypes.addressof(target) % 64 == 0
        ctypes.memset(target, address.value, 128)

    monkeypatch.setattr(tensor_maps, "_encode_tiled", lambda: encode)
    tensor = TensorMap(0, (1, 8, 1, 64), (16, 128, 16), 8)
    for address in range(16, 128, 16):
        assert tensor_maps.encode_map(tensor, address) == bytes([address] * 128)

    monkeypatch.setattr(tensor_maps, "_encode_tiled", None)  # a map is encoded only once
    assert tensor_maps.encode_map(tensor._replace(), 16) == bytes([16] * 128)
    tensor_maps.encode_map.cache_clear()
