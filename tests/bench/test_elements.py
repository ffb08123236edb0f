"""The elements suite's logic, on tiny cases in the simulator, with stand-ins for the peers."""

import sys
from argparse import Namespace
from functools import partial
from types import SimpleNamespace

import pytest

import numba_fa
from bench.elements.cases import CASES, Case

from ..gpus import GPUS

torch = pytest.importorskip("torch")
pytest.importorskip("tqdm")

from bench.elements import contenders, suite  # noqa: E402

from . import stand_ins  # noqa: E402

TINY = [
    Case("float32", 1, 3, 3, 1, 1, 8, has_bias=True, is_backward=True),
    Case("latent", 1, 2, 64, 2, 1, 576, causal=True),
    Case("fp8-cache", 1, 1, 32, 2, 1, 16, causal=True),
]


@pytest.fixture
def run(monkeypatch):
    for name in "attention", "attention_with_kvcache":
        monkeypatch.setattr(numba_fa, name, partial(getattr(numba_fa, name), backend="simulator"))
    monkeypatch.setitem(contenders.PEERS, "efficient", torch.nn.attention.SDPBackend.MATH)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", stand_ins.flash_attention_3())
    monkeypatch.setattr(suite, "CASES", TINY)
    monkeypatch.setattr(suite, "find_gpu", lambda: ("cpu", GPUS["sm_90"]))
    monkeypatch.setattr(suite, "compile_kernels", list)
    seconds = {"numba_fa": 1e-6, "efficient": 3e-6, "FA3": 2e-6}
    monkeypatch.setattr(suite, "seconds_per_call", lambda calls, *_: {x: seconds[x] for x in calls})
    return lambda *patterns: suite.measure(Namespace(cases=patterns))


def test_each_case_has_its_own_name():
    assert len({case.name for case in CASES}) == len(CASES)


def test_peers_that_run_are_compared_and_the_others_are_listed(run):
    results = run("*")
    assert not results["wrong"]
    assert [x.partition(" ")[0] for x in results["refused"]] == ["cuDNN", "FlashMLA"]
    text = "\n".join(suite.table(results))
    assert " 3.00 |" in text
    assert " 2.00 |" in text


def test_a_wrong_peer_is_not_timed(run, monkeypatch):
    wrong = SimpleNamespace(
        get_mla_metadata=lambda *_: (None, None),
        flash_mla_with_kvcache=lambda q, *_, causal: (q[..., :512], None),
    )
    monkeypatch.setitem(sys.modules, "flash_mla", wrong)
    results = run("latent-*")
    assert [x.partition(" ")[0] for x in results["wrong"]] == ["FlashMLA"]
    assert list(results["rows"][0]["seconds"]) == ["numba_fa"]
