"""FlashAttention-3 as a peer of the grid and its backward pass, through the command, on the CPU."""

import sys
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest

import numba_fa
from bench import __main__ as command
from bench.cases import BACKWARD_SUITES, SUITES, Case

torch = pytest.importorskip("torch")
pytest.importorskip("tqdm")

from bench import backward, contenders, dense, report, typical_errors  # noqa: E402

from . import stand_ins  # noqa: E402

CASE = Case(1, 12, 2, 2, 16, True)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Return a function that runs a suite with a given FlashAttention-3, and returns its table."""
    seconds = {"mma": 2e-9, "mma deterministic": 4e-9, "FA3": 3e-9, "FA2": 5e-9}

    def inputs(case, dtype):
        torch.manual_seed(0)
        heads = case.heads, case.kv_heads, case.kv_heads
        return [torch.randn(1, case.seq, n, case.head_dim).bfloat16() for n in heads]

    def run(suite, fa3, options=("--peers", "FA2", "FA3")):
        words = ["bench", suite, "--kernels", "mma", *options, "--output"]
        monkeypatch.setattr(sys, "argv", [*words, str(tmp_path / "results")])
        monkeypatch.setitem(sys.modules, "flash_attn_interface", fa3)
        command.main()
        text = (tmp_path / "results" / "table.md").read_text()
        return [" ".join(line.replace("|", " ").split()) for line in text.splitlines()]

    for name in "attention", "attention_backward":
        monkeypatch.setattr(numba_fa, name, partial(getattr(numba_fa, name), backend="simulator"))
    for module in dense, backward, typical_errors:
        monkeypatch.setattr(module, "random_inputs", inputs)
    for module in contenders, backward:
        monkeypatch.setattr(module, "seconds_per_call", lambda x, *_: {y: seconds[y] for y in x})
    monkeypatch.setitem(SUITES, "grid", [CASE])
    monkeypatch.setitem(BACKWARD_SUITES, "backward", [CASE])
    monkeypatch.setitem(BACKWARD_SUITES, "backward-models", [CASE._replace(heads=4)])
    monkeypatch.setattr(command, "find_spec", bool)
    if not find_spec("matplotlib"):
        monkeypatch.setattr(report, "bar_chart", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A CPU")
    monkeypatch.setattr(torch.cuda, "synchronize", nullcontext)
    return run


@pytest.mark.parametrize("suite", ["grid", "backward", "backward-models"])
class TestFlashAttention3:
    def test_is_the_fastest_peer(self, bench, suite):
        lines = bench(suite, stand_ins.flash_attention_3())
        assert lines[-1].startswith(("lowest", "highest"))
        assert any(x.endswith("mma / FA2 mma / FA3 mma / fastest peer") for x in lines)
        assert any(x.endswith("2.500 1.500 1.500") for x in lines)

    def test_is_left_out_of_a_case_that_it_refuses(self, bench, suite):
        def refuse(**arguments):
            raise RuntimeError("not in this build")

        fa3 = stand_ins.flash_attention_3()
        fa3.flash_attn_func = refuse
        lines = bench(suite, fa3)
        assert any(x.endswith("2.500 2.500") for x in lines)
        case = (SUITES | BACKWARD_SUITES)[suite][0]
        assert lines[-1] == f"- FA3 refuses {case}: not in this build"

    def test_is_said_to_be_missing(self, bench, suite):
        assert "FlashAttention-3 is not installed" in bench(suite, None)[-1]


def test_typical_errors_take_saved_activations(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(typical_errors, "_SHAPES", [CASE])
    monkeypatch.setattr(typical_errors, "_SPREADS", [1])
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 9, 2, 16), np.float32)
    np.savez(tmp_path / "saved.npz", q=q, k=k[:, :, :1], v=v[:, :, :1], causal=False, scale=0.5)
    lines = bench("typical-errors", None, ["--activations", str(tmp_path / "saved.npz")])
    rows = [x.split()[-4:] for x in lines if x.startswith("mma")]
    assert len(rows) == 4
    assert all(0.3 < float(ratio) < 3 for row in rows for ratio in row)
