import pytest

from numba_fa.kernels.copy import CopyConfig, copy_rows
from numba_fa.runtime._cubins import read_compiled
from numba_fa.runtime._workers import compile_all

KERNELS = [(copy_rows, CopyConfig.for_bytes(size, size)) for size in (2, 8)]


@pytest.mark.compiler
def test_compiles_in_order_and_fills_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_FA_CACHE_DIR", str(tmp_path))
    compiled = list(compile_all(KERNELS, (8, 0)))
    assert compiled == [read_compiled(*pair, (8, 0)) for pair in KERNELS]
    assert [b"uint16" in x.cubin for x in compiled] == [True, False]


def test_passes_on_why_a_worker_could_not_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_FA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    with pytest.raises(RuntimeError, match="failed: Numba cannot compile for a GPU while"):
        list(compile_all(KERNELS, (8, 0)))
