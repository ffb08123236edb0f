"""Eight processes start at once on an empty cache, as the ranks of a training job do."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from numba_fa.runtime import _cache

# The work starts when all have said that they are ready.
PROGRAM = """
import sys, numpy as np, numba_fa
{imports}
print("ready", flush=True)
sys.stdin.read()
{work}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_FA_CACHE_DIR", str(tmp_path / "not" / "yet"))
    return tmp_path / "not" / "yet"


def run_eight(imports, work):
    command = [sys.executable, "-c", PROGRAM.format(imports=imports, work=work)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(8)]
        assert [x.stdout.readline() for x in processes] == ["ready\n"] * 8
        for process in processes:
            process.stdin.close()
        printed = [x.stdout.read() for x in processes]
    assert [x.returncode for x in processes] == [0] * 8
    return printed


def assert_one_whole_entry(folder):
    (entry,) = folder.iterdir()
    assert b"\x7fELF" in _cache.read(entry.name)


@pytest.mark.compiler
def test_each_gets_machine_code(folder):
    imports = """
from numba_fa.kernels.copy import CopyConfig, copy_rows
from numba_fa.runtime import _cubins, _driver
"""
    work = """
cubin = _cubins.get_cubin(copy_rows, CopyConfig.for_bytes(2, 2), (8, 0))
print(_driver.kernel_name(cubin))
"""
    assert all("copy_rows" in name for name in run_eight(imports, work))
    assert_one_whole_entry(folder)


@pytest.mark.gpu
def test_each_gets_the_right_result(folder):
    work = """
q, k, v = np.random.default_rng(0).standard_normal((3, 1, 40, 2, 16)).astype(np.float32)
out = numba_fa.attention(q, k, v, backend="cuda")
print(np.abs(out - numba_fa.reference.attention(q, k, v)).max())
"""
    assert all(float(error) < 1e-4 for error in run_eight("", work))
    assert_one_whole_entry(folder)
