import re

import numpy as np
import pytest

from numba_fa.__main__ import main
from numba_fa._commands import demo
from numba_fa.runtime._tools import why_no_gpu


def test_info(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert re.search(rf"numpy +{np.__version__}", text)
    assert re.search(f"Missing +{re.escape(why_no_gpu() or 'nothing')}", text)


@pytest.mark.gpu
def test_demo_on_a_gpu(cupy, capsys):
    assert main(["demo"]) == 0
    assert re.search(r"Largest error.*\n.*\d TFLOP/s", capsys.readouterr().out)


def test_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(demo, "attention", lambda q, k, v, **options: v)
    assert main(["demo"]) == 1
    assert "wrong" in capsys.readouterr().out
