"""`flash_attn.install()`, and the libraries that then find numba_fa."""

import os
import subprocess
import sys
from importlib import import_module, metadata, util
from pathlib import Path
from types import ModuleType

import pytest

pytest.importorskip("torch")

from numba_fa.integrations import flash_attn, flash_attn_3


@pytest.fixture
def _undone(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    real = {name: sys.modules.pop(name) for name in [*sys.modules] if name.startswith("flash_attn")}
    yield
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]
    sys.modules.update(real)


@pytest.mark.usefixtures("_undone")
def test_imports_find_the_drop_ins():
    flash_attn.install()
    flash_attn.install()
    assert import_module("flash_attn").flash_attn_func is flash_attn.flash_attn_func
    assert import_module("flash_attn_interface").flash_attn_func is flash_attn_3.flash_attn_func
    assert import_module("flash_attn.layers.rotary") is sys.modules["flash_attn"].layers.rotary
    assert metadata.version("flash-attn") == import_module("flash_attn").__version__
    assert util.find_spec("flash_attn.bert_padding").origin == "numba_fa"
    assert util.find_spec("flash_attn.ops") is None


@pytest.mark.usefixtures("_undone")
@pytest.mark.parametrize("name", ["flash_attn", "flash_attn_interface"])
def test_it_refuses_after_the_real_package_and_changes_nothing(name):
    real = sys.modules[name] = ModuleType(name)
    with pytest.raises(RuntimeError, match=f"{name} has already been imported"):
        flash_attn.install()
    assert [x for key, x in sys.modules.items() if key.startswith("flash_attn")] == [real]


def run_user(library, *arguments, **environment):
    if util.find_spec(library) is None:
        pytest.skip(f"needs {library}")
    done = subprocess.run(
        [sys.executable, "-m", f"{__package__}.users", library.partition("_")[0], *arguments],
        cwd=Path(__file__).parents[3],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_a_librarys_flash_back_end_runs(library, backend):
    run_user(library, **({} if backend == "cuda" else {"CUDA_VISIBLE_DEVICES": ""}))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ring_flash_attn_trains_on_two_ranks(tmp_path):
    store = str(tmp_path / "store")
    run_user("ring_flash_attn", store, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
